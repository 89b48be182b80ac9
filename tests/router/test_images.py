import base64
import io
import struct
import textwrap
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from tests.support.engines import chat
from tests.support.pictures import data_uri, encoded, picture
from tests.support.prompts import build_prompt
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.options import Options
from trifocal_router.request import ChatPrompt, RawPrompt

CLEAN = picture(0, 112, 56)


@pytest.fixture(scope="module")
def builder(qwen):
    return PromptBuilder(Checkpoint(qwen), Options(image_cache_mb=1))


def prepared(builder, source):
    return build_prompt(builder, ChatPrompt(chat(CLEAN).messages, [source])).images[0][1]


def sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    return data_uri(CLEAN.transpose(Image.Transpose.ROTATE_90), exif=exif), CLEAN


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "TIFF", "WEBP", "AVIF"])
def test_every_orientation(builder, orientation, format):
    (exif := Image.Exif())[0x0112] = orientation
    data = encoded(CLEAN, format, exif=exif)
    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert np.array_equal(prepared(builder, data).pixels[0], shown) and (shown.width == 56) == (orientation > 4)


def half_transparent():
    clear, white = CLEAN.convert("RGBA"), CLEAN.copy()
    clear.paste((0, 0, 0, 0), (0, 0, 50, 56))
    white.paste("white", (0, 0, 50, 56))
    return data_uri(clear), white


def with_base64(rewrite):
    return "data:image/png;base64," + rewrite(base64.b64encode(encoded(CLEAN) + b"x").decode()), CLEAN


def heic():
    """Red, green and blue go as they are, so that nothing is lost."""
    file = io.BytesIO()
    pillow_heif.from_pillow(CLEAN).save(file, quality=-1, chroma=444, matrix_coefficients=0)
    return data_uri(file.getvalue()), CLEAN


def lossy(format):
    data = encoded(CLEAN, format)
    return data_uri(data), Image.open(io.BytesIO(data)).convert("RGB")


GREY = CLEAN.convert("L")
FORMS = {
    "JPEG": lossy("JPEG"),
    "AVIF": lossy("AVIF"),
    "HEIC": heic(),
    "grey": (data_uri(GREY), GREY.convert("RGB")),
    "grey and alpha": (data_uri(Image.new("LA", CLEAN.size, (9, 0))), Image.new("RGB", CLEAN.size, "white")),
    "clear palette": (
        data_uri(Image.new("P", CLEAN.size), "GIF", transparency=0),
        Image.new("RGB", CLEAN.size, "white"),
    ),
    "floats": (data_uri(Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF"), GREY.convert("RGB")),
    "damaged EXIF": (data_uri(CLEAN, exif=b"Exif\0\0nonsense"), CLEAN),
    "EXIF rotation": sideways(),
    "transparency": half_transparent(),
    "palette": (data_uri(CLEAN.quantize(), "GIF"), CLEAN.quantize().convert("RGB")),
    "16 bits": (
        data_uri(Image.fromarray(np.asarray(CLEAN.convert("L")) * np.uint16(257))),
        CLEAN.convert("L").convert("RGB"),
    ),
    "CMYK": (data_uri(CLEAN.convert("CMYK"), "TIFF"), CLEAN),
    "WebP": (data_uri(CLEAN, "WEBP", lossless=True), CLEAN),
    "wrong MIME type": (data_uri(encoded(CLEAN, "BMP"), "JPEG"), CLEAN),
    "wrapped base64": with_base64(lambda text: "\r\n".join(textwrap.wrap(text, 76))),
    "URL-safe base64": with_base64(lambda text: text.replace("+", "-").replace("/", "_").rstrip("=")),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_pixels_of_its_clean_copy(builder, form):
    source, clean = FORMS[form]
    assert np.array_equal(prepared(builder, source).pixels[0], np.asarray(clean))


def declaring(width, height):
    data = bytearray(encoded(CLEAN))
    data[16:24] = struct.pack(">2I", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return data_uri(bytes(data))


BAD = {
    "not JPEG, PNG": data_uri(b"hello"),
    "cannot be decoded": data_uri(encoded(picture(0, 300, 300), "JPEG")[:2000]),
    "base64 encoding is invalid": "data:image/png;base64,a*b!",
    "or a data URI": "file:///picture.png",
    "12000x12000": declaring(12_000, 12_000),
    "pixels .--max-source-pixels": declaring(40_000, 40_000),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_image_is_refused_with_its_cause(builder, cause):
    with pytest.raises(InvalidRequestError, match=f"image 1: .*{cause}"):
        prepared(builder, BAD[cause])


def test_prepared_images_are_cached_within_a_bound(builder):
    first = prepared(builder, data_uri(CLEAN))
    assert prepared(builder, data_uri(CLEAN)) is first
    for seed in range(2):
        prepared(builder, data_uri(picture(seed, 420, 420)))
    again = prepared(builder, data_uri(CLEAN))
    assert again is not first and again.digest == first.digest


def test_too_many_images_are_refused_before_all_are_decoded(builder):
    with pytest.raises(InvalidRequestError, match="3 of the 1000 images"):
        build_prompt(
            builder, RawPrompt("<|image_pad|>" * 1000, ["never read"] * 997 + [picture(0, 700, 700)] * 3), 1500
        )


@pytest.mark.parametrize(
    ("keep_last", "length", "images"), [(2, 2, 0), (9, 3, 0), (11, 11, 1), (12, 12, 1), (99, 13, 1)]
)
def test_truncation_never_keeps_part_of_an_image(builder, keep_last, length, images):
    prompt = build_prompt(builder, RawPrompt("12<|image_pad|>345", [CLEAN], keep_last=keep_last))
    assert (len(prompt), len(prompt.images), prompt.position_ids.min()) == (length, images, 0)


def test_truncation_takes_prompts_that_are_far_too_long(builder):
    text, images = "word " * 100_000 + "<|image_pad|>" * 500 + "?", ["never read"] * 497 + [CLEAN] * 3
    assert len(build_prompt(builder, RawPrompt(text, images, keep_last=20), 100)) == 17
