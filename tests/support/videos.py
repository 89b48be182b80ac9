"""Video files whose frames can be told apart after compression."""

import io
from fractions import Fraction

import av
import numpy as np

CODECS = {"mp4": "libx264", "webm": "libvpx"}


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


def turned_clockwise(mp4):
    """Return the file with the matrix in its track's header that a phone held upright writes."""
    matrix = mp4.index(b"tkhd") + 44
    turn = np.array([0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30], ">i4").tobytes()
    return mp4[:matrix] + turn + mp4[matrix + len(turn) :]
