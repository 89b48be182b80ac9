"""On a CPU an answer is the same to the last bit, whatever the batch, the chunks and the caches do."""

from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support.engines import chat, finished, greedy, one_by_one, outcome, running, staggered, together
from tests.support.pictures import picture
from tests.support.prompts import build_prompt
from tests.support.twins import TWINS
from trifocal_router.errors import InvalidRequestError
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.params import Params
from trifocal_router.request import ChatPrompt, RawPrompt, Request, VideoItem
from trifocal_router.scheduling import scheduler
from trifocal_router.scheduling.new_request import new_request
from trifocal_router.scheduling.pace import Pace

A, B = picture(1, 280, 230), picture(2, 100, 150)
PREAMBLE = (
    "You look at pictures, and say in plain words what there is to see in them, with care. " * 2
    + "Be brief and be kind, please."
)


def requests():
    def seeded(prompt, seed, **params):
        return Request(prompt, Params(max_tokens=44, ignore_eos=True, seed=seed, **params))

    return [
        greedy(chat(PREAMBLE, A, "What is in the picture? " * 8), 40, ignore_eos=True),
        seeded(chat(PREAMBLE, B, "Describe it."), 1, temperature=0.8, top_p=0.9, repetition_penalty=1.3),
        seeded(chat("Tell a story."), 2, top_k=30, frequency_penalty=0.5, presence_penalty=0.3, n=2),
        greedy(chat(B, "And this?"), 36, ignore_eos=True, beam_width=2, n=2),
        seeded(chat("Name some colours."), 3, typical_p=0.8, min_p=0.01, processed_logprobs=True),
    ]


@dataclass
class Setup:
    folder: Path
    dtype: str

    def twins_only(self):
        if self.folder.name.startswith("smolvlm"):
            pytest.skip("slow on the real model, and it has no part in this")

    def start(self, **options):
        return running(self.folder, dtype=self.dtype, **options)


@pytest.fixture(
    scope="module",
    params=[
        ("qwen", "bfloat16"),
        ("qwen", "float16"),
        ("qwen", "float32"),
        ("qwen3_5_moe", "bfloat16"),
        pytest.param(("qwen3_5", "float32"), marks=pytest.mark.slow),
        pytest.param(("qwen3_moe", "float16"), marks=pytest.mark.slow),
        pytest.param(("smolvlm", "bfloat16"), marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def setup(request):
    family, dtype = request.param
    return Setup(request.getfixturevalue(family), dtype)


@pytest.fixture(scope="module")
async def solo(setup):
    async with setup.start(prefix_caching=False, image_cache_mb=0) as engine:
        generations = await one_by_one(engine, requests())
        assert (await engine.health()).images_encoded == 3
    assert not any(generation.cached_tokens for generation in generations)
    return list(map(outcome, generations))


@pytest.mark.parametrize(("chunk", "send"), [(7, together), (32, staggered)])
async def test_any_batch_and_chunk_size(setup, solo, chunk, send):
    # A stall limit of 1 ms also cuts the vision tower's work as finely as it can be cut.
    async with setup.start(max_batch_prefill_tokens=chunk, max_stall_ms=1 if chunk == 32 else 150) as engine:
        assert list(map(outcome, await send(engine, requests()))) == solo


async def test_padded_static_buffers_and_steps_launched_ahead(setup, solo):
    """This is a GPU's decode path, less the capture. Overlap scheduling runs in the batches that have no beams."""
    setup.twins_only()
    async with setup.start(as_on_a_gpu=True, max_batch_total_tokens=20 * 32) as engine:
        with patch.object(Pace, "decode_steps", lambda self, rows: 16):
            for chosen in [0, 1, 2, 4], [2, 4, 2], [0, 1, 2, 3, 4, 2, 2, 2, 2]:
                generations = await together(engine, [requests()[index] for index in chosen])
                assert list(map(outcome, generations)) == [solo[index] for index in chosen]


async def test_prefix_hits_before_inside_and_after_an_image(setup, solo):
    request = requests()[0]
    async with setup.start(max_batch_total_tokens=1024) as engine:
        if engine.info.states:
            pytest.skip("a hybrid resumes only at its snapshots; see test_hybrids.py")
        await finished(engine, greedy(chat(PREAMBLE), 1))
        before = await finished(engine, request)
        after = await finished(engine, request)
        ((start, image),) = before.prompt.images
        end = start + len(image.token_ids)

        # Pages are evicted from a sequence's end, so a filler of the right size leaves a part of the image.
        kept = start // engine.info.page_size + 1
        filler = (engine.info.pages - kept) * engine.info.page_size - 1
        await finished(engine, greedy(RawPrompt("<|endoftext|>" * filler), 1))
        inside = await finished(engine, request)

        assert 0 < before.cached_tokens <= start < inside.cached_tokens < end <= after.cached_tokens
        assert outcome(before) == outcome(inside) == outcome(after) == solo[0]
        assert (await engine.health()).images_encoded == 1


async def test_an_embedding_hit(setup, solo):
    async with setup.start() as engine:
        await finished(engine, greedy(chat("Other text comes first.", A), 1))
        generation = await finished(engine, requests()[0])
        assert (generation.cached_tokens, (await engine.health()).images_encoded) == (0, 1)
    assert outcome(generation) == solo[0]


@pytest.mark.parametrize("prefix_caching", [True, False])
async def test_preemption_in_the_middle_of_each_answer(setup, solo, prefix_caching):
    if not prefix_caching:
        setup.twins_only()
    # The stall limit is out of reach, so that each prompt is done in one step on any machine.
    options = {"max_batch_total_tokens": 20 * 32, "prefix_caching": prefix_caching, "max_stall_ms": 600_000}
    async with setup.start(**options) as engine:
        for request, expected in zip(requests(), solo, strict=True):
            # An older request leaves just enough room at first, and doubles its pages after a dozen steps.
            pages = len(build_prompt(engine.prompts, request.prompt)) // 32 + request.params.rows
            older = greedy(RawPrompt("<|endoftext|>" * 20), 16, ignore_eos=True, n=min(10, 19 - pages))
            before = await engine.health()
            sent = []
            with patch.object(scheduler, "new_request", noting(sent)):
                _, generation = await together(engine, [older, request])
            assert (await engine.health()).preemptions > before.preemptions
            assert max(sent) > 0 or request.params.beam_width  # which starts again from its prompt
            assert outcome(generation) == expected
        assert list(map(outcome, await together(engine, requests()))) == solo


def noting(generated_counts):
    def note(generation, request_id):
        generated_counts.append(len(generation.choices[0].tokens))
        return new_request(generation, request_id)

    return note


async def test_each_image_gets_its_own_answer(setup):
    patched = A.copy()
    patched.paste((0, 255, 0), (200, 200, 204, 204))
    a, b, almost_a = (greedy(chat(image, "What is in the picture? " * 8), 4) for image in (A, B, patched))
    async with setup.start() as engine:
        with pytest.raises(InvalidRequestError, match="exceed the limit"):
            await engine.start(greedy(a.prompt, 100_000))
        first, other, again, nearly = await one_by_one(engine, [a, b, a, almost_a])
    assert outcome(first) == outcome(again)
    assert again.cached_tokens >= 64
    assert outcome(other) != outcome(first) != outcome(nearly)
    assert other.cached_tokens == nearly.cached_tokens == 0


@pytest.mark.parametrize("family", TWINS)
async def test_every_family_under_batching_chunking_cache_hits_and_preemption(family, request):
    folder, asked = request.getfixturevalue(family), requests()
    if family.startswith("qwen"):
        asked.append(greedy(chat(VideoItem([A, A.rotate(90), A]), B, "What happens?"), 20))
    async with running(folder, prefix_caching=False, image_cache_mb=0) as engine:
        alone = await one_by_one(engine, asked)
    tokens = max(len(generation.prompt) for generation in alone) + 6 * 32
    async with running(folder, max_batch_prefill_tokens=19, max_stall_ms=1, max_batch_total_tokens=tokens) as engine:
        hungry = greedy(chat("Hi"), 90, n=engine.info.pages // 5, ignore_eos=True)
        of_one_caller = [replace(each, ticket=hungry.ticket) for each in [hungry] * 2 + asked]  # so they go in order
        crowded = (await together(engine, of_one_caller))[2:]
        _, cached = await one_by_one(engine, asked[:1] * 2)
        health = await engine.health()
    assert list(map(outcome, [*crowded, cached])) == list(map(outcome, [*alone, alone[0]]))
    assert health.merges and health.preemptions and cached.cached_tokens


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
async def test_rows_that_take_turns(qwen, as_on_a_gpu):
    light = greedy(chat("Hi"), 300, ignore_eos=True)
    heavy = [replace(each, ticket=Ticket(1)) for each in requests()]
    async with running(qwen, as_on_a_gpu=as_on_a_gpu) as engine:
        alone = await one_by_one(engine, heavy)
        with (
            patch.object(Pace, "quick_rows", 3),
            patch.object(engine.scheduler, "handle_reply", wraps=engine.scheduler.handle_reply) as replies,
        ):
            _, *crowded = await together(engine, [light, *heavy])
    assert list(map(outcome, crowded)) == list(map(outcome, alone))
    assert max(call.args[0].decoded_rows for call in replies.call_args_list) < sum(each.params.rows for each in heavy)


async def test_more_images_in_flight_than_the_caches_hold(qwen):
    asked = [greedy(chat(picture(seed, 560, 560), "What?"), 3) for seed in range(20)]
    async with running(qwen, image_cache_mb=1, max_batch_total_tokens=2048) as engine:
        crowded = await together(engine, [replace(each, ticket=Ticket()) for each in asked * 2])
    async with running(qwen, prefix_caching=False) as engine:
        alone = await one_by_one(engine, asked)
    assert list(map(outcome, crowded)) == list(map(outcome, alone * 2))


async def test_requests_that_arrive_together_compute_their_prefix_once(qwen):
    asked = [greedy(chat(PREAMBLE, A, f"Question {number}?"), 2) for number in range(6)]
    async with running(qwen) as engine:
        generations = await together(engine, asked)
        health = await engine.health()
    assert health.images_encoded == 1
    assert health.prompt_tokens_computed < len(generations[0].prompt) + 5 * 2 * engine.info.page_size


@pytest.mark.slow
async def test_the_next_turn_of_a_chat_pays_only_for_what_is_new(smolvlm):
    question = chat("Tell a long story about a lighthouse.")
    async with running(smolvlm) as engine:
        first = await finished(engine, greedy(question, 70))
        turns = [("assistant", first.choices[0].text), ("user", "Go on.")]
        more = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
        second = await finished(engine, greedy(ChatPrompt(question.messages + more), 1))
    assert len(first.prompt) < 32 and second.cached_tokens == 64
