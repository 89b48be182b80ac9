import base64
import io
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from tests.support.engines import chat
from tests.support.pictures import data_uri, encoded, picture
from tests.support.prompts import build_prompt
from tests.support.videos import number_of, sampled, video_file
from trifocal.offline.inputs import raw_prompt
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.processor import PixelLimits
from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.media.frame_lists import in_first_shape
from trifocal_router.intake.media.video_job import VideoJob
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.options import Options
from trifocal_router.request import FrameSampling, ImageItem, RawPrompt, VideoItem


@pytest.mark.parametrize(
    "form",
    [{"format": "mp4"}, {"format": "mp4", "movflags": "frag_keyframe"}, {"format": "webm", "live": "1"}],
    ids=str,
)
@pytest.mark.parametrize(
    ("frames", "settings", "numbers"),
    [
        (50, {}, [0, 5, 11, 16, 22, 27, 33, 38, 44, 49]),
        (50, {"max_frames": 5}, [0, 16, 33, 49]),
        (50, {"fps": 1000}, list(range(50))),
        (50, {"num_frames": 3}, [0, 24, 49]),
        (50, {"num_frames": 3, "fps": 1000}, [0, 24, 49]),
        (50, {"num_frames": 30, "fps": 1}, [0, 16, 33, 49]),
        (50, {"min_frames": 5, "fps": 0.1}, [0, 12, 24, 37, 49]),
        (50, {"min_frames": 2, "fps": 0.1}, [0, 49]),
        (5, {"num_frames": 32}, [0, 1, 2, 3, 4]),
        (5, {}, [0, 1, 3, 4]),
        (1, {}, [0]),
    ],
)
def test_frames_are_sampled_evenly_with_their_times(form, frames, settings, numbers):
    clip, images = sampled(video_file(frames, **form), **settings)
    assert list(map(number_of, images)) == numbers
    assert clip.times == pytest.approx([number / 10 for number in numbers])
    assert frames == 1 or clip.fps == pytest.approx(len(numbers) / frames * 10)


WHOLE = video_file(30)
BAD = {
    "it is not one of these: MP4": encoded(picture(0)),
    "not one of these": b"#EXTM3U\n#EXTINF:1,\nother.ts\n",
    "cannot be decoded": WHOLE[: len(WHOLE) // 2],
    "invalid video": WHOLE[:60].ljust(WHOLE.index(b"moov") - 4, b"\x55") + WHOLE[WHOLE.index(b"moov") - 4 :],
    "it has no": video_file(0),
    "video 1: it": video_file(0, format="webm"),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_gets_a_400(server, cause):
    content = [{"type": "video_url", "video_url": {"url": data_uri(BAD[cause], "MP4")}}]
    response = server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": content}]})
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_a_request_sets_the_rate_and_the_frames(server):
    def tokens(**settings):
        content = [{"type": "video_url", "video_url": {"url": data_uri(WHOLE, "MP4")} | settings}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        return server.http.post("/v1/chat/completions", json=body).json()["usage"]["prompt_tokens"]

    pair = tokens(max_frames=2)
    assert (tokens(), tokens(fps=4)) == (pair + 2 * 6, pair + 5 * 6)  # 6 tokens for two frames


def test_each_marker_takes_the_next_item_of_its_kind(qwen):
    builder = PromptBuilder(Checkpoint(qwen))
    text = "<|image_pad|><|video_pad|><|image_pad|>"
    first, video, second = ImageItem(picture(1)), VideoItem([picture(2)] * 4), ImageItem(picture(3))

    def digests(text, *media):
        return [placed.image.digest for placed in build_prompt(builder, RawPrompt(text, media)).images]

    expected = digests("<|image_pad|>", first) + digests("<|video_pad|>", video) + digests("<|image_pad|>", second)
    assert digests(text, first, video, second) == digests(text, video, first, second) == expected
    with pytest.raises(InvalidRequestError, match="invalid image: image 2:"):
        digests(text, first, video, ImageItem(b"not an image"))


def test_a_family_without_video_says_so(idefics):
    with pytest.raises(InvalidRequestError, match="this model does not take video"):
        build_prompt(PromptBuilder(Checkpoint(idefics)), chat(VideoItem(WHOLE)))


@pytest.mark.parametrize("family", ["qwen", "qwen3"])
@pytest.mark.parametrize("frames", [1, 7, 200])
def test_the_token_budget_holds(family, frames, request):
    builder = PromptBuilder(Checkpoint(request.getfixturevalue(family)), Options(max_video_tokens=300))
    ((_, video),) = build_prompt(builder, chat(VideoItem([picture(0, 900, 600)] * frames))).images
    assert 150 < len(video.token_ids) <= 300


def test_an_hour_takes_no_more_memory_than_a_minute(qwen, tmp_path):
    builder, peaks = PromptBuilder(Checkpoint(qwen), on_cpu=True), []
    for seconds in 60, 3600:
        (file := tmp_path / f"{seconds}.mp4").write_bytes(video_file(seconds, fps=1))
        tracemalloc.start()
        ((_, video),) = build_prompt(builder, chat(VideoItem(file, FrameSampling(max_frames=60)))).images
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(video.pixels) == 30
    assert peaks[1] < peaks[0] + 16 * 3600  # for the frames' timestamps


def test_the_forms_of_a_video_in_python(qwen2_5, tmp_path):
    builder, frames = PromptBuilder(Checkpoint(qwen2_5)), [picture(seed) for seed in range(4)]
    array = np.stack(frames)
    (file := tmp_path / "a.mp4").write_bytes(WHOLE)

    def digests(video, count=1):
        prompt = raw_prompt({"prompt": "<|video_pad|>" * count, "multi_modal_data": {"video": video}})
        return [each.digest for _, each in build_prompt(builder, prompt).images]

    metadata = {"fps": 30, "frames_indices": [0, 15, 30, 45], "total_num_frames": 60}
    assert digests(frames) == digests(array) == digests(list(array)) == digests((array, metadata))
    assert digests((array, {"fps": 1})) != digests(array)  # only its positions differ
    assert digests([array, str(file)], 2) == digests(array) + digests(WHOLE)
    for wrong, cause in (array / 255, "a video must be"), (array[:0], "no frames"), ((array, {"fps": 0}), "`fps`"):
        with pytest.raises(InvalidRequestError, match=cause):
            digests(wrong)


JPEGS = [encoded(picture(seed), "JPEG") for seed in range(6)]
FRAMES = [Image.open(io.BytesIO(file)) for file in JPEGS]


def frame_list(files):
    return "data:video/jpeg;base64," + ",".join(base64.b64encode(file).decode() for file in files)


@pytest.fixture(scope="module")
def builder(qwen3):
    """Qwen3-VL's prompt shows the frames' times, and so its digest depends on them."""
    return PromptBuilder(Checkpoint(qwen3), on_cpu=True)


def prepared(builder, source, times=None, limits=(), **sampling):
    video = VideoItem(source, FrameSampling(**sampling), times, PixelLimits(*limits))
    return build_prompt(builder, chat(video)).images[0].image


@pytest.mark.parametrize(
    ("settings", "numbers", "times"),
    [
        ({}, range(6), range(6)),
        ({"fps": 4}, range(6), [0, 0.25, 0.5, 0.75, 1, 1.25]),
        ({"num_frames": 3}, range(3), range(3)),
        ({"num_frames": 32}, range(6), range(6)),
        ({"max_frames": 2}, [0, 5], [0, 5]),
        ({"times": [0, 1, 2, 30, 40, 50]}, range(6), [0, 1, 2, 30, 40, 50]),
    ],
)
def test_a_list_of_jpegs_is_read_as_vllm_reads_it(builder, settings, numbers, times):
    expected = prepared(builder, [FRAMES[number] for number in numbers], list(times))
    assert prepared(builder, frame_list(JPEGS), **settings).digest == expected.digest


def test_a_list_of_jpegs_gives_its_rate_to_a_model_that_counts_seconds(qwen2_5):
    builder = PromptBuilder(Checkpoint(qwen2_5))
    assert prepared(builder, frame_list(JPEGS)).digest == prepared(builder, FRAMES, fps=1).digest
    assert prepared(builder, frame_list(JPEGS)).digest != prepared(builder, FRAMES, fps=2).digest


def test_a_list_of_jpegs_is_served(server):
    def post(url):
        content = [{"type": "video_url", "video_url": {"url": url}}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        return server.http.post("/v1/chat/completions", json=body).json()

    short, long = (post(frame_list(JPEGS[:count]))["usage"]["prompt_tokens"] for count in (2, 6))
    assert long == short + 2 * 6  # 6 tokens for two frames
    assert "video 1: frame 2: " in post(frame_list([JPEGS[0], b"not a picture"]))["error"]["message"]


@pytest.mark.parametrize(
    ("source", "settings", "cause"),
    [
        (frame_list([]), {}, "it has no frames"),
        (frame_list(JPEGS[:1]) + ",!", {}, "frame 2: its base64 encoding is invalid"),
        (frame_list([]) + "," * 100_000, {}, "it lists more than 65,536 frames"),
        (frame_list(JPEGS), {"times": [0, 1]}, "it has 6 frames, but `frames_indices` has 2"),
        (WHOLE, {"times": [0, 1]}, "`frames_indices` is for frames"),
        *[
            (source, {name: 65}, f"`{name}` is 65, but --max-video-tokens allows only 64")
            for source in (WHOLE, frame_list(JPEGS), FRAMES)
            for name in ("min_frames", "num_frames")
        ],
    ],
    ids=lambda value: "",
)
def test_what_cannot_take_effect_is_refused_by_name(builder, source, settings, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        prepared(builder, source, **settings)


def test_the_limit_on_source_pixels_holds_for_every_listed_frame(qwen):
    builder = PromptBuilder(Checkpoint(qwen), Options(max_source_pixels=10_000))
    with pytest.raises(InvalidRequestError, match=r"frame 2: .*--max-source-pixels"):
        prepared(builder, frame_list([JPEGS[0], encoded(picture(0, 150, 100), "JPEG")]))


@pytest.mark.parametrize("source", [WHOLE, frame_list(JPEGS), FRAMES], ids=["file", "list", "images"])
def test_frame_counts_and_pixel_limits_take_effect(builder, source):
    assert len(prepared(builder, source).pixels) == 3
    assert len(prepared(builder, source, num_frames=4).pixels) == 2
    assert len(prepared(builder, source, max_frames=2).pixels) == 1
    assert prepared(builder, source).size == (96, 64)
    assert prepared(builder, source, limits=(192 * 128, None)).size == (192, 128)
    assert prepared(builder, source, limits=(None, 32 * 32)).size == (32, 32)


@pytest.mark.parametrize("source", [WHOLE, frame_list(JPEGS)], ids=["file", "list"])
def test_the_cache_keeps_settings_and_salts_apart(qwen, source):
    media = PromptBuilder(Checkpoint(qwen)).media

    def is_cached(salt=b"", limits=(), **sampling):
        video = VideoItem(source, FrameSampling(**sampling), limits=PixelLimits(*limits))
        inspected = media.inspect(video, salt, lambda: None)
        if isinstance(inspected, VideoJob):
            media.cache.put(inspected.key, any_video)
        return not isinstance(inspected, VideoJob)

    any_video = prepared(PromptBuilder(Checkpoint(qwen)), FRAMES)
    variants = [{}, {"salt": b"a"}, {"salt": b"b"}, {"limits": (9000, None)}, {"limits": (None, 9000)}]
    variants += [{"fps": 3}, {"max_frames": 2}, {"num_frames": 2}]
    if source is WHOLE:
        variants.append({"min_frames": 10})
    assert not any(is_cached(**variant) for variant in variants)
    assert all(is_cached(**variant) for variant in variants)


def test_a_frame_of_another_shape_gets_bars_and_is_not_stretched():
    frames = [Image.new("RGB", size, "white") for size in [(96, 64), (192, 128), (64, 128)]]
    _, larger, upright = in_first_shape(frames)
    assert larger is frames[1]
    assert (upright.size, upright.getbbox()) == ((96, 64), (32, 0, 64, 64))
