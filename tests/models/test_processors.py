import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support.engines import chat
from tests.support.oracle import Oracle
from tests.support.pictures import picture
from tests.support.prompts import build_prompt
from tests.support.twins import DENSE_TWINS
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.processor import Clip, PixelLimits, UnusableMediaError
from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.options import Options


def builder_of(folder, max_pixels=None, on_cpu=False):
    return PromptBuilder(Checkpoint(folder), Options(max_pixels=max_pixels), on_cpu)


@pytest.fixture(scope="module", params=DENSE_TWINS)
def pair(request):
    folder = request.getfixturevalue(request.param)
    return builder_of(folder), Oracle(folder)


@settings(max_examples=20)
@given(st.integers(5, 900), st.integers(5, 900))
@example(1, 1)
@example(26, 28)
@example(22, 3)
@example(150, 1)
@example(690, 15420)
def test_tokens_pixels_and_positions_are_those_of_transformers(pair, width, height):
    builder, oracle = pair
    asked = chat("Before", picture(0, width, height), "after")
    prompt, expected = build_prompt(builder, asked), oracle.inputs(asked)
    assert prompt.token_ids.tolist() == expected["input_ids"][0].tolist()
    config, pixels = builder.processor.config, prompt.images[0][1].pixels
    pixels = (pixels / 255 - config["image_mean"]) / config["image_std"]
    if oracle.is_qwen:
        _, rows, columns = expected["image_grid_thw"][0].tolist()
        side = config["patch_size"]
        theirs = expected["pixel_values"].view(rows // 2, columns // 2, 2, 2, 3, 2, side, side)[..., 0, :, :]
        theirs = theirs.permute(0, 2, 5, 1, 3, 6, 4).reshape(1, rows * side, columns * side, 3)
        names = "input_ids", "mm_token_type_ids", "image_grid_thw"
        positions, _ = oracle.model.model.get_rope_index(**{name: expected[name] for name in names})
        assert prompt.position_ids.tolist() == positions[:, 0].tolist()
    else:
        theirs = expected["pixel_values"].flatten(0, -4).permute(0, 2, 3, 1)
        assert prompt.position_ids.tolist() == [list(range(len(prompt)))] * 3
    np.testing.assert_allclose(pixels, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("size", "max_pixels", "frames"),
    [
        ((4000, 3000), None, 13),
        ((4000, 3000), 1024**2, 5),
        ((4000, 900), 1024**2, 5),
        ((800, 600), 512**2, 1),
        ((800, 600), 9, 1),
    ],
)
def test_max_pixels_bounds_the_tiles(smolvlm_as_published, size, max_pixels, frames):
    assert len(builder_of(smolvlm_as_published, max_pixels).processor.prepare(Image.new("RGB", size)).pixels) == frames


@pytest.mark.parametrize(
    ("max_pixels", "on_cpu", "tokens"),
    [(None, False, 15301), (None, True, 1302), (200_000, True, 234), (1000, False, 1)],
)
def test_the_limit_for_a_phone_photo_on_qwen(real_metadata, max_pixels, on_cpu, tokens):
    processor = builder_of(real_metadata("Qwen2-VL-2B-Instruct"), max_pixels, on_cpu).processor
    assert len(processor.prepare(Image.new("RGB", (4000, 3000))).token_ids) == tokens


def test_the_default_on_a_cpu_does_not_raise_a_checkpoints_lower_limit(qwen):
    asked = chat(picture(0, 1000, 1000))
    expected = Oracle(qwen).inputs(asked)["input_ids"][0].tolist()
    assert build_prompt(builder_of(qwen, on_cpu=True), asked).token_ids.tolist() == expected


def test_min_pixels_holds_or_is_refused(pair):
    processor, image = pair[0].processor, picture(0, 30, 30)
    largest = processor.prepare(picture(0, 2000, 2000)).size
    least = largest.width * largest.height // 2
    size = processor.prepare(image, PixelLimits(min_pixels=least)).size
    assert size.width * size.height >= least
    with pytest.raises(UnusableMediaError, match="`min_pixels` is 1000000000, but"):
        processor.prepare(image, PixelLimits(min_pixels=10**9))


def test_a_request_cannot_raise_the_limit(pair):
    processor, image = pair[0].processor, picture(0, 300, 200)
    assert processor.prepare(image, PixelLimits(max_pixels=10**400)).digest == processor.prepare(image).digest
    assert len(processor.prepare(image, PixelLimits(max_pixels=3200)).token_ids) < len(
        processor.prepare(image).token_ids
    )


def test_an_extreme_aspect_ratio_is_refused(qwen):
    with pytest.raises(InvalidRequestError, match="image 1: it is 3000x10"):
        build_prompt(builder_of(qwen), chat(picture(0, 3000, 10)))


def test_a_digest_tells_apart_shapes_with_the_same_bytes(qwen):
    processor = builder_of(qwen).processor
    wide, tall = (processor.prepare(Image.new("RGB", size, "red")) for size in [(112, 56), (56, 112)])
    assert wide.pixels.tobytes() == tall.pixels.tobytes()
    assert wide.digest != tall.digest


@pytest.mark.parametrize("max_pixels", [3136, 100_000, 500_000])
def test_no_image_exceeds_the_largest_shape_and_one_comes_near(qwen, max_pixels):
    """`min_pixels` may round both sides of a thin image up, beyond the limit."""
    processor = builder_of(qwen, max_pixels).processor
    limits = PixelLimits(min_pixels=max_pixels)
    sizes = [(width, height) for height in (1, 2, 30) for width in range(height, 200 * height + 1)]
    most = max(processor.prepared_bytes(*size, limits) for size in sizes)
    assert most <= np.prod(processor.largest_image_shape()) <= 1.01 * most


@pytest.mark.parametrize("family", ["qwen", "qwen3"])
@pytest.mark.parametrize("size", [(4000, 20), (20, 4000), (640, 480)], ids=str)
def test_no_video_exceeds_its_tokens_or_the_largest_shape(family, size, request):
    processor = builder_of(request.getfixturevalue(family)).processor
    clip = Clip([Image.new("RGB", size)] * 16, times=list(range(16)), fps=1)
    video = processor.prepare_video(clip, max_tokens=256)
    assert video.embedded.sum() <= 256
    assert video.pixels.size <= np.prod(processor.largest_video_shape(256))
