"""The fields of a line of the output."""

import json
import uuid
from http import HTTPStatus
from typing import Any

from trifocal.cli.batch_job.entries import Entry
from trifocal.cli.batch_job.lines import Line
from trifocal.cli.batch_job.routes import Call
from trifocal_router.api.fields import Json
from trifocal_router.api.media_sizes import media_sizes
from trifocal_router.api.openai.errors import error_reply
from trifocal_router.api.transport import encode_json
from trifocal_router.choice import Choice, plain_finish
from trifocal_router.errors import GenerationError, OriginError, RequestError, UnknownModelError
from trifocal_router.generation import Generation

Record = dict[str, Any]


def answer_record(entry: Entry, line: Line, call: Call, generations: list[Generation], model: str) -> Record:
    """Return the record of an answer. `model` is the name that the route's reply is to have.

    An answer never has the key `error`, not even as a null, since readers tell an error by that key.
    """
    sequences = [_sequence(choice) for each in generations for choice in each.ranked()[: each.params.n]]
    completion_tokens = sum(each.generated_tokens for each in generations)
    if call.only_scores:
        sequences = [{"text": "", "finish_reason": "length", "logprob": 0.0}] * len(sequences)
        completion_tokens = 0
    best, *others = sequences
    record = {
        **line.fields(),
        **best,
        "prompt_tokens": sum(len(each.prompt) for each in generations),
        "completion_tokens": completion_tokens,
    }
    if len(generations) == 1:
        record |= media_sizes(generations[0].prompt)
    if reasoning_tokens := sum(each.reasoning_tokens for each in generations):
        record["reasoning_tokens"] = reasoning_tokens
    if others:
        record["other_sequences"] = others
    if not (entry.envelope or call.has_details):
        return record

    reply = json.loads(encode_json(call.reply(generations, model), is_event=True))  # ASCII can hold a lone surrogate
    if call.has_details:
        record["reply"] = reply
    if entry.envelope:
        record |= _openai_fields(entry.envelope.custom_id, HTTPStatus.OK, reply)
    return record


def error_record(entry: Entry, line: Line, error: RequestError) -> Record:
    is_retryable = isinstance(error, GenerationError | OriginError | UnknownModelError)  # a rerun may have the adapter
    record = {**line.fields(), "error": str(error), "retryable": is_retryable}
    if entry.envelope:
        reply = error_reply(error)
        record |= _openai_fields(entry.envelope.custom_id, reply.status, reply.body)
    return record


def encode_record(record: Record) -> bytes:
    line = json.dumps(record, ensure_ascii=False) + "\n"
    return line.encode(errors="backslashreplace")  # a file's name need not be Unicode


def _sequence(choice: Choice) -> Record:
    record = {"text": choice.text, "finish_reason": plain_finish(choice.finish), "logprob": choice.logprob}
    if reasoning := choice.reasoning:
        record["reasoning"] = reasoning
    return record


def _openai_fields(custom_id: Any, status: int, body: Json) -> Record:
    response = {"status_code": status, "request_id": f"req_{uuid.uuid4().hex}", "body": body}
    return {"custom_id": custom_id, "response": response}
