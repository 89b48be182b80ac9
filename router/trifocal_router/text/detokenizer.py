"""Gives each generated token its text, and decides whether that text ends the choice."""

from trifocal_proto import generate_pb2 as pb
from trifocal_router.choice import Finish, Token
from trifocal_router.params import Params
from trifocal_router.text.stream import TextStream
from trifocal_router.text.tokenizer import Tokenizer

_FINISHES: dict[int, Finish] = {pb.FINISH_LENGTH: "length", pb.FINISH_STOP_TOKEN: "stop_token"}


def spelled_stop_ids(params: Params, tokenizer: Tokenizer) -> set[int]:
    """Return the control tokens that stop strings spell. The text may leave them out, so they stop by their ids."""
    return {tokenizer.control_ids[stop] for stop in params.stop if stop in tokenizer.control_ids}


class Detokenizer:
    """Reads one choice's tokens, in order."""

    def __init__(self, params: Params, tokenizer: Tokenizer, drops_first_space: bool) -> None:
        self._params = params
        self._tokenizer = tokenizer
        self._drops_first_space = drops_first_space
        self._spelled_stop_ids = spelled_stop_ids(params, tokenizer)
        self._stream = TextStream(params.stop, params.keep_stop_text)
        self._token_count = 0

    def add(self, message: pb.Token) -> Token:
        finish = _FINISHES.get(message.finish)
        may_stop = self._token_count >= self._params.min_tokens
        text = self._stream.add(self._visible_bytes(message.id, finish), may_stop)
        self._token_count += 1
        if self._stream.stopped:
            finish = "stop_string"
        elif finish:
            text += self._stream.flush()
            if message.id in self._spelled_stop_ids:
                finish = "stop_string"
        top = list(zip(message.top_ids, message.top_logprobs, strict=True))
        return Token(message.choice, message.id, message.logprob, top, text, finish)

    def _visible_bytes(self, token_id: int, finish: Finish | None) -> bytes:
        if self._params.skip_special_tokens and token_id in self._tokenizer.special_ids:
            return b""
        if finish == "stop_token" and not self._params.keep_stop_text:
            return b""
        data = self._tokenizer.token_bytes(token_id)
        if self._drops_first_space and self._token_count == 0:
            return data.removeprefix(b" ")
        return data
