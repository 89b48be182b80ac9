"""SmolVLM2 answers about images and videos as transformers does: its twin, and the real model."""

import re

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.support.documents import pdf_of
from tests.support.engines import chat, finished, greedy, one_by_one, outcome, running, staggered, together
from tests.support.pictures import data_uri, picture
from tests.support.servers import serving
from tests.support.smolvlm2 import REAL_MODEL, Smolvlm2Oracle, write_smolvlm2
from tests.support.videos import encoded_video
from trifocal_models.loading.hub import find_checkpoint
from trifocal_router.request import FrameSampling, VideoItem

TOLERANCE = 1e-3


def clip(seeds):
    """Return a file of one second for each picture."""
    return VideoItem(encoded_video("mp4", "libx264", [np.asarray(picture(seed)) for seed in seeds], fps=1))


CLIP = clip(range(7))
LISTED = VideoItem([picture(seed, 70, 130) for seed in (8, 9)], FrameSampling(fps=0.01))
REQUESTS = [
    greedy(chat(CLIP, "What happens?"), 12),
    greedy(chat(picture(1, 210, 120), "What is in the picture?"), 12),
    greedy(chat(picture(2), "Compare", LISTED, picture(3, 30, 33), CLIP), 12),
    greedy(chat("Tell a long story."), 12),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_smolvlm2(tmp_path_factory.mktemp("smolvlm2"))


@pytest.fixture(scope="module")
def expected(folder):
    oracle = Smolvlm2Oracle(folder)
    return [oracle.greedy(request.prompt, request.params.max_tokens) for request in REQUESTS]


@pytest.fixture(scope="module")
async def engine(folder):
    async with running(folder, dtype="float32") as engine:
        yield engine


def assert_match(generations, expected):
    for generation, (prompt_ids, ids, logprobs) in zip(generations, expected, strict=True):
        (choice,) = generation.choices
        assert generation.prompt.token_ids.tolist() == prompt_ids
        assert choice.token_ids == ids
        np.testing.assert_allclose([token.logprob for token in choice.tokens], logprobs, atol=TOLERANCE, rtol=0)


async def test_videos_images_and_text_in_one_batch(engine, expected):
    assert_match(await together(engine, REQUESTS), expected)


async def test_the_twin_would_notice_two_frames_that_change_places(engine, expected):
    swapped = await finished(engine, greedy(chat(clip([0, 1, 2, 4, 3, 5, 6]), "What happens?"), 12))
    assert swapped.prompt.token_ids.tolist() == expected[0][0]
    with pytest.raises(AssertionError):
        assert_match([swapped], expected[:1])


async def test_a_video_is_encoded_once_and_a_second_question_finds_it_in_the_prefix_cache(engine):
    video = clip(range(10, 15))
    encoded = (await engine.health()).images_encoded
    prompts = [chat(video, "What?"), chat(video, "What?"), chat(video, "Why?"), chat("Other text comes first.", video)]
    first, again, second, moved = await one_by_one(engine, [greedy(prompt, 4) for prompt in prompts])
    ((start, image),) = first.prompt.images
    assert second.cached_tokens > start + len(image.token_ids) - engine.info.page_size
    assert moved.cached_tokens == 0
    assert (await engine.health()).images_encoded == encoded + 1
    assert outcome(again) == outcome(first)


async def test_a_page_is_cut_into_tiles(engine):
    generation = await finished(engine, greedy(chat(pdf_of(["A page"]), CLIP), 1))
    assert [len(placed.image.pixels) for placed in generation.prompt.images] == [5, 7]


async def test_small_chunks_and_a_tower_that_pauses_change_no_bit(folder, engine):
    alone = await one_by_one(engine, REQUESTS)
    # A stall limit of 1 ms cuts the tower's work as finely as it can be cut.
    async with running(folder, dtype="float32", max_batch_prefill_tokens=24, max_stall_ms=1) as sliced:
        assert list(map(outcome, await staggered(sliced, REQUESTS[::-1]))) == list(map(outcome, alone[::-1]))


async def test_two_ranks(folder, expected):
    async with running(folder, dtype="float32", num_shard=2, max_batch_prefill_tokens=24) as engine:
        assert_match(await together(engine, REQUESTS), expected)


def moving_shape(shape, colour):
    """Return three seconds of a shape that crosses a white field."""
    frames = []
    for left in range(40, 280, 8):
        frame = Image.new("RGB", (480, 360), "white")
        getattr(ImageDraw.Draw(frame), shape)((left, 100, left + 160, 260), fill=colour)
        frames.append(np.asarray(frame))
    return encoded_video("mp4", "libx264", frames, fps=10, size=(480, 360))


@pytest.mark.slow
def test_the_real_model_names_what_is_in_a_clip_as_transformers_does():
    question = "What is in this video?"
    circle = moving_shape("ellipse", "red")
    square = moving_shape("rectangle", "blue")
    with serving(REAL_MODEL, "--dtype=float32", forked=True) as server:

        def post(route, file):
            video = {"type": "video_url", "video_url": {"url": data_uri(file, "MP4")}}
            messages = [{"role": "user", "content": [video, {"type": "text", "text": question}]}]
            body = {"messages": messages, "temperature": 0, "max_tokens": 12, "logprobs": True}
            return server.http.post(route, json=body).raise_for_status().json()

        tokens = post("/chat_tokenize", circle)["tokenize_response"]
        of_circle, of_square = (post("/v1/chat/completions", file)["choices"][0] for file in (circle, square))

    assert {"red", "circle"} <= set(re.findall(r"\w+", of_circle["message"]["content"].lower()))
    assert {"blue", "square"} <= set(re.findall(r"\w+", of_square["message"]["content"].lower()))
    oracle = Smolvlm2Oracle(find_checkpoint(REAL_MODEL).folder)
    prompt_ids, ids, logprobs = oracle.greedy(chat(VideoItem(circle), question), 12)
    assert [token["id"] for token in tokens] == prompt_ids
    assert of_circle["message"]["content"] == oracle.tokenizer.decode(ids, skip_special_tokens=True).lstrip()
    served = [token["logprob"] for token in of_circle["logprobs"]["content"]]
    np.testing.assert_allclose(served, logprobs, atol=TOLERANCE, rtol=0)
