"""Opens a video file safely, and reads its packets and frames in order, past any that are damaged."""

import errno
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, BinaryIO

import av
from av.stream import Disposition

from trifocal_models.processor import UnusableMediaError
from trifocal_telemetry.cores import usable_cores

_MAX_THREADS = 16  # FFmpeg's own limit; left to choose, it would ignore a CPU quota
# By FFmpeg's names. It knows hundreds more, among them playlists, which open the files and URLs that they list.
_FORMATS = {
    "MP4, MOV, 3GP": "mov",
    "WebM, MKV": "matroska",
    "AVI": "avi",
    "MPEG-TS": "mpegts",
    "MPEG-PS": "mpeg",
    "FLV": "flv,live_flv",
    "WMV": "asf",
    "Ogg": "ogg",
    "MXF": "mxf",
    "DV": "dv",
    "RealMedia": "rm",
    "NUT": "nut",
    "IVF": "ivf",
    "Y4M": "yuv4mpegpipe",
    "GIF": "gif",
    "APNG": "apng",
    "a bare video stream": "h264,hevc,obu,m4v,mpegvideo,mjpeg,mpjpeg",
}
_OPEN_OPTIONS = {"format_whitelist": ",".join(_FORMATS.values()), "protocol_whitelist": "none"}
_NOT_THE_VIDEO = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.dependent  # the last is a tile
_CODECS_WITH_HEADERS = "h264", "hevc", "mpeg1video", "mpeg2video", "mpeg4", "vc1"  # that hold for later keyframes too
_MAX_READ_ERRORS = 100  # in a row
_DEFAULT_RATE = 25


class VideoStream:
    """One pass through a file's video. It never seeks, since a container's index may be missing or wrong."""

    def __init__(self, container: Any, max_source_pixels: int) -> None:
        self._container = container
        self._stream = _main_stream(container)
        self._max_source_pixels = max_source_pixels
        self._check_size(self._stream.width, self._stream.height)
        self.format_name: str = container.format.name
        self.clock_may_jump = bool(container.format.flags & av.format.Flags.ts_discont.value)
        self.time_base: Fraction = self._stream.time_base
        self.codec = self._stream.codec_context
        self.threads = min(usable_cores(), _MAX_THREADS)
        self.codec.thread_count = self.threads
        if self.codec.name == "h264":
            self.codec.thread_count = 1  # with more, it does not conceal damage, and shows stale memory there
        self.packets = self._read_packets()
        self.packets_read = 0
        self._decoded: deque[av.VideoFrame] = deque()
        self._is_drained = False
        self._stated_aspect = self._stream.sample_aspect_ratio
        self._follows_codec_aspect = self._stated_aspect == self.codec.sample_aspect_ratio
        self._aspect_by_size: dict[tuple[int, int], Fraction] = {}

    @property
    def nominal_duration(self) -> int:
        """How long a frame is shown at the stream's stated rate, in the time base."""
        return max(1, round(1 / ((self._stream.guessed_rate or _DEFAULT_RATE) * self.time_base)))

    def pixel_aspect(self, frame: av.VideoFrame) -> float:
        """Return the width of a frame's pixels over their height. The container's word overrides the codec's."""
        aspect = self._aspect_by_size.get((frame.width, frame.height)) if self._follows_codec_aspect else None
        return float(aspect or self._stated_aspect or 1)

    def next_frame(self) -> av.VideoFrame | None:
        """Return the next frame in the order of display, or None at the end."""
        while not self._decoded and not self._is_drained:
            packet = next(self.packets, None)
            self._is_drained = packet is None
            self._decoded.extend(self.decode(packet))
        return self._decoded.popleft() if self._decoded else None

    def skip_to(self, packet_number: int) -> None:
        """Pass over packets without decoding them, so that the next to be decoded is the one with this number."""
        reads_headers = self.codec.name in _CODECS_WITH_HEADERS
        self.codec.skip_frame = "ALL"
        while self.packets_read < packet_number and (packet := next(self.packets, None)) is not None:
            if reads_headers and packet.is_keyframe:
                self.decode(packet)
        self.codec.skip_frame = "DEFAULT"
        self.codec.flush_buffers()
        self._decoded.clear()

    def decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        """Return the frames that a packet completes, which are none if it is damaged. None drains the decoder."""
        if packet is not None and not packet.size:  # it repeats the frame before
            return []
        try:
            frames = self.codec.decode(packet)
        except av.FFmpegError:
            return []
        for frame in frames:
            self._check_size(frame.width, frame.height)
        self._aspect_by_size[self.codec.width, self.codec.height] = self.codec.sample_aspect_ratio
        return frames

    def _read_packets(self) -> Generator[av.Packet, None, None]:
        errors = 0
        while errors < _MAX_READ_ERRORS:
            try:
                for packet in self._container.demux(self._stream):
                    if not packet.size and packet.pts is None and packet.dts is None:  # PyAV's mark of the end
                        return
                    errors = 0
                    self.packets_read += 1
                    yield packet
                return
            except av.FFmpegError:
                errors += 1

    def _check_size(self, width: int, height: int) -> None:
        limit = self._max_source_pixels
        if width * height > limit:
            raise UnusableMediaError(f"its frames have more than {limit:,} pixels (--max-source-pixels)")


@contextmanager
def open_stream(file: BinaryIO, max_source_pixels: int) -> Iterator[VideoStream]:
    """Yield a pass through a file from its start."""
    with _open_container(file) as container:
        stream = VideoStream(container, max_source_pixels)
        try:
            yield stream
        finally:
            stream.packets.close()  # it refers to the stream, whose decoder would be kept until a garbage collection


def _open_container(file: BinaryIO) -> Any:
    """Open a file by its content alone. FFmpeg is not told its name, which would sway the choice of format."""
    seekable = SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)
    forward_only = SimpleNamespace(read=file.read)  # so a fragmented MP4 opens even if its last fragment is damaged
    source: Any
    for source in seekable, forward_only:
        file.seek(0)
        try:
            return av.open(source, "r", container_options=_OPEN_OPTIONS, metadata_errors="ignore")
        except (av.FFmpegError, OSError) as error:
            is_other_format = error.errno == errno.EINVAL
    problem = "it is" if is_other_format else "it cannot be decoded: it is damaged, cut short, or"
    raise UnusableMediaError(f"{problem} not one of these: {', '.join(_FORMATS)}")


def _main_stream(container: Any) -> Any:
    """Return the stream that a player shows."""
    streams = [stream for stream in container.streams.video if not stream.disposition & _NOT_THE_VIDEO]
    if not streams:
        only = ", only a cover or another still picture" if container.streams.video else ""
        raise UnusableMediaError(f"it has no video stream{only}")
    best = container.streams.best("video")
    stream = best if best in streams else streams[0]
    if stream.codec_context is None:
        raise UnusableMediaError("it has no video stream that can be decoded: its codec is not supported")
    return stream
