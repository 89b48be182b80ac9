"""TGI's replies, whole and as events."""

from functools import partial

from trifocal_router.api.fields import Json
from trifocal_router.api.media_sizes import media_sizes
from trifocal_router.api.tgi.request import GenerateBody
from trifocal_router.choice import Choice, Token
from trifocal_router.generation import Generation

_FINISH_REASONS = {
    "length": "length",
    "stop_token": "eos_token",
    "stop_string": "stop_sequence",
    "repetition": "stop_sequence",  # TGI's clients refuse a reason that they do not know
}


def whole_reply(body: GenerateBody, generation: Generation) -> Json:
    """Return the reply of `/generate`, for a generation that has ended."""
    best, *others = generation.ranked()
    reply: Json = {"generated_text": _generated_text(body, best)}
    if body.parameters.details or body.parameters.decoder_input_details:
        reply["details"] = _details(generation, best) | _other_sequences(body, generation, others)
        reply["details"] |= media_sizes(generation.prompt)
    return reply


def token_event(body: GenerateBody, generation: Generation, token: Token, index: int) -> Json:
    """Return the event for a token of the first choice. That of its last token also sums up the answer."""
    entry = _token_entry(generation, token.id, token.logprob, token.text)
    event: Json = {"index": index, "token": entry, "generated_text": None, "details": None}
    if token.top:
        event["top_tokens"] = _top_tokens(generation, token)
    if token.finish:
        best, *others = generation.choices
        event["generated_text"] = _generated_text(body, best)
        if body.parameters.details:
            event["details"] = {
                **_summary(generation, best),
                "input_length": len(generation.prompt),
                **_other_sequences(body, generation, others),
                **media_sizes(generation.prompt),
            }
    return event


def _generated_text(body: GenerateBody, choice: Choice) -> str:
    return body.inputs + choice.text if body.parameters.return_full_text else choice.text


def _summary(generation: Generation, choice: Choice) -> Json:
    is_at_limit = len(choice.tokens) == generation.params.max_tokens  # which TGI reports before any other reason
    return {
        "finish_reason": "length" if is_at_limit else _FINISH_REASONS[choice.finish or "length"],
        "generated_tokens": len(choice.tokens),
        "seed": choice.seed if generation.params.is_sampled else None,
    }


def _details(generation: Generation, choice: Choice) -> Json:
    details = _summary(generation, choice)
    details["prefill"] = _prefill_tokens(generation) if generation.params.scores_prompt else []
    details["tokens"] = [_token_entry(generation, token.id, token.logprob, token.text) for token in choice.tokens]
    if generation.params.top_logprobs:
        details["top_tokens"] = [_top_tokens(generation, token) for token in choice.tokens]
    return details


def _other_sequences(body: GenerateBody, generation: Generation, others: list[Choice]) -> Json:
    """Return the field `best_of_sequences`, which has the choices or beams that were not the best, if there are any."""

    def sequence(choice: Choice) -> Json:
        return {"generated_text": _generated_text(body, choice)} | _details(generation, choice)

    sequences = [partial(sequence, choice) for choice in others]  # which `encode_json` calls one at a time
    return {"best_of_sequences": sequences} if sequences else {}


def _prefill_tokens(generation: Generation) -> list[Json]:
    return [
        {"id": token.id, "text": generation.tokenizer.token_text(token.id), "logprob": token.logprob}
        for token in generation.scored_prompt()
    ]


def _top_tokens(generation: Generation, token: Token) -> list[Json]:
    return [_token_entry(generation, token_id, logprob) for token_id, logprob in token.top]


def _token_entry(generation: Generation, token_id: int, logprob: float, text: str | None = None) -> Json:
    """Return TGI's object for a token. `text` is what it added to the answer; a special token is always spelled out."""
    is_special = token_id in generation.tokenizer.hidden_ids(skip_special_tokens=None)  # which clients leave out
    if is_special or text is None:
        text = generation.tokenizer.token_text(token_id)
    return {"id": token_id, "text": text, "logprob": logprob, "special": is_special}
