"""From a shard's token to the bytes of its event, with no shard and no socket."""

import asyncio
import json
import random
from itertools import chain

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, Histogram

from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_proto import generate_pb2 as pb
from trifocal_router.api.openai.reply import ChatReply, CompletionReply
from trifocal_router.api.openai.request import ChatBody, CompletionBody
from trifocal_router.api.transport import SERVER_SEND, EventStream, event_bytes
from trifocal_router.errors import GenerationError
from trifocal_router.generation import Generation, read_tokens
from trifocal_router.intake.pieces import join_pieces
from trifocal_router.params import Params
from trifocal_router.structured.tools import Tools
from trifocal_router.telemetry.quick_histogram import QuickHistogram
from trifocal_router.text.tokenizer import Tokenizer

TEXT = 'A "quoted" \\ line\n\u2028é 🙂 %s <text> <tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
TOOLS = Tools([{"type": "function", "function": {"name": "f"}}])
RUNNING_USAGE = {"include_usage": True, "continuous_usage_stats": True}


@pytest.fixture(scope="module")
def tokenizer(qwen):
    return Tokenizer(Checkpoint(qwen))


def new_generation(tokenizer, **params):
    return Generation(join_pieces([np.arange(3, dtype=np.int32)]), Params(**params), tokenizer, [])


def give(generation, token_ids, choice=0, ends=False):
    for count, token_id in enumerate(token_ids, 1):
        finish = pb.FINISH_LENGTH if ends and count == len(token_ids) else pb.FINISH_NONE
        top = {"top_ids": [token_id], "top_logprobs": [-1e-7]}
        generation.add(pb.Token(choice=choice, id=token_id, logprob=-count / 7, finish=finish, **top))


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("chat", {}),
        ("chat", {"request_id": '%s"<text>'}),
        ("chat", {"logprobs": True}),
        ("chat", {"return_token_ids": True}),
        ("chat", {"stream_options": {"include_usage": True}}),
        ("chat", {"stream_options": RUNNING_USAGE}),
        ("tools", {}),
        ("completion", {}),
        ("completion", {"echo": True}),
        ("completion", {"logprobs": 0}),
    ],
    ids=str,
)
def test_each_event_is_its_chunk_in_ascii(tokenizer, monkeypatch, kind, fields):
    monkeypatch.setattr("time.time", lambda: 1)
    generations = [new_generation(tokenizer, n=2) for _ in range(2 if kind == "completion" else 1)]
    for generation in generations:
        for choice in range(2):
            give(generation, tokenizer.encode(TEXT), choice, ends=True)
    fields = {"stream": True, "request_id": "a"} | fields

    def new_reply():
        if kind == "completion":
            return CompletionReply(CompletionBody(prompt=["a", "b"], **fields), generations, "model")
        body = ChatBody(messages=[{"role": "user", "content": "Hi"}], **fields)
        return ChatReply(body, generations, "model", TOOLS if kind == "tools" else None)

    def without_call_id(chunk):
        for call in chunk["choices"][0].get("delta", {}).get("tool_calls", []):
            call.pop("id", None)
        return chunk

    as_events, as_chunks = new_reply(), new_reply()
    for index, generation in enumerate(generations):
        for token in chain.from_iterable(zip(*(choice.tokens for choice in generation.choices), strict=True)):
            event = as_events.event(index, token).decode("ascii")
            assert event.startswith("data: ") and event.endswith("}\n\n") and event.count("\n") == 2
            expected = without_call_id(as_chunks.chunk(index, token))
            assert without_call_id(json.loads(event.removeprefix("data: "))) == expected


def test_an_event_may_quote_a_lone_surrogate():
    assert event_bytes({"error": "\ud800"}) == b'data: {"error":"\\ud800"}\n\n'


async def test_a_reader_that_is_behind_gets_every_token_and_leaves_the_event_loop_its_turns(tokenizer):
    generations = [new_generation(tokenizer), new_generation(tokenizer)]
    give(generations[0], range(200), ends=True)
    read = [[], []]

    async def read_all():
        reader = read_tokens(generations)
        while reader.has_more:
            await reader.wait()
            for index, token in reader.take():
                read[index].append(token.id)

    reading = asyncio.create_task(read_all())
    counts = set()
    for token_id in range(30):
        give(generations[1], [token_id], ends=token_id == 29)
        await asyncio.sleep(0)
        counts.add(len(read[0]))
    await asyncio.wait_for(reading, 10)
    assert read == [list(range(200)), list(range(30))] and len(counts) > 5


async def test_an_error_comes_after_the_tokens_before_it(tokenizer):
    generation = new_generation(tokenizer)
    give(generation, range(100))
    generation.end(GenerationError("lost"))
    read = []
    with pytest.raises(GenerationError):
        async for token in generation:
            read.append(token.id)
    assert read == list(range(100))
    with pytest.raises(GenerationError):
        await generation.result()


async def test_no_event_is_made_while_a_write_waits_for_the_client():
    made = []
    may_write = asyncio.Event()
    body = []

    async def produce(write):
        for number in range(3):
            made.append(number)
            await write(b"%d" % number)

    async def send(message):
        if message["type"] == "http.response.body":
            await may_write.wait()
            body.append(message["body"])

    streaming = asyncio.create_task(EventStream(produce)({SERVER_SEND: send}, asyncio.Queue().get, send))
    for _ in range(10):
        await asyncio.sleep(0)
    assert made == [0]
    may_write.set()
    await streaming
    assert body == [b"0", b"1", b"2", b""]


def test_the_quick_histogram_has_the_librarys_series():
    bounds = [0.00015, 0.01, 1.0, 145.5]
    ours, theirs = CollectorRegistry(), CollectorRegistry()
    histograms = [
        QuickHistogram("gap", "A gap", bounds, ours),
        Histogram("gap", "A gap", registry=theirs, buckets=bounds),
    ]
    rng = random.Random(0)
    for value in [0, *bounds, *(10 ** rng.uniform(-5, 3) for _ in range(100))]:
        for histogram in histograms:
            histogram.observe(value)

    def series(registry):
        (family,) = registry.collect()
        return family.type, [sample[:3] for sample in family.samples if sample.name != "gap_created"]

    assert series(ours) == series(theirs)
