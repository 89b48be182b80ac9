"""Grammars over a vocabulary of bytes: which texts they allow, and random answers under them."""

import random
from functools import cache

from llguidance import LLTokenizer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from trifocal_proto.grammars import compile_grammar, grammar_error
from trifocal_router.errors import InvalidRequestError
from trifocal_router.structured.guided import read_format
from trifocal_router.structured.repeats import RepeatFilter
from trifocal_router.structured.translation import translate

END = 258


def byte_level_json(model):
    """Return the tokenizer of a BPE model, with NFC and three special tokens after the model's own, as Qwen has."""
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return tokenizer.to_str()


def byte_tokenizer_json():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    return byte_level_json(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))


@cache
def _vocabulary():
    """Return the tokenizer, and the id of each byte."""
    tokenizer = LLTokenizer(byte_tokenizer_json(), END + 1, [END])
    return tokenizer, {tokenizer.decode_bytes([token_id])[0]: token_id for token_id in range(256) if token_id != 187}


class Language:
    """The answers that a grammar allows, or the one that a body's fields ask for. It follows masks, as a shard does."""

    def __init__(self, grammar=None, **fields):
        self._tokenizer, self._ids = _vocabulary()
        translation = translate(grammar or read_format(fields).grammar(64), self._tokenizer)
        self._start = compile_grammar(self._tokenizer, translation.lark)
        if self._start.is_error():
            raise InvalidRequestError(translation.explain(grammar_error(self._start)))
        self.places = translation.places

    def __contains__(self, text):
        matcher = self._start.deep_copy()
        for token_id in [*(self._ids[byte] for byte in text.encode()), END]:
            if matcher.is_error() or token_id not in _allowed(matcher):
                return False
            matcher.consume_token(token_id)
        return True

    def filtered(self, text, step=1):
        """Return what a client gets of a model's text, which comes `step` characters at a time."""
        if "" not in self.places:
            return text
        repeats = RepeatFilter(self.places[""])
        return "".join(repeats.add(text[at : at + step], at + step >= len(text)) for at in range(0, len(text), step))

    def answers(self, count):
        rng = random.Random(0)
        return [self.filtered(self._answer(rng)) for _ in range(count)]

    def _answer(self, rng):
        matcher = self._start.deep_copy()
        closers = [self._ids[byte] for byte in b'",]}@'] + [END]
        token_ids = []
        while token_ids[-1:] != [END]:
            allowed = _allowed(matcher)
            closing = [token_id for token_id in closers if token_id in allowed]
            token_ids.append(rng.choice(closing if closing and rng.random() < 0.3 else allowed))
            assert matcher.consume_token(token_ids[-1]), grammar_error(matcher)
        return self._tokenizer.decode_str(token_ids[:-1])


def _allowed(matcher):
    return [token_id for token_id, bias in enumerate(matcher.compute_logit_bias()) if bias]
