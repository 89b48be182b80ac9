"""Text to token ids and back, with transformers' results but without its import time."""

import re

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A byte-level vocabulary writes printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_TO_BYTE = {0x100 + index: byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))}
_FIRST_SURROGATE = 0xD800
_GROUNDING = re.compile(r"(<\|(?:box|quad|object_ref)_(?:start|end)\|>|</?(?:box|quad|ref)>)")


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.read_json("tokenizer_config.json")
        self.named_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self._backend = _load(checkpoint, config)
        self._backend.encode_special_tokens = True  # `encode` finds control tokens itself
        self._added = self._backend.get_added_tokens_decoder()
        self.control_ids = {token.content: id_ for id_, token in self._added.items() if token.special}
        self.special_ids = frozenset(self.control_ids.values())
        longest_first = sorted(self.control_ids, key=len, reverse=True)
        self._control_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        # Valid text has no surrogates, so they can stand in for the characters that begin a control token.
        openers = sorted({ord(token[0]) for token in self.control_ids})
        self._mask = {opener: _FIRST_SURROGATE + index for index, opener in enumerate(openers)}
        self._unmask = {mask: opener for opener, mask in self._mask.items()}
        self.longest_token = max(map(len, self._backend.get_vocab()))
        framed = self._backend.encode("a")
        self.opening_ids = framed.ids[: framed.sequence_ids.index(0)]  # such as Llama's beginning-of-text token

    def as_plain_text(self, text: str) -> str:
        """Mark text so that no control token starts in it, wherever it is pasted before `encode`.

        Grounding tokens stay, since they are how a user points at a part of an image.
        """
        pieces = _GROUNDING.split(text)
        pieces[::2] = [_replaced(piece, self._mask) for piece in pieces[::2]]
        return "".join(pieces)

    def unmasked(self, text: str) -> str:
        return _replaced(text, self._unmask)

    def as_json(self) -> str:
        return self._backend.to_str()

    def encode(self, text: str) -> list[int]:
        """Each run between control tokens is tokenized whole, as transformers does."""
        pieces = self._control_pattern.split(text)
        # Unlike `encode`, the batch form releases the GIL.
        runs = self._backend.encode_batch_fast([self.unmasked(run) for run in pieces[::2]], add_special_tokens=False)
        ids = runs[0].ids
        for control, run in zip(pieces[1::2], runs[1:], strict=True):
            ids += [self.control_ids[control], *run.ids]
        return ids

    def token_bytes(self, token_id: int) -> bytes:
        """Empty for an id that the model has but the vocabulary lacks."""
        if token_id in self._added:
            return self._added[token_id].content.encode()
        return (self._backend.id_to_token(token_id) or "").translate(_TO_BYTE).encode("latin-1", "replace")

    def text_of(self, token_ids: list[int]) -> str:
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")


def _replaced(text: str, table: dict[int, int]) -> str:
    """`translate` is far slower outside ASCII."""
    for old, new in table.items():
        text = text.replace(chr(old), chr(new))
    return text


def _load(checkpoint: Checkpoint, config: dict) -> tokenizers.Tokenizer:
    folder = checkpoint.folder
    kind = config.get("tokenizer_class", "").removesuffix("Fast")
    try:
        if (folder / "tokenizer.json").exists():
            backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        else:
            backend = tokenizers.Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    except Exception as error:  # the library raises no narrower type
        raise CheckpointError(
            f"cannot read tokenizer.json, or vocab.json and merges.txt, in {folder}: {error}"
        ) from error
    backend.no_truncation()
    backend.no_padding()

    # For these classes transformers sets the rules for splitting words itself, whatever tokenizer.json says.
    prefix_space = bool(config.get("add_prefix_space"))
    if kind == "Qwen2Tokenizer":
        backend.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [words, pre_tokenizers.ByteLevel(prefix_space, use_regex=False)]
        )
    elif kind == "GPT2Tokenizer":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(prefix_space)
    elif not isinstance(backend.decoder, decoders.ByteLevel):
        raise CheckpointError(f"the tokenizer {kind!r} is not supported: it is not byte-level BPE")
    backend.decoder = decoders.ByteLevel()

    for id_, token in sorted((int(id_), token) for id_, token in config.get("added_tokens_decoder", {}).items()):
        backend.add_tokens([AddedToken(**token)])
        if backend.token_to_id(token["content"]) != id_:
            raise CheckpointError(
                f"the vocabulary and tokenizer_config.json disagree on the id of {token['content']!r}"
            )
    return backend
