"""A request as it is admitted: the message that the shard gets."""

import numpy as np

from trifocal_proto import generate_pb2 as pb
from trifocal_router.generation import Generation
from trifocal_telemetry.tracing import traceparent_of

_DRAFT_MASK_SECONDS = 0.004  # for all the tokens of one draft


def new_request(generation: Generation, request_id: int) -> pb.NewRequest:
    """Return the request with what it has generated so far. Its pixels go apart from it."""
    params = generation.params
    prompt = generation.prompt
    message = pb.NewRequest(
        id=request_id,
        order_key=generation.order_key or 0,
        caller=generation.ticket.caller,
        prompt=prompt.token_ids.tobytes(),
        position_ids=prompt.position_ids.tobytes(),
        sampling=generation.sampling,
        max_new_tokens=params.max_tokens or 0,
        min_new_tokens=params.min_tokens,
        stop_token_ids=sorted(generation.stop_token_ids),
        beam_search=pb.BeamSearch(width=params.beam_width or 0, length_penalty=params.length_penalty),
        prompt_logprobs=None if generation.has_started else params.prompt_logprobs,
        cache_salt=prompt.cache_salt,
        adapter=prompt.adapter,
        draft_sources=prompt.draft_sources,
        grammar_id=generation.grammar.id if generation.grammar else 0,
        max_draft_tokens=_max_draft_tokens(generation),
        traceparent=traceparent_of(generation.timeline.span),
    )
    if generation.thinking and generation.thinking.restricts_tokens:
        message.thinking.CopyFrom(generation.thinking.rules)
    for choice in generation.open_choices():
        message.choices.add(index=choice.index, seed=choice.seed, generated=choice.token_ids)
    for start, image in prompt.images:
        token_indexes = (start + np.flatnonzero(image.embedded)).astype(np.int32)
        message.images.add(
            digest=image.digest,
            shape=image.pixels.shape,
            token_indexes=token_indexes.tobytes(),
            adapter=prompt.tower_adapter,
        )
    return message


def _max_draft_tokens(generation: Generation) -> int | None:
    """Return the longest draft that a request's grammar allows, or None if it has none."""
    grammar = generation.grammar
    if grammar is None:
        return None
    if generation.drafts.broke_grammar:
        return 0
    return int(_DRAFT_MASK_SECONDS / max(grammar.mask_seconds, 1e-6))
