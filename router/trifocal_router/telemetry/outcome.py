"""Records how a request began and ended, in OpenTelemetry's GenAI conventions, in the metrics and in the log."""

import logging

from opentelemetry import trace

from trifocal_router.errors import GenerationError, UnavailableError
from trifocal_router.generation import Generation, plain_finish
from trifocal_router.request import ChatPrompt, Request
from trifocal_router.telemetry import metrics
from trifocal_router.telemetry.timeline import Timeline

logger = logging.getLogger(__name__)

_SETTINGS = "max_tokens", "temperature", "top_k", "top_p", "frequency_penalty", "presence_penalty", "seed"


def begin(request: Request, model_id: str) -> Timeline:
    operation = "chat" if isinstance(request.prompt, ChatPrompt) else "text_completion"
    names = {"gen_ai.operation.name": operation, "gen_ai.provider.name": "trifocal", "gen_ai.request.model": model_id}
    timeline, params = Timeline(f"{operation} {model_id}", names), request.params
    if timeline.span.is_recording():
        settings = {f"gen_ai.request.{name}": getattr(params, name) for name in _SETTINGS}
        settings |= {"gen_ai.request.choice.count": params.n, "trifocal.beam_width": params.beam_width}
        timeline.span.set_attributes({key: v for key, v in settings.items() if v is not None and v < 2**63})
    return timeline


def abort(timeline: Timeline, error: BaseException | None) -> None:
    mark(timeline.span, error)
    timeline.close()


def mark(span: trace.Span, error: BaseException | None) -> None:
    """The message of a refusal may quote the request, so only its kind is recorded."""
    span.set_attribute("error.type", kind := metrics.failure_kind(error))
    span.set_status(
        trace.StatusCode.ERROR, str(error) if isinstance(error, GenerationError | UnavailableError) else kind
    )


def end(generation: Generation) -> None:
    timeline, prompt, generated = generation.timeline, generation.prompt, generation.generated_tokens
    finishes = [finish for choice in generation.choices if (finish := plain_finish(choice.finish))]
    is_whole, cached = len(finishes) == len(generation.choices), generation.cached_tokens or 0
    timeline.span.set_attributes(
        {
            "gen_ai.usage.input_tokens": len(prompt),
            "gen_ai.usage.output_tokens": generated,
            "gen_ai.usage.cache_read.input_tokens": cached,
            "gen_ai.response.finish_reasons": finishes,
            "trifocal.images": len(prompt.images),
            "trifocal.images_encoded": generation.images_encoded,
        }
    )
    if is_whole:
        timeline.close()
        _count(generation)
    else:
        abort(timeline, generation.error)

    fields = {
        "outcome": finishes[0] if is_whole else metrics.failure_kind(generation.error),
        "prompt_tokens": len(prompt),
        "cached_tokens": cached,
        "images": len(prompt.images),
        "generated_tokens": generated,
        "queue_seconds": round(timeline.seconds_in("queue"), 3),
        "first_token_seconds": timeline.first_token and round(timeline.first_token, 3),
        "seconds": round(timeline.now(), 3),
    }
    with trace.use_span(timeline.span):
        logger.info("Request ended", extra={"fields": fields})


def _count(generation: Generation) -> None:
    timeline = generation.timeline
    metrics.DURATION.observe(timeline.now())
    metrics.VALIDATION.observe(timeline.seconds_in("validation"))
    metrics.QUEUE.observe(timeline.seconds_in("queue"))
    metrics.INFERENCE.observe(inference := timeline.seconds_in("prefill", "decode"))
    metrics.TIME_PER_TOKEN.observe(inference / max(len(choice.tokens) for choice in generation.choices))
    metrics.INPUT_LENGTH.observe(len(generation.prompt))
    metrics.OUTPUT_LENGTH.observe(generation.generated_tokens)
    metrics.MAX_NEW_TOKENS.observe(generation.params.max_tokens or 0)
    metrics.SKIPPED_TOKENS.observe(0)
