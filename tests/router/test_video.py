import io
import tracemalloc

import numpy as np
import pytest

from tests.support.engines import chat
from tests.support.pictures import data_uri, encoded, picture
from tests.support.prompts import build_prompt
from tests.support.videos import number_of, turned_clockwise, video_file
from trifocal.offline.inputs import raw_prompt
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.media.video import open_clip
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.options import Options
from trifocal_router.request import FrameSampling, ImageItem, RawPrompt, VideoItem


def sampled(data, fps=2, max_frames=768):
    with open_clip(io.BytesIO(data), fps, max_frames, 10**8) as clip:
        return clip, list(clip.frames)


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
        (5, {}, [0, 1, 3, 4]),
        (1, {}, [0]),
    ],
)
def test_frames_are_sampled_evenly_with_their_times(form, frames, settings, numbers):
    clip, images = sampled(video_file(frames, **form), **settings)
    assert list(map(number_of, images)) == numbers
    assert clip.times == pytest.approx([number / 10 for number in numbers])
    assert frames == 1 or clip.fps == pytest.approx(len(numbers) / frames * 10)


def test_rotation_is_honoured():
    _, (*_, upright) = sampled(data := video_file(6))
    _, (*_, turned) = sampled(turned_clockwise(data))
    assert np.array_equal(np.rot90(upright, -1), turned)


WHOLE = video_file(30)
BAD = {
    "neither MP4 nor WebM": encoded(picture(0)),
    "it is neither": b"#EXTM3U\n#EXTINF:1,\nother.ts\n",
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
