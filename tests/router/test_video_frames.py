"""The frames that are sampled from a file are those that a plain decode shows at even steps of time."""

import io
import socket
from fractions import Fraction
from unittest.mock import patch

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.pictures import encoded, picture
from tests.support.videos import encoded_video, number_of, numbered_frame, played, remuxed, sampled, with_matrix
from trifocal_models.processor import UnusableMediaError
from trifocal_router.intake.media.video_stream import VideoStream

B_FRAMES = "bframes=3:b-adapt=0"


def h264(format, structure=B_FRAMES, **settings):
    return encoded_video(format, "libx264", options={"x264-params": f"scenecut=0:{structure}"}, **settings)


def assert_shows(file, frames, fps=25):
    """Check that a few samples and many are the right ones of these frames, which have a constant rate."""
    for count in 4, 12:
        clip, images = sampled(file, num_frames=count)
        indexes = np.linspace(0, len(frames) - 1, count).round().astype(int)
        assert [number_of(image) for image in images] == [number_of(frames[index]) for index in indexes]
        assert np.array_equal(images, [frames[index] for index in indexes])
        assert clip.times == pytest.approx(indexes / fps, abs=1e-3)


def assert_as_played(file, **sampling):
    """Check that each sample is what a plain decode has on the screen at its time, and return the clip."""
    times, frames = played(file)
    clip, images = sampled(file, **sampling)
    on_screen = np.searchsorted(times, np.array(clip.times) + 1e-6) - 1
    assert np.array_equal(images, [frames[index] for index in on_screen])
    return clip


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        *[(format, "libx264") for format in ("mov", "matroska", "avi", "mpegts", "flv", "asf", "nut", "h264")],
        *[(format, "libx265") for format in ("mp4", "hevc")],
        *[(format, "mpeg4") for format in ("avi", "3gp", "m4v")],
        *[(format, "mpeg2video") for format in ("vob", "mpegts", "mxf", "mpeg2video")],
        *[(format, "mjpeg") for format in ("avi", "mjpeg")],
        *[("flv", "flv"), ("asf", "wmv2"), ("ogg", "libvpx"), ("ivf", "libvpx-vp9"), ("rm", "rv20")],
        *[("mov", "prores"), ("mov", "qtrle"), ("yuv4mpegpipe", "rawvideo"), ("gif", "gif"), ("apng", "apng")],
    ],
)
def test_the_containers_that_people_have(format, codec):
    file = encoded_video(format, codec, 30, **({"max_b_frames": 2} if codec.startswith("mpeg") else {}))
    _, frames = played(file)
    assert [number_of(frame) for frame in frames] == list(range(30))
    assert_shows(file, frames)


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts", "avi"])
@pytest.mark.parametrize(
    "structure", ["bframes=0", f"{B_FRAMES}:open-gop=1", "intra-refresh=1:bframes=0", "keyint=infinite", "keyint=1"]
)
def test_any_structure_of_keyframes(format, structure):
    file = h264(format, structure)
    assert_shows(file, played(file)[1])


@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9", "mpeg4"])
@pytest.mark.parametrize("every", [1, 5, 1000])
def test_wrong_keyframe_flags(codec, every):
    def flag(packets):
        for number, packet in enumerate(packets):
            packet.is_keyframe = number % every == 0
        return packets

    file = encoded_video("mp4", codec)
    assert_shows(remuxed(file, "mp4", flag), played(file)[1])


@pytest.mark.parametrize("format", ["mp4", "mpegts"])
def test_a_long_file_is_not_decoded_whole(format):
    file = h264(format, f"{B_FRAMES}:open-gop=1", frames=400)
    decode = VideoStream.decode
    frames = []

    def counted(stream, packet):
        frames.extend(decoded := decode(stream, packet))
        return decoded

    with patch.object(VideoStream, "decode", counted):
        sampled(file, num_frames=4)
    assert 4 <= len(frames) <= 4 * 8


@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("matroska", "libx264"), ("webm", "libvpx")])
@pytest.mark.parametrize(
    "times",
    [
        [*range(0, 8000, 1000), *range(8000, 10_000, 20)],
        [*range(0, 1000, 20), *range(1000, 9960, 1000), 9960, 9980],
        [0, 20, 3000, 7000, 9980],
    ],
    ids=["slow then fast", "fast then slow", "slides"],
)
def test_a_variable_rate_is_sampled_by_time(format, codec, times):
    clip = assert_as_played(encoded_video(format, codec, times=times))
    assert clip.times == pytest.approx(np.linspace(0, 9.98, 20))
    assert clip.fps == pytest.approx(2)


def test_a_little_jitter_is_a_constant_rate():
    times = [number * 40 + number % 3 * 5 for number in range(50)]
    clip, images = sampled(h264("mp4", times=times))
    assert [number_of(image) for image in images] == [0, 16, 33, 49]
    assert clip.times == pytest.approx([times[number] / 1000 for number in (0, 16, 33, 49)])


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts"])
def test_time_starts_at_the_first_frame(format):
    file = h264(format, times=[*range(90_000, 92_000, 40)])
    assert_shows(file, played(file)[1])


def test_an_edit_list_hides_frames():
    def start_earlier(packets):
        shift = int(Fraction(11, 25) / packets[0].time_base)
        for packet in packets:
            packet.pts -= shift
            packet.dts -= shift
        return packets

    file = h264("mp4")
    assert_shows(remuxed(file, "mp4", start_earlier), played(file)[1][11:])


def test_a_wrong_duration_in_the_header():
    file = h264("matroska")
    start = file.index(b"\x44\x89\x88") + 3
    assert_shows(file[:start] + np.array(3.6e6, ">f8").tobytes() + file[start + 8 :], played(file)[1])


@pytest.mark.parametrize("start", [0, 500, 3_600_000])
def test_joined_recordings_follow_each_other(start):
    frames = [numbered_frame(number) for number in range(30, 60)]
    first = h264("mpegts", "bframes=0", times=[*range(0, 1200, 40)])
    second = h264("mpegts", "bframes=0", frames=frames, times=[*range(start, start + 1200, 40)])
    assert_shows(first + second, played(first)[1] + played(second)[1])


def test_one_damaged_timestamp_does_not_stretch_the_video():
    file = bytearray(encoded_video("flv", "flv"))
    with av.open(io.BytesIO(file)) as container:
        position = list(container.demux())[48].pos
    file[position + 4] = 0x7F  # the timestamp's highest byte
    clip, images = sampled(bytes(file))
    assert [number_of(image) for image in images] == [0, 16, 33, 49]
    assert clip.times[-1] == pytest.approx(49 / 25)


def test_a_recording_that_starts_between_keyframes():
    file = h264("mpegts", "bframes=0")
    with av.open(io.BytesIO(file)) as container:
        position = list(container.demux())[3].pos
    assert_shows(file[position:], played(file)[1][8:])


def with_damage(file, number):
    with av.open(io.BytesIO(file)) as container:
        packet = list(container.demux())[number]
    start = file.index(bytes(packet), packet.pos)
    return file[:start] + b"\xff" * packet.size + file[start + packet.size :]


@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("avi", "mpeg4")])
@pytest.mark.parametrize("number", [16, 19, 49], ids=["keyframe", "between", "last"])
@pytest.mark.parametrize("count", [4, 50])
def test_past_a_damaged_frame(format, codec, number, count):
    file = with_damage(encoded_video(format, codec, max_b_frames=0), number)
    clip = assert_as_played(file, num_frames=count)
    assert clip.times[-1] == pytest.approx(played(file)[0][-1])


@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("avi", "mpeg4")])
def test_past_a_damaged_first_frame(format, codec):
    file = with_damage(encoded_video(format, codec, max_b_frames=0), 0)
    assert_shows(file, played(file)[1])


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts", "flv"])
@pytest.mark.parametrize("filler", [b"", b"\0"], ids=["cut", "zeros"])
def test_a_download_that_stopped(format, filler):
    whole = h264(format, "bframes=0", muxer={"movflags": "frag_keyframe+empty_moov"} if format == "mp4" else None)
    _, frames = played(whole)
    with av.open(io.BytesIO(whole)) as container:
        packets = list(container.demux())
    for kept in packets[36].pos + packets[36].size // 2, packets[40].pos - 20:
        clip, images = sampled(whole[:kept] + filler * (len(whole) - kept), num_frames=4)
        numbers = [round(time * 25) for time in clip.times]
        assert 35 <= numbers[-1] <= 39
        assert np.array_equal(images[:-1], [frames[number] for number in numbers[:-1]])


@pytest.mark.parametrize("a", [1, -1])
@pytest.mark.parametrize("d", [1, -1])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_display_matrix_turns_and_mirrors(a, d, is_transposed):
    file = h264("mp4", frames=[np.asarray(picture(0))] * 2)
    (stored, _) = played(file)[1]
    expected = stored[::d, ::a].transpose(1, 0, 2) if is_transposed else stored[::d, ::a]
    _, (shown, _) = sampled(with_matrix(file, *((0, a, d, 0) if is_transposed else (a, 0, 0, d))))
    assert np.array_equal(shown, expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_motion_jpeg_is_turned_as_its_exif_says(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    jpeg = encoded(picture(0), "JPEG", exif=exif, quality=95, subsampling=0)
    _, (shown, *_) = sampled(b"".join([b"--frame\r\nContent-Type: image/jpeg\r\n\r\n" + jpeg + b"\r\n"] * 4))
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(jpeg))))
    assert shown.shape == expected.shape
    assert np.abs(shown.astype(int) - expected).mean() < 1


def test_pixels_are_made_square():
    _, images = sampled(h264("mp4", frames=4, sample_aspect_ratio=Fraction(3, 2)))
    assert {image.shape for image in images} == {(64, 144, 3)}


@pytest.mark.parametrize(
    ("size", "aspect", "lit_columns"), [((192, 128), 1, 96), ((48, 64), 2, 96), ((64, 128), 1, 32)]
)
def test_a_change_of_size_keeps_the_pictures_shape(size, aspect, lit_columns):
    white = [np.full((64, 96, 3), 255, np.uint8)] * 24
    first = h264("mpegts", frames=white, times=[*range(1000, 1960, 40)])
    second = h264("mpegts", frames=white, times=[*range(1960, 2920, 40)], size=size, sample_aspect_ratio=aspect)
    _, (*_, last) = sampled(first + second)
    assert last.shape[1] / last.shape[0] == 1.5
    assert (last[0, :, 0] > 200).mean() == lit_columns / 96


def test_the_limit_on_pixels_holds_after_a_change_of_size():
    with pytest.raises(UnusableMediaError, match="--max-source-pixels"):
        sampled(h264("h264", frames=200) + h264("h264", frames=4, size=(192, 128)), max_source_pixels=10_000)


def flat_video(luma, blue, red, **tags):
    """Return a file of one colour, whose components are from 0 to 255."""
    planes = np.broadcast_to(np.array([luma, blue, red]).round().astype(np.uint8)[:, None, None], (3, 64, 96))
    frames = [av.VideoFrame.from_ndarray(planes.copy(), format="yuv444p") for _ in range(2)]
    return h264("mp4", "qp=0", frames=frames, pix_fmt="yuv444p", **tags)


def to_ycbcr(rgb, red_weight, blue_weight, is_full_range):
    luma = np.dot(rgb, [red_weight, 1 - red_weight - blue_weight, blue_weight])
    blue = (rgb[2] - luma) / (2 - 2 * blue_weight)
    red = (rgb[0] - luma) / (2 - 2 * red_weight)
    if is_full_range:
        return 255 * luma, 128 + 255 * blue, 128 + 255 * red
    return 16 + 219 * luma, 128 + 224 * blue, 128 + 224 * red


@pytest.mark.parametrize(("matrix", "weights"), [(1, (0.2126, 0.0722)), (6, (0.299, 0.114)), (9, (0.2627, 0.0593))])
@pytest.mark.parametrize("is_full_range", [False, True])
def test_colour_tags(matrix, weights, is_full_range):
    colour = np.array([220, 40, 30])
    stored = to_ycbcr(colour / 255, *weights, is_full_range)
    file = flat_video(*stored, colorspace=matrix, color_range=1 + is_full_range)
    _, (shown, _) = sampled(file)
    assert shown[0, 0].tolist() == pytest.approx(list(colour), abs=2)


@pytest.mark.parametrize(
    ("transfer", "signal", "colour"),
    [
        (16, [0.417] * 3, [128] * 3),
        (18, [0.447] * 3, [128] * 3),
        (16, [0.326, 0.343, 0.499], [60, 90, 190]),
        (18, [0.281, 0.311, 0.666], [60, 90, 190]),
    ],
)
def test_hdr_gets_ordinary_colours(transfer, signal, colour):
    """The signals are those of the colours, in BT.2020 and with white at 203 nits."""
    file = flat_video(*to_ycbcr(signal, 0.2627, 0.0593, True), colorspace=9, color_range=2, color_trc=transfer)
    _, (shown, _) = sampled(file)
    assert shown[0, 0].tolist() == pytest.approx(list(colour), abs=5)


@pytest.mark.parametrize("format", ["GIF", "PNG"])
def test_an_animation_keeps_its_pauses_and_is_flattened_on_white(format):
    frames = [Image.new("RGBA", (96, 64)) for _ in range(3)]
    colours = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    for frame, colour in zip(frames, colours, strict=True):
        frame.paste((*colour, 255), (0, 0, 48, 64))
    file = encoded(frames[0], format, save_all=True, append_images=frames[1:], duration=[500, 500, 3000])
    clip, images = sampled(file)
    assert clip.times == pytest.approx(np.arange(8) / 2)
    assert [tuple(image[0, 0]) for image in images] == colours[:2] + colours[2:] * 6
    assert {tuple(image[0, -1]) for image in images} == {(255, 255, 255)}


def with_cover(frames):
    """Return an MP4 file whose first stream is a large cover picture."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        cover = container.add_stream("mjpeg", 25, width=640, height=480, pix_fmt="yuvj420p")
        cover.disposition = av.stream.Disposition.attached_pic.value
        video_size = {"width": 96, "height": 64}
        stream = container.add_stream("mpeg4", 25, **video_size) if frames else container.add_stream("aac", 8000)
        container.mux(cover.encode(av.VideoFrame.from_image(picture(0, 640, 480))))
        for number in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(numbered_frame(number), format="rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()


def test_a_cover_is_not_the_video():
    assert [number_of(image) for image in sampled(with_cover(4))[1]] == [0, 1, 2, 3]
    with pytest.raises(UnusableMediaError, match="no video stream, only a cover"):
        sampled(with_cover(0))


PLAYLISTS = {
    "concat": "ffconcat version 1.0\nfile '{}'\n",
    "hls": "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n",
}


@pytest.mark.parametrize("kind", PLAYLISTS)
def test_a_playlist_opens_nothing(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(h264("mpegts"))
    (tmp_path / "list.m3u8").write_text(PLAYLISTS[kind].format("other.ts"))
    with av.open("list.m3u8") as unguarded:
        assert len(list(unguarded.decode(video=0))) == 50

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/other.ts"
        for target in "other.ts", tmp_path / "other.ts", url:
            with pytest.raises(UnusableMediaError, match="not one of these"):
                sampled(PLAYLISTS[kind].format(target).encode())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_reference_movie_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = h264("mov")
    (tmp_path / "other.mov").write_bytes(file)

    # An alias record, which finds the file one level up from the movie, and then one down.
    path = b"volume:other.mov"
    alias = bytes(10) + b"\x06volume".ljust(40, b"\0") + b"\x09other.mov".ljust(80, b"\0") + b"\0\1\0\1" + bytes(16)
    alias += b"\0\2" + len(path).to_bytes(2) + path + b"\xff\xff\0\0"
    movie = bytearray(file)
    entry = movie.index(b"dref") + 12
    movie[entry : entry + 12] = (12 + len(alias)).to_bytes(4) + b"alis" + bytes(4) + alias
    for box in b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref":
        start = movie.rindex(box, 0, entry) - 4
        movie[start : start + 4] = (int.from_bytes(movie[start : start + 4]) + len(alias)).to_bytes(4)
    (tmp_path / "movie.mov").write_bytes(movie)
    with av.open("./movie.mov", options={"enable_drefs": "1"}) as unguarded:
        assert len(list(unguarded.decode(video=0))) == 50

    with pytest.raises(UnusableMediaError, match="it has no frames"):
        sampled(bytes(movie))
