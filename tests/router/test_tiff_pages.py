"""Which of a TIFF's images are pages, and that a later page is read just as a first one is."""

import io
import struct

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base as Tag

from tests.support.documents import tiff_of
from tests.support.image_files import tiff_file
from tests.support.pictures import encoded, picture
from trifocal_models.processor import UnusableMediaError
from trifocal_router.intake.media.images import open_image, page_directories, starting_at, upright_rgb

LIMIT = 10**7
RGB = np.asarray(picture(1, 40, 30))
GREY = np.asarray(picture(2, 24, 36).convert("L"))
KINDS = [
    {"samples": np.float32(RGB / 255), "deflate": True, "predictor": 3},  # which Pillow cannot open
    {"samples": RGB},
    {"samples": np.uint16(GREY) * 16, "bits": 12},
    {"samples": GREY, "deflate": True, "tags": {Tag.Orientation: 6}},
    {"samples": np.uint16(RGB) * 257, "planar": True, "tile": 16},
    {"samples": np.int16(GREY) * 100, "deflate": True, "predictor": 2},
    {"samples": np.float16(RGB / 255), "tags": {Tag.Orientation: 3}},
    {"samples": GREY, "tags": {Tag.PhotometricInterpretation: 0}},
    {"samples": np.dstack([RGB, RGB[..., 0]]), "deflate": True, "tile": 16, "tags": {Tag.ExtraSamples: 2}},
]


def chained(pages, **shared):
    content = b""
    for page in pages:
        content = tiff_file(**page, **shared, after=content)
    return content


def directories_of(content):
    return page_directories(io.BytesIO(content), lambda: None)


def decoded(file):
    return np.asarray(upright_rgb(open_image(file, LIMIT), LIMIT))


def pages_of(content):
    return [decoded(starting_at(io.BytesIO(content), directory)) for directory in directories_of(content)]


def assert_same(pages, expected):
    assert len(pages) == len(expected)
    for page, other in zip(pages, expected, strict=True):
        np.testing.assert_array_equal(page, other)


@pytest.mark.parametrize("order", "<>")
def test_each_kind_of_page_is_what_it_would_be_alone(order, tmp_path):
    content = chained(KINDS, order=order)
    alone = [decoded(io.BytesIO(tiff_file(**kind, order=order))) for kind in KINDS]
    assert_same(pages_of(content), alone)
    (tmp_path / "a.tif").write_bytes(content)  # libtiff reads a real file by its descriptor
    for directory, expected in zip(directories_of(content), alone, strict=True):
        with (tmp_path / "a.tif").open("rb") as file:
            np.testing.assert_array_equal(decoded(starting_at(file, directory)), expected)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("1", {"compression": "group4"}),
        ("RGB", {"compression": "jpeg"}),
        ("P", {"compression": "tiff_lzw"}),
        ("CMYK", {"big_tiff": True}),
    ],
)
def test_pages_as_pillow_saves_them(mode, options):
    images = [picture(seed, 40 + 8 * seed, 32).convert(mode) for seed in range(3)]
    alone = [decoded(io.BytesIO(encoded(image.copy(), "TIFF", **options))) for image in images]
    assert_same(pages_of(tiff_of(images, **options)), alone)


@pytest.mark.parametrize(
    "tags",
    [
        {Tag.NewSubfileType: 1},
        {Tag.NewSubfileType: np.uint32(4)},
        {Tag.SubfileType: 2},
        {Tag.PhotometricInterpretation: 4},
    ],
)
def test_thumbnails_and_masks_are_no_pages(tags):
    extra = {"samples": GREY[:8, :8], "tags": tags}
    page = {"samples": RGB, "tags": {Tag.NewSubfileType: 2}}
    assert_same(pages_of(chained([extra, page, extra, {"samples": RGB[::-1]}, extra])), [RGB, RGB[::-1]])


def test_a_file_with_only_a_reduced_image_shows_that():
    assert_same(pages_of(tiff_file(RGB, tags={Tag.NewSubfileType: 1})), [RGB])


def test_a_cameras_raw_file_is_still_refused():
    thumbnail = {"samples": RGB, "tags": {Tag.NewSubfileType: 1, Tag.SubIFDs: np.uint32(8)}}
    with pytest.raises(UnusableMediaError, match="RAW"):
        pages_of(chained([thumbnail, {"samples": GREY}]))


def test_a_chain_that_loops_or_lacks_its_last_pointer_ends():
    content = chained([{"samples": RGB}, {"samples": RGB[::-1]}])
    for ending in content[4:8], b"":
        assert_same(pages_of(content[:-4] + ending), [RGB, RGB[::-1]])


def test_a_page_that_is_cut_off_fails_alone():
    content = chained([{"samples": RGB}, {"samples": GREY}])[:-500]
    first, second = directories_of(content)
    np.testing.assert_array_equal(decoded(starting_at(io.BytesIO(content), first)), RGB)
    with pytest.raises(UnusableMediaError, match="damaged or cut short"), pytest.warns(UserWarning):
        decoded(starting_at(io.BytesIO(content), second))


def test_an_endless_chain_is_refused():
    links = b"".join(struct.pack("<HI", 0, 8 + 6 * number) for number in range(1, 70_000))
    with pytest.raises(UnusableMediaError, match="more than 65,536 images"):
        directories_of(b"II*\0" + struct.pack("<I", 8) + links)


@pytest.mark.parametrize("kind", KINDS[:2], ids=["by our reader", "by Pillow"])
def test_a_page_reads_only_its_own_part_of_the_file(kind):
    class CountingFile(io.BytesIO):
        bytes_read = 0

        def read(self, size=-1):
            data = super().read(size)
            self.bytes_read += len(data)
            return data

    content = chained([kind] * 200)
    file = CountingFile(content)
    assert Image.fromarray(decoded(starting_at(file, directories_of(content)[150]))).size == (40, 30)
    assert file.bytes_read < len(content) / 5  # Pillow reads in blocks of 64 KiB
