"""TGI's replies, whole and as events."""

from typing import Any

from trifocal_router.api.tgi.request import GenerateBody
from trifocal_router.generation import Choice, Generation, Token

Json = dict[str, Any]

_FINISH_REASONS = {"length": "length", "stop_token": "eos_token", "stop_string": "stop_sequence"}


def whole_reply(body: GenerateBody, generation: Generation) -> Json:
    best, *others = generation.ranked()
    reply: Json = {"generated_text": _full_text(body, best)}
    if body.parameters.details or body.parameters.decoder_input_details:
        reply["details"] = _details(generation, best) | _other_sequences(body, generation, others)
    return reply


def token_event(body: GenerateBody, generation: Generation, token: Token, index: int) -> Json:
    """For a token of the first choice."""
    best, *others = generation.choices
    event: Json = {"index": index, "token": _token(generation, token), "generated_text": None, "details": None}
    if token.top:
        event["top_tokens"] = _top_tokens(generation, token)
    if token.finish:
        event["generated_text"] = _full_text(body, best)
    if token.finish and body.parameters.details:
        event["details"] = _summary(generation, best) | {"input_length": len(generation.prompt)}
        event["details"] |= _other_sequences(body, generation, others)
    return event


def _full_text(body: GenerateBody, choice: Choice) -> str:
    return body.inputs + choice.text if body.parameters.return_full_text else choice.text


def _summary(generation: Generation, choice: Choice) -> Json:
    is_full = len(choice.tokens) == generation.params.max_tokens  # which TGI reports before any other reason
    return {
        "finish_reason": "length" if is_full else _FINISH_REASONS[choice.finish or "length"],
        "generated_tokens": len(choice.tokens),
        "seed": choice.seed if generation.params.is_sampled else None,
    }


def _details(generation: Generation, choice: Choice) -> Json:
    details = _summary(generation, choice) | {"prefill": [], "tokens": [_token(generation, t) for t in choice.tokens]}
    if generation.params.prompt_logprobs:
        details["prefill"] = [
            {"id": id_, "text": generation.tokenizer.token_text(id_), "logprob": lp}
            for id_, lp in generation.scored_prompt
        ]
    if generation.params.top_logprobs:
        details["top_tokens"] = [_top_tokens(generation, token) for token in choice.tokens]
    return details


def _other_sequences(body: GenerateBody, generation: Generation, others: list[Choice]) -> Json:
    sequences = [{"generated_text": _full_text(body, choice)} | _details(generation, choice) for choice in others]
    return {"best_of_sequences": sequences} if sequences else {}


def _token(generation: Generation, token: Token) -> Json:
    return _any_token(generation, token.id, token.logprob, token.text)


def _top_tokens(generation: Generation, token: Token) -> list[Json]:
    return [_any_token(generation, id_, logprob) for id_, logprob in token.top]


def _any_token(generation: Generation, token_id: int, logprob: float, text: str | None = None) -> Json:
    special = token_id in generation.tokenizer.special_ids
    if special or text is None:
        text = generation.tokenizer.token_text(token_id)
    return {"id": token_id, "text": text, "logprob": logprob, "special": special}
