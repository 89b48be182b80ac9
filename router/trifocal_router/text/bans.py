"""Turns `allowed_token_ids` and `bad_words` into the tokens that the shard's sampler rules out."""

from collections.abc import Sequence

import numpy as np

from trifocal_proto import generate_pb2 as pb
from trifocal_router.params import Params
from trifocal_router.text.tokenizer import Tokenizer, require_unicode


def token_bans(params: Params, tokenizer: Tokenizer, vocab_size: int) -> pb.TokenBans:
    """A word has other tokens after a space than at the start of a text, so both of its forms are banned."""
    bad_words = set()
    for word in params.bad_words:
        bare = require_unicode(word).lstrip()
        for form in (bare, f" {bare}") if bare else (word,):
            token_ids = tokenizer.encode(form)
            if max(token_ids) < vocab_size:  # else the model cannot write it in any case
                bad_words.add(_as_bytes(token_ids))
    return pb.TokenBans(allowed_token_ids=_as_bytes(params.allowed_token_ids or ()), bad_words=sorted(bad_words))


def _as_bytes(token_ids: Sequence[int]) -> bytes:
    return np.array(token_ids, np.int32).tobytes()
