"""Files that declare a depth, a range or a photometry, that carry odd metadata, or that are no image we read.

Each is made from an 8-bit picture, which is the right result.
"""

import io
import struct
import sys
import tracemalloc
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageSequence

from tests.support.image_files import png_chunk, png_file, tiff_file
from tests.support.pictures import encoded, picture
from trifocal_models.processor import UnusableMediaError
from trifocal_router.intake.media.images import copy_image, open_image, opening, pixels_held, upright_rgb

CLEAN = picture(0, 45, 37)  # whose rows end within a byte, and whose edges within a tile or a strip
RGB = np.asarray(CLEAN)
GREY = np.asarray(CLEAN.convert("L"))
LIMIT = 10**6
PHOTOMETRIC, ORIENTATION, MAX_SAMPLE_VALUE, EXTRA_SAMPLES, SMIN, SMAX = 262, 274, 281, 338, 340, 341


def seen(source):
    image = open_image(io.BytesIO(source), LIMIT) if isinstance(source, bytes) else source
    return np.asarray(upright_rgb(image, LIMIT))


def assert_shows(source, expected):
    np.testing.assert_array_equal(*np.broadcast_arrays(seen(source), np.atleast_3d(expected)))


def assert_shows_in_little_memory(source, expected):
    tracemalloc.start()
    try:
        assert_shows(source, expected)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def scaled(levels, dtype, black, white):
    values = black + levels / 255 * (white - black)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


DEPTHS = {
    **{f"{bits} bits": ("u2", 0, 2**bits - 1, bits) for bits in (10, 12, 14, 16)},
    "8 bits": ("u1", 0, 255, 8),
    "32 bits": ("u4", 0, 2**32 - 1, 32),
    **{f"signed {bits}": (f"i{bits // 8}", -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, bits) for bits in (8, 16, 32)},
    **{f"float {bits}": (f"f{bits // 8}", 0, 1, bits) for bits in (16, 32, 64)},
}


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("photometry", ["grey", "white is zero", "RGB"])
def test_a_tiff_of_any_depth_in_any_layout(depth, photometry):
    dtype, black, white, bits = DEPTHS[depth]
    levels = RGB if photometry == "RGB" else GREY
    is_inverted = photometry == "white is zero"
    samples = scaled(255 - levels if is_inverted else levels, dtype, black, white)
    predictor = 1 if bits % 8 else 3 if samples.dtype.kind == "f" else 2
    for order in "<>":
        for storage in {}, {"deflate": True}, {"deflate": True, "predictor": predictor}:
            for layout in {}, {"planar": True}, {"tile": 16}, {"planar": True, "tile": 16}:
                tags = {PHOTOMETRIC: 0} if is_inverted else {}
                assert_shows(tiff_file(samples, bits, order, **storage, **layout, tags=tags), levels)


@pytest.mark.parametrize("compression", ["tiff_lzw", "packbits", "lzma", "zstd"])
def test_the_other_compressions_of_a_deep_tiff(compression):
    """libtiff compresses the samples as the bytes of a grey image, whose tags are then changed."""
    stored = scaled(GREY, "<f8", 0, 1).view(np.uint8)
    data = encoded(Image.fromarray(stored), "TIFF", compression=compression, tiffinfo={339: 1})
    for tag, old, new in (256, 45 * 8, 45), (258, 8, 64), (339, 1, 3):
        data = data.replace(struct.pack("<HHIH", tag, 3, 1, old), struct.pack("<HHIH", tag, 3, 1, new))
    assert_shows(data, GREY)


RANGES = {
    "MaxSampleValue": ("u2", 0, 4095, {MAX_SAMPLE_VALUE: 4095}),
    "MaxSampleValue as a statistic": ("u2", 0, 65535, {MAX_SAMPLE_VALUE: 60000}),
    "MaxSampleValue that is wrong": ("u2", 0, 65535, {MAX_SAMPLE_VALUE: 255}),
    "MaxSampleValue of 8 bits": ("u1", 0, 255, {MAX_SAMPLE_VALUE: 1}),
    "unsigned window": ("u2", 1000, 5000, {SMIN: 1000, SMAX: 5000}),
    "signed window": ("i2", -1024, 3071, {SMIN: np.int16(-1024), SMAX: np.int16(3071)}),
    "float window": ("f4", -3, 40, {SMIN: np.float64(-3), SMAX: np.float64(40)}),
    "window of a stray value": ("f4", 0, 1, {SMIN: np.float32(0), SMAX: np.float32(1e9)}),
    "empty window": ("f4", 0, 1, {SMIN: np.float32(1), SMAX: np.float32("nan")}),
    "floats to 255": ("f4", 0, 255, {}),
    "floats of 12 bits": ("f4", 0, 4095, {}),
    "floats about 0": ("f4", -1, 1, {}),
    "signed, none negative": ("i2", 0, 32767, {}),
}


@pytest.mark.parametrize("case", RANGES)
@pytest.mark.parametrize("levels", [GREY, RGB], ids=["grey", "RGB"])
def test_a_tiffs_range(case, levels):
    dtype, black, white, tags = RANGES[case]
    assert_shows(tiff_file(scaled(levels, dtype, black, white), tags=tags), levels)


@pytest.mark.parametrize(
    ("dtype", "white", "stray"),
    [
        *(("f4", 1, stray) for stray in (1.001, 300, 3e38, np.inf, -np.inf, np.nan, -0.001, -9999)),
        *(("f4", 255, stray) for stray in (255.5, 1e6)),
        *(("i4", 255, stray) for stray in (256, 65535, 2**31 - 1, -(2**31))),
        ("i4", 65535, 10**9),
    ],
)
def test_a_stray_value_changes_only_its_own_pixel(dtype, white, stray):
    samples = scaled(GREY, dtype, 0, white)
    samples[3, 4] = stray
    expected = GREY.copy()
    expected[3, 4] = 255 if stray > 0 else 0
    assert_shows(tiff_file(samples), expected)
    assert_shows(tiff_file(np.dstack([samples] * 3)), expected)
    assert_shows(Image.fromarray(samples), expected)


@pytest.mark.parametrize("no_data", [np.nan, -9999])
def test_a_region_without_data_is_black(no_data):
    samples = scaled(GREY, "f4", 0, 1)
    samples[:20] = no_data
    assert_shows(Image.fromarray(samples), GREY * (np.arange(37) >= 20)[:, None])


@pytest.mark.parametrize(("dtype", "black", "white"), [("f4", 0, 2.5), ("i4", 0, 10**6), ("i2", -1000, 2000)])
def test_a_picture_in_no_usual_range_is_shown_in_its_own(dtype, black, white):
    levels = GREY.copy()
    levels[0] = 0
    levels[1] = 255
    assert_shows(tiff_file(scaled(levels, dtype, black, white)), levels)


@pytest.mark.parametrize(("value", "level"), [(0, 0), (np.nan, 0), (0.02, 5), (1, 255), (200, 200), (np.inf, 255)])
def test_a_blank_image(value, level):
    assert_shows(Image.new("F", (9, 9), value), level)


def test_a_large_image_is_measured_from_a_selection():
    levels = np.tile(GREY, (60, 50))
    samples = scaled(levels, "f4", 0, 1)
    samples[0, 0] = 1e6
    levels[0, 0] = 255
    assert np.array_equal(upright_rgb(Image.fromarray(samples), 10**7).getchannel(0), levels)


@pytest.mark.parametrize("depth", ["12 bits", "32 bits", "signed 8", "signed 16"])
def test_an_image_that_the_caller_has_loaded_keeps_what_its_file_declares(depth):
    dtype, black, white, bits = DEPTHS[depth]
    for page in ImageSequence.Iterator(Image.open(io.BytesIO(tiff_file(scaled(GREY, dtype, black, white), bits)))):
        assert_shows(copy_image(page), GREY)
        assert_shows(page, GREY)


@pytest.mark.parametrize("mode", ["1", "L", "La", "LA", "P", "PA", "RGBa", "RGBX", "CMYK", "YCbCr", "HSV", "I", "F"])
def test_white_is_white_in_pillows_modes(mode):
    white = Image.new("RGB", (4, 4), "white")
    via = {"La": "LA", "RGBa": "RGBA", "PA": "P"}.get(mode, mode)
    assert_shows(white.convert(via).convert(mode), 255)


def test_lab_and_ycbcr_tiffs():
    lab = CLEAN.convert("LAB")
    to_rgb = ImageCms.buildTransform(ImageCms.createProfile("LAB"), ImageCms.createProfile("sRGB"), "LAB", "RGB")
    assert_shows(encoded(lab, "TIFF"), to_rgb.apply(lab))
    assert_shows(encoded(CLEAN.convert("YCbCr"), "TIFF"), CLEAN.convert("YCbCr").convert("RGB"))


def test_a_tiffs_palette_may_have_8_bits():
    ramp = np.arange(256)[::-1]
    for colours in ramp, ramp * 257:
        assert_shows(tiff_file(GREY, tags={PHOTOMETRIC: 3, 320: np.uint16(np.tile(colours, 3))}), 255 - GREY)


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f4", 1)])
@pytest.mark.parametrize("photometry", ["grey", "RGB", "CMYK"])
@pytest.mark.parametrize("extra", [1, 2], ids=["premultiplied", "plain"])
def test_a_tiffs_alpha_is_flattened_on_white(dtype, white, photometry, extra):
    levels = GREY[..., None] if photometry == "grey" else RGB
    stored = np.asarray(CLEAN.convert("CMYK")) if photometry == "CMYK" else levels
    is_opaque = np.atleast_3d(GREY > 128)
    samples = np.dstack([stored * is_opaque if extra == 1 else stored, is_opaque * 255])
    tags = {EXTRA_SAMPLES: extra} | ({PHOTOMETRIC: 5} if photometry == "CMYK" else {})
    for planar in False, True:
        for deflate in False, True:
            data = tiff_file(scaled(samples, dtype, 0, white), planar=planar, deflate=deflate, tags=tags)
            assert_shows(data, np.where(is_opaque, levels, 255))


def test_a_deep_tiff_is_turned_upright_and_charged_for_its_samples():
    data = tiff_file(scaled(np.rot90(RGB), "f8", 0, 1), tags={ORIENTATION: 6})
    assert_shows(data, RGB)
    assert pixels_held(open_image(io.BytesIO(data), LIMIT)) == RGB.size * 2


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("white", [4095, 65535], ids=["as measured", "scaled"])
def test_a_png_with_12_significant_bits(channels, white):
    levels = GREY[..., None] if channels < 3 else RGB
    is_opaque = np.atleast_3d(GREY > 128) | bool(channels % 2)
    samples = np.dstack([levels, is_opaque * 255])[..., :channels]
    data = png_file(scaled(samples, "u2", 0, white), before=png_chunk(b"sBIT", b"\x0c" * channels))
    assert_shows(data, np.where(is_opaque, levels, 255))


@pytest.mark.parametrize(("bits", "channels"), [(2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)])
def test_a_pngs_transparent_colour(bits, channels):
    row = np.uint16([0, 1, 2, 2**bits - 1])
    samples = np.broadcast_to(row[None, :, None], (2, 4, channels))
    data = png_file(samples, bits, before=png_chunk(b"tRNS", b"\0\1" * channels))
    assert_shows(data, [[[0], [255], [round(2 * 255 / (2**bits - 1))], [255]]])


@pytest.mark.parametrize("maxval", [255, 1000, 4095, 65535])
@pytest.mark.parametrize("kind", [2, 3, 5, 6])
def test_netpbm_is_scaled_from_its_maxval(kind, maxval):
    levels = RGB if kind % 3 == 0 else GREY
    samples = scaled(levels, "u1" if maxval < 256 else ">u2", 0, maxval)
    raster = samples.tobytes() if kind > 3 else " ".join(map(str, samples.flat)).encode()
    data = b"P%d\n# a comment\n45 37\n%d\n" % (kind, maxval) + raster
    assert_shows(data, levels)
    assert_shows(Image.open(io.BytesIO(data)), levels)


HUGE = zlib.compress(bytes(20 << 20))
CHUNKS = {
    "zTXt": png_chunk(b"zTXt", b"Comment\0\0" + HUGE) * 20,
    "iTXt": png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + HUGE) * 20,
    "iCCP": png_chunk(b"iCCP", b"profile\0\0" + HUGE),
    "many texts": b"".join(png_chunk(b"zTXt", b"%d\0\0" % n + zlib.compress(bytes(1 << 18))) for n in range(300)),
    "a wrong checksum": png_chunk(b"tEXt", b"Title\0scan")[:-4] + bytes(4),
    "a short chunk": png_chunk(b"pHYs", b"\0"),
    "a keyword that Pillow uses": png_chunk(b"tEXt", b"transparency\0none"),
    "damaged EXIF": png_chunk(b"zTXt", b"Raw profile type exif\0\0nonsense"),
}


@pytest.mark.parametrize("case", CHUNKS)
@pytest.mark.parametrize("place", ["before", "after"])
def test_a_pngs_metadata_neither_refuses_it_nor_fills_memory(case, place):
    assert_shows_in_little_memory(png_file(RGB, **{place: CHUNKS[case]}), RGB)


@pytest.mark.filterwarnings("ignore:Tag data larger than file")
def test_exif_tags_that_share_their_data_do_not_fill_memory():
    entries = b"".join(struct.pack("<HHII", tag, 7, 100_000, 8) for tag in range(1000, 2000))
    exif = b"II*\0" + struct.pack("<IH", 8, 1000) + entries + bytes(100_000)
    assert_shows_in_little_memory(png_file(RGB, before=png_chunk(b"eXIf", exif)), RGB)


def sideways_exif():
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    return exif.tobytes()


EXIF = sideways_exif()
XMP = b'<x tiff:Orientation="6"/>' + b" " * (2 << 20)
ORIENTING_CHUNKS = {
    "eXIf": (b"eXIf", EXIF[6:]),
    "text": (b"tEXt", b"exif\0" + EXIF),
    "raw profile": (b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(b"\nexif\n32\n" + EXIF.hex().encode())),
    "XMP": (b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
    "compressed XMP": (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(XMP)),
}


@pytest.mark.parametrize("case", ORIENTING_CHUNKS)
def test_a_pngs_orientation_is_found_beside_large_metadata(case):
    assert_shows(png_file(np.rot90(RGB), before=CHUNKS["iCCP"], after=png_chunk(*ORIENTING_CHUNKS[case])), RGB)


def jpeg_segment(marker, data):
    return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data


SEGMENTS = {
    "none": b"",
    "short JFIF": jpeg_segment(0xE0, b"JFIF\0"),
    "short ICC": jpeg_segment(0xE2, b"ICC_PROFILE\0"),
    "short Photoshop": jpeg_segment(0xED, b"Photoshop 3.0\x008BIM\4\4"),
    "damaged MPF": jpeg_segment(0xE2, b"MPF\0nonsense"),
    "large XMP": jpeg_segment(0xE1, b"http://ns.adobe.com/xmp/extension/\0" + bytes(65000)) * 40,
    "a thumbnail": jpeg_segment(0xE3, encoded(picture(1), "JPEG")),
}


@pytest.mark.parametrize("case", SEGMENTS)
@pytest.mark.parametrize(
    ("mode", "options"), [("RGB", {"progressive": True}), ("RGB", {"keep_rgb": True}), ("CMYK", {}), ("L", {})]
)
def test_a_jpeg_is_the_same_with_any_metadata(case, mode, options):
    data = encoded(CLEAN.convert(mode), "JPEG", exif=EXIF, **options)
    expected = np.rot90(Image.open(io.BytesIO(data)).convert("RGB"), -1)
    assert_shows(data[:2] + SEGMENTS[case] + data[2:], expected)


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize("damage", [b"nonsense", b"MM\0*\xff\xff\xff\xff"])
def test_damaged_exif_is_ignored(format, damage):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[270] = "a description"
    data = encoded(CLEAN, format, exif=exif.tobytes())
    damaged = data.replace(b"MM\0*\0\0\0\x08", damage)
    assert damaged != data
    assert_shows(damaged, Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize(
    "tags", [{34665: np.uint32(1 << 31)}, {40965: np.uint32(8)}, {700: [1, 2, 3]}, {34853: np.float32(-1)}]
)
def test_a_tiffs_damaged_metadata_is_ignored(tags):
    assert_shows(tiff_file(np.rot90(RGB), tags=tags | {ORIENTATION: 6}), RGB)
    assert_shows(tiff_file(RGB, tags=tags), RGB)


FLOATS = scaled(RGB, "f4", 0, 1)
UNREAD = {
    "JPEG XL": b"\xff\x0a" + bytes(99),
    "JPEG 2000": encoded(CLEAN, "JPEG2000"),
    "an SVG": b'<?xml version="1.0"?>\n<!-- drawn -->\n<svg xmlns="http://www.w3.org/2000/svg"/>',
    "pdf": encoded(CLEAN, "PDF"),
    "Photoshop": b"8BPS\0\1" + bytes(99),
    "DICOM": bytes(128) + b"DICM" + bytes(99),
    "icon": encoded(CLEAN, "ICO"),
    "an HTML page": b"\n<!doctype html><title>Sign in</title><svg/>",
    "a video .video/mp4": b"\0\0\0\x20ftypisom\0\0\2\0isomiso2avc1mp41" + bytes(99),
    "RAW file;": b"\0\0\0\x18ftypcrx \0\0\0\1crx isom",
    "RAW file .such as DNG or NEF": tiff_file(RGB, tags={254: 1, 330: np.uint32(8)}),
    "RAW file .DNG": tiff_file(GREY, tags={PHOTOMETRIC: 32803, 50706: np.uint8([1, 4, 0, 0])}),
    "TIFF of an unsupported kind: .*SampleFormat 6": tiff_file(FLOATS, tags={339: [6] * 3}),
    "TIFF of an unsupported kind: .*Compression 34712": tiff_file(RGB, tags={259: 34712}),
    "TIFF of an unsupported kind: PhotometricInterpretation 6": tiff_file(RGB, tags={PHOTOMETRIC: 6, 530: [2, 2]}),
    "TIFF that is damaged or cut short": tiff_file(FLOATS)[:999],
    "truncated": tiff_file(FLOATS, tags={273: np.uint32([10**6] * 4)}),
    "strips or tiles are missing": tiff_file(FLOATS, tags={273: np.uint32(8)}),
    "twice --max-source-pixels": tiff_file(FLOATS, tile=64, tags={322: 60000, 323: 60000}),
    "begins as JPEG, but": encoded(CLEAN, "JPEG").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"),
    "begins as PNG, but": encoded(CLEAN).replace(b"IHDR\0", b"IHDR\1"),
    "more than 65,536 segments": b"\xff\xd8" + jpeg_segment(0xFE, b"") * 70_000,
    "image file is truncated": b"P5 45 37 1000 short",
    "its 0 bytes are not JPEG, PNG": b"",
}


@pytest.mark.parametrize("cause", UNREAD)
def test_a_file_that_is_not_read_is_named(cause):
    with pytest.raises(UnusableMediaError, match=cause):
        seen(UNREAD[cause])


def test_heic_without_its_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(opening, "_register_heic", opening._register_heic.__wrapped__)
    with pytest.raises(UnusableMediaError, match="HEIC, which needs the package pillow-heif"):
        seen(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
