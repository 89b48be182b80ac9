"""Texts, images, a video and a file server that cost a server far more than they cost its client."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import av
import numpy as np
from PIL import Image

from tests.support.pictures import encoded, picture

HUGE_SIDE = 11_000  # whose square is just under the default --max-source-pixels
SERVED_FILE_BYTES = 60_000_000
_numbers = count()


def digits(tokens: int) -> str:
    """Return a text that no cache has seen. Qwen's vocabulary and the twin's both have one token for each digit."""
    codes = np.random.default_rng(next(_numbers)).integers(ord("0"), ord("9") + 1, tokens, np.uint8)
    return codes.tobytes().decode()


def prose(characters: int) -> str:
    sentence = f"Story {next(_numbers)} tells what is in the picture. "
    return (sentence * (characters // len(sentence) + 1))[:characters]


def huge_png(mode: str) -> bytes:
    """Return a small file of a huge image in one of Pillow's modes. What follows its end makes it new to any cache."""
    return _huge_png(mode) + b"%d" % next(_numbers)


@cache
def _huge_png(mode: str) -> bytes:
    image = Image.new(mode, (HUGE_SIDE, HUGE_SIDE))
    if mode != "P":
        return encoded(image)
    image.putpalette([200, 30, 30, 30, 30, 200])
    return encoded(image, transparency=0, bits=1)


def padded_png(size: int) -> bytes:
    """Return a valid file of so many bytes, of which a small image takes the first few thousand."""
    return encoded(picture(next(_numbers))).ljust(size, b"\0")


def long_video(minutes: int) -> bytes:
    """Return an MP4 file of 1280 by 720 pixels and 30 frames a second. Ten seconds are encoded, and then repeated."""
    fps = 30
    frame = av.VideoFrame.from_image(Image.new("RGB", (1280, 720), "teal")).reformat(format="yuv420p")
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        stream = container.add_stream("libx264", fps, {"preset": "ultrafast"}, width=1280, height=720)
        container.start_encoding()
        scene = []
        for number in range(10 * fps):
            frame.pts = number
            scene += stream.encode(frame)
        scene += stream.encode()
        for number, original in enumerate(scene * 6 * minutes):
            packet = av.Packet(bytes(original))
            packet.stream = stream
            packet.time_base = Fraction(1, fps)
            packet.pts = number
            packet.dts = number
            packet.is_keyframe = original.is_keyframe
            container.mux(packet)
    return buffer.getvalue()


def video_of_huge_frames(width: int, height: int, kept_frames: int) -> bytes:
    """Return an MP4 file of 20 frames, which has its decoder keep so many of them for reference."""
    frame = av.VideoFrame.from_ndarray(np.zeros((height * 3 // 2, width), np.uint8), format="yuv420p")
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        options = {"preset": "ultrafast", "refs": str(kept_frames)}
        stream = container.add_stream("libx264", 2, options, width=width, height=height)
        for number in range(20):
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


@contextmanager
def file_server() -> Iterator[str]:
    """Serve a large image at every path, each with other last bytes, and yield the server's `HOST:PORT`."""
    image = padded_png(SERVED_FILE_BYTES)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            ending = self.path.encode()
            with suppress(ConnectionError):  # a fetch may be given up
                self.send_response(200)
                self.send_header("Content-Length", str(len(image) + len(ending)))
                self.end_headers()
                self.wfile.write(image)
                self.wfile.write(ending)

        def log_message(self, format: str, *arguments: object) -> None:
            """Keep the requests out of the soak's output."""

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
