"""SmolVLM2's prompts and pixels are those of transformers' processor, and its videos keep the server's limits."""

import json
import shutil
from fractions import Fraction

import numpy as np
import pytest
from num2words import num2words

from tests.support.engines import chat
from tests.support.pictures import picture
from tests.support.prompts import build_prompt
from tests.support.smolvlm2 import Smolvlm2Oracle, write_smolvlm2
from tests.support.videos import encoded_video, video_file
from trifocal.offline.inputs import raw_prompt
from trifocal_models.families.smolvlm.numerals import in_words
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.processor import PixelLimits
from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.options import Options
from trifocal_router.request import ChatPrompt, FrameSampling, ImageItem, RawPrompt, VideoItem

FILE = video_file(50)
FRAMES = [picture(seed) for seed in range(3)]
LISTED = VideoItem(FRAMES, FrameSampling(fps=0.02))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_smolvlm2(tmp_path_factory.mktemp("smolvlm2"))


@pytest.fixture(scope="module")
def builder(folder):
    return PromptBuilder(Checkpoint(folder))


@pytest.fixture(scope="module")
def oracle(folder):
    return Smolvlm2Oracle(folder)


def assert_same_inputs(builder, oracle, given):
    prompt = build_prompt(builder, given)
    expected = oracle.inputs(given)
    assert prompt.token_ids.tolist() == expected["input_ids"][0].tolist()
    pixels = np.concatenate([placed.image.pixels for placed in prompt.images])
    np.testing.assert_allclose(pixels / 127.5 - 1, expected["pixel_values"][0].permute(0, 2, 3, 1), atol=1e-5)


def prepared(builder, video):
    return build_prompt(builder, chat(video)).images[0].image


def text_of(builder, given):
    return builder.tokenizer.decode(build_prompt(builder, given).token_ids.tolist())


def copy_with(folder, destination, name, content):
    shutil.copytree(folder, destination, dirs_exist_ok=True)
    (destination / name).write_text(json.dumps(content))
    return destination


@pytest.mark.parametrize(
    ("frames", "rate", "settings"),
    [
        (50, 10, {}),
        (1, 25, {}),
        (4, 25, {}),  # too short for one frame at the rate
        (25, 10, {}),  # a half is rounded to the even count
        (35, 10, {}),
        (140, 10, {}),  # the longest that keeps its ends
        (141, 10, {}),
        (500, Fraction(30000, 1001), {}),
        (130, 1, {}),  # into a third minute
        (7, Fraction(1, 1024), {}),  # over an hour
        (50, 10, {"fps": 0.5}),
        (50, 10, {"fps": 2, "max_frames": 7}),
        (50, 10, {"max_frames": 2}),
        (23, 10, {"fps": 1000, "max_frames": 30}),
    ],
    ids=str,
)
def test_a_file_is_sampled_and_written_as_transformers_does(builder, oracle, frames, rate, settings):
    video = VideoItem(video_file(frames, rate), FrameSampling(**settings))
    assert_same_inputs(builder, oracle, chat(video, "What happens?"))


@pytest.mark.parametrize(("frames", "rate"), [(48, 24), (75, 30), (105, 30)])
def test_timestamps_rounded_to_milliseconds_change_no_count_or_length(builder, frames, rate):
    webm, mp4 = (VideoItem(video_file(frames, rate, format)) for format in ("webm", "mp4"))
    assert text_of(builder, chat(webm)) == text_of(builder, chat(mp4))


def test_a_variable_rate_is_sampled_by_time(builder):
    text = text_of(builder, chat(VideoItem(encoded_video("mp4", "libx264", times=[0, 100, 200, 4100], max_b_frames=0))))
    assert "four frames from a 0:00:04 " in text
    assert [part[:5] for part in text.split("Frame from ")[1:]] == ["00:00", "00:01", "00:02", "00:04"]


@pytest.mark.parametrize(
    "parts",
    [
        [LISTED],
        [LISTED, "Describe it."],
        [LISTED, "\n Describe it."],
        [LISTED, "1. Count to   20,\n\n2 at a time."],
        ["Look:  ", LISTED, " and"],
        ["Look", LISTED, LISTED],
        [picture(1, 200, 90), "Compare", VideoItem(FILE), picture(2, 30, 70), LISTED, "?"],
        [VideoItem([picture(3, 31, 200)] * 2, FrameSampling(fps=2**-16))],  # of more than a day
        [picture(1, 200, 90), "What is this?"],
    ],
)
def test_a_video_is_tokenized_with_the_text_around_it(builder, oracle, parts):
    assert_same_inputs(builder, oracle, chat(*parts))


def test_the_twin_would_notice_a_video_that_is_tokenized_alone(builder):
    encode = builder.tokenizer.encode
    assert encode("User: You") != encode("User: ") + encode("You")
    assert encode("\n\nDescribe") != encode("\n\n") + encode("Describe")


def test_videos_in_later_turns_and_in_raw_prompts(builder, oracle):
    messages = [
        {"role": "user", "content": [{"type": "image"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "A shape."}]},
        {"role": "user", "content": [{"type": "video"}]},
    ]
    assert_same_inputs(builder, oracle, ChatPrompt(messages, [ImageItem(picture(1)), LISTED]))
    assert_same_inputs(builder, oracle, RawPrompt("User: <video>What?<image>", [LISTED, ImageItem(picture(1))]))
    with pytest.raises(InvalidRequestError, match=r"0 video markers \(<video>\) but 1 videos"):
        build_prompt(builder, RawPrompt("What?", [LISTED]))


def test_users_text_is_no_marker(builder):
    text = "Is <video> a tag, or <global-img>?"
    assert text_of(builder, chat(text, LISTED)).startswith(f"<|im_start|>User: {text}You are provided")


def test_listed_frames_have_the_times_and_the_length_of_their_video(builder):
    metadata = {"fps": 30, "frames_indices": [0, 1830, 2000], "total_num_frames": 2940}
    text = text_of(builder, raw_prompt({"prompt": "<video>", "multi_modal_data": {"video": (FRAMES, metadata)}}))
    assert "three frames from a 0:01:38 " in text
    assert [part[:5] for part in text.split("Frame from ")[1:]] == ["00:00", "01:01", "01:06"]


def test_the_settings_of_a_saved_video_processor_are_read(folder, tmp_path):
    settings = {"fps": 3, "num_frames": 5, "size": {"longest_edge": 40}, "max_image_size": {"longest_edge": 58}}
    copy = copy_with(folder, tmp_path, "video_preprocessor_config.json", settings)
    for frames in 12, 50:
        assert_same_inputs(PromptBuilder(Checkpoint(copy)), Smolvlm2Oracle(copy), chat(VideoItem(video_file(frames))))


def test_a_template_with_its_own_place_for_videos_is_kept(folder, tmp_path):
    source = Checkpoint(folder).chat_template.replace("{% endif %}", "{% else %}Clip: <video>{% endif %}")
    copy = copy_with(folder, tmp_path, "chat_template.json", {"chat_template": source})
    assert "User: Clip: You are provided" in text_of(PromptBuilder(Checkpoint(copy)), chat(LISTED))


def test_numbers_are_spelled_as_in_transformers():
    numbers = [*range(1200), *range(1200, 1_000_000, 997), 100_000, 999_999]
    assert list(map(in_words, numbers)) == list(map(num2words, numbers))


@pytest.mark.parametrize(
    ("source", "settings", "count"),
    [
        (FILE, {"num_frames": 17}, 17),
        (FILE, {"num_frames": 17, "fps": 1}, 5),
        (FILE, {"min_frames": 15}, 15),
        (FILE, {"min_frames": 19, "max_frames": 19, "fps": 0.01}, 19),
        (FRAMES * 7, {}, 12),
        (FRAMES * 7, {"max_frames": 30}, 21),
    ],
    ids=lambda value: "",
)
def test_counts_of_frames_take_effect(builder, source, settings, count):
    assert prepared(builder, VideoItem(source, FrameSampling(**settings))).pixels.shape == (count, 58, 58, 3)


def test_the_ends_stay_if_the_rest_has_too_few_frames(builder):
    video = prepared(builder, VideoItem(FILE, FrameSampling(fps=0.01, min_frames=45, max_frames=45)))
    assert len(np.unique(video.pixels, axis=0)) == 45


@pytest.mark.parametrize("max_tokens", [200, 777, 2048])
def test_a_video_keeps_within_its_tokens_its_reserved_bytes_and_the_largest_shape(folder, max_tokens):
    builder = PromptBuilder(Checkpoint(folder), Options(max_video_tokens=max_tokens))
    item = VideoItem(FRAMES * 40, FrameSampling(fps=0.01, max_frames=120))
    video = prepared(builder, item)
    assert 0.6 * max_tokens < len(video.token_ids) <= max_tokens
    assert video.pixels.shape == builder.processor.largest_video_shape(max_tokens)
    assert video.pixels.nbytes == builder.media.inspect(item, b"", lambda: None).prepared_bytes
    assert video.embedded.sum() == 9 * len(video.pixels)


@pytest.mark.parametrize(
    ("settings", "limits", "max_tokens", "cause"),
    [
        ({}, (58 * 58 + 1, None), 2048, "`min_pixels` is 3365"),
        ({}, (None, 58 * 58 - 1), 2048, "`max_pixels` is 3363, but this model sees every frame at 58x58"),
        ({"num_frames": 100}, (), 2048, "`num_frames` is 100, but --max-video-tokens allows only"),
        ({}, (), 64, "--max-video-tokens is too low for even one frame"),
        ({"fps": 1e-6, "max_frames": 120}, (), 2048, "with such long timestamps .* lower `max_frames`"),
    ],
)
def test_what_cannot_take_effect_is_refused_by_name(folder, settings, limits, max_tokens, cause):
    builder = PromptBuilder(Checkpoint(folder), Options(max_video_tokens=max_tokens))
    with pytest.raises(InvalidRequestError, match=cause):
        prepared(builder, VideoItem(FRAMES * 40, FrameSampling(**settings), limits=PixelLimits(*limits)))
