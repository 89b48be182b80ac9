"""Video files whose frames can be told apart after compression, and a plain decode to compare with."""

import io
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np

from trifocal_models.vision.frame_rule import FrameRule
from trifocal_router.intake.media.frame_sampling import within_budget
from trifocal_router.intake.media.video import read_clip
from trifocal_router.request import FrameSampling

CODECS = {"mp4": "libx264", "webm": "libvpx"}
QUIET = {"libx265": {"x265-params": "log-level=none"}}
PIXEL_FORMATS = {"mjpeg": "yuvj420p", "gif": "rgb8", "apng": "rgb24", "prores": "yuv422p10le", "qtrle": "rgb24"}


def numbered_frame(number, width=96, height=64):
    """Return a frame whose upper half shows its number in binary, as twelve stripes. The lower half is grey."""
    frame = np.full((height, width, 3), 128, np.uint8)
    frame[: height // 2] = np.repeat(255 * (number >> np.arange(12) & 1), width // 12)[:, None]
    return frame


def number_of(frame):
    stripes = np.asarray(frame)[2, :, 0].reshape(12, -1).mean(1)
    return int(((stripes > 128) << np.arange(12)).sum())


def video_file(frames, fps=10, format="mp4", keyframe_every=12, size=(96, 64), **options):
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=format, options=options) as container:
        width, height = size  # to which the encoder scales the frames
        stream = container.add_stream(CODECS[format], rate=Fraction(fps), width=width, height=height, pix_fmt="yuv420p")
        stream.codec_context.gop_size = keyframe_every
        container.start_encoding()
        for number in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(numbered_frame(number), format="rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()


def encoded_video(format, codec, frames=50, fps=25, times=None, size=(96, 64), options=None, muxer=None, **settings):
    """Return a file of numbered frames, or of given ones. `times` are in milliseconds; `settings` are the codec's."""
    if isinstance(frames, int):
        frames = [numbered_frame(number) for number in range(len(times) if times else frames)]
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=format, options=muxer) as container:
        stream = container.add_stream(codec, Fraction(fps), options or QUIET.get(codec), width=size[0], height=size[1])
        defaults = {"gop_size": 8, "pix_fmt": PIXEL_FORMATS.get(codec, "yuv420p"), "thread_count": 1}
        time_base = Fraction(1, 1000) if times else 1 / Fraction(fps)
        for name, value in (defaults | {"time_base": time_base} | settings).items():
            setattr(stream.codec_context, name, value)
        for number, frame in enumerate(frames):
            if isinstance(frame, np.ndarray):
                frame = av.VideoFrame.from_ndarray(frame, format="rgb24")
            frame.pts = times[number] if times else number
            frame.time_base = time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def remuxed(file, format, edit, **muxer):
    """Return a file with the packets that `edit` makes of another's list of packets."""
    buffer = io.BytesIO()
    with av.open(io.BytesIO(file)) as source, av.open(buffer, "w", format=format, options=muxer) as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        for packet in edit([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            container.mux(packet)
    return buffer.getvalue()


def with_matrix(mp4, a, b, c, d):
    """Return the file with a matrix in its track's header, which takes (x, y) to (a x + c y, b x + d y)."""
    start = mp4.index(b"tkhd") + 44
    matrix = np.array([a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30], ">i4").tobytes()
    return mp4[:start] + matrix + mp4[start + len(matrix) :]


def played(file):
    """Decode a file from start to end, past any damage. Return the frames' times in seconds, and their pixels."""
    frames = []
    with av.open(io.BytesIO(file)) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        time_base = stream.time_base
        with suppress(av.FFmpegError):
            for packet in container.demux(stream):
                with suppress(av.FFmpegError):
                    frames += packet.decode()
        with suppress(EOFError):  # unless reading ended early, the decoder has been drained
            frames += stream.decode()
    times = [None if frame.pts is None else float((frame.pts - frames[0].pts) * time_base) for frame in frames]
    return times, [frame.to_ndarray(format="rgb24") for frame in frames]


def sampled(file, max_source_pixels=10**8, **sampling):
    """Return the clip that intake samples from a file, and the pixels of its frames."""

    def read(clip):
        return clip, [np.asarray(frame) for frame in clip.frames]

    rule = FrameRule()
    return read_clip(
        io.BytesIO(file), within_budget(FrameSampling(**sampling), rule, 2048), rule, max_source_pixels, read
    )
