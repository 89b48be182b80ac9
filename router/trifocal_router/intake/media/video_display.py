"""Turns a decoded frame into the picture that a player shows."""

import math
from functools import cache
from typing import NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from PIL import Image, ImageFilter

from trifocal_router.intake.media.video_stream import VideoStream

_MAX_PIXEL_ASPECT = 4
_TRANSPARENT_FORMATS = "gif", "apng"  # players ignore the alpha of others, which screen recorders may leave at zero
_PQ = 16  # transfer functions, as ITU-T H.273 numbers them
_HLG = 18
_REFERENCE_WHITE_NITS = 203
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
_BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_KNEE = 0.5  # of reference white: brighter light is compressed
_TABLE_SIDE = 52  # so that its points fall on 8-bit values


class _Orientation(NamedTuple):
    is_mirrored: bool  # left to right, before the rotation
    degrees: int  # counterclockwise


class Display:
    """Shows one video's frames in order. A stream may state its orientation only in some, which holds for the next."""

    def __init__(self) -> None:
        self._orientation = _Orientation(is_mirrored=False, degrees=0)

    def picture(self, frame: av.VideoFrame, stream: VideoStream) -> Image.Image:
        """Return the frame in RGB of standard dynamic range, with square pixels, and turned as the file says."""
        width = max(1, round(frame.width * min(stream.pixel_aspect(frame), _MAX_PIXEL_ASPECT)))
        is_transparent = stream.format_name in _TRANSPARENT_FORMATS
        pixel_format = "rgba" if is_transparent else "rgb24"
        pixels = frame.to_ndarray(format=pixel_format, width=width, height=frame.height, threads=stream.threads)
        image = Image.fromarray(pixels)  # `to_image` would copy twice
        del pixels
        if is_transparent:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        if stream.codec.color_trc in (_PQ, _HLG):
            image = image.filter(_tone_map(stream.codec.color_trc))

        self._orientation = _orientation_of(frame) or self._orientation
        if self._orientation.is_mirrored:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if self._orientation.degrees:
            image = image.rotate(self._orientation.degrees, expand=True)
        return image


def _orientation_of(frame: av.VideoFrame) -> _Orientation | None:
    """Read the frame's display matrix, which takes (x, y) to (a x + c y, b x + d y), with y pointing down."""
    try:
        # Not `frame.side_data`, which in PyAV 17 makes a reference cycle, and so keeps the frame in memory.
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    except ValueError:  # PyAV 17 gives no side data at all if it has no name for one kind
        return _Orientation(is_mirrored=False, degrees=frame.rotation)
    if matrix is None:
        return None
    (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
    is_mirrored = a * d < b * c
    x_axis = (-a, -b) if is_mirrored else (a, b)
    return _Orientation(is_mirrored, -round(math.degrees(math.atan2(x_axis[1], x_axis[0]))))


@cache
def _tone_map(transfer: int) -> ImageFilter.Color3DLUT:
    """Return the table from HDR to ordinary colours. FFmpeg's takes seconds to build, for every video."""
    signal = np.indices([_TABLE_SIDE] * 3).reshape(3, -1)[::-1].T / (_TABLE_SIDE - 1)  # [points, 3], red the fastest
    nits = _pq_nits(signal) if transfer == _PQ else _hlg_nits(signal)
    light = (nits / _REFERENCE_WHITE_NITS @ _BT2020_TO_BT709.T).clip(0)
    brightest = light.max(axis=1, keepdims=True).clip(_KNEE)
    excess = (brightest - _KNEE) / (1 - _KNEE)
    light *= (_KNEE + (1 - _KNEE) * excess / (1 + excess)) / brightest
    return ImageFilter.Color3DLUT(_TABLE_SIDE, (light ** (1 / 2.4)).astype(np.float32))


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    """Return the light that BT.2100 gives for a PQ signal."""
    power = signal ** (1 / 78.84375)
    return 10_000 * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)


def _hlg_nits(signal: np.ndarray) -> np.ndarray:
    """Return the light that BT.2100 gives for an HLG signal, on a screen of 1,000 nits."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return 1000 * scene * (scene @ _BT2020_LUMINANCE)[:, None] ** 0.2
