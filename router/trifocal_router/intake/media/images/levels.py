"""Brings samples of any depth to 8 bits: finds the values that stand for black and white, and scales between them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_STRAY_SHARE = 0.001  # of the samples at each end, which have no say in the range
_OVERSHOOT = 1 / 8  # of a picture's own span, by which it may exceed a range and be clipped to it
_MEASURED_PIXELS = 1 << 20  # about


class Range(NamedTuple):
    black: float
    white: float

    @property
    def span(self) -> float:
        return self.white - self.black

    def holds(self, picture: "Range") -> bool:
        slack = picture.span * _OVERSHOOT
        return self.black - slack <= picture.black and picture.white <= self.white + slack


@dataclass(frozen=True)
class Declared:
    """What a file says of its samples."""

    dtype: np.dtype | None = None  # if Pillow's mode has the wrong sign or width
    full: Range | None = None  # of unsigned samples with up to 16 bits, if not that of their type
    used: Range | None = None  # the part of that which is said to be in use, and which files often get wrong
    window: Range | None = None  # the range to show
    white_is_zero: bool = False


def measuring_step(width: int, height: int) -> int:
    """Return how far apart the rows and columns may be from which a picture's range is found."""
    return max(1, math.isqrt(width * height // _MEASURED_PIXELS))


def find_range(samples: np.ndarray, declared: Declared) -> Range:
    """Return the range in which to show a picture, of which `samples` are all or an even selection."""
    full = declared.full
    if full is None and samples.dtype.kind == "u" and samples.itemsize <= 2:
        full = Range(0, np.iinfo(samples.dtype).max)
    if full and not declared.window and not declared.used:
        return full
    picture = _extent(samples)
    # A window that dwarfs the picture was measured from its stray values.
    if declared.window and not 0 < picture.span < declared.window.span / 64:
        return declared.window
    if declared.used and declared.used.holds(picture):
        return declared.used
    return full or _usual_range(picture, samples.dtype)


def to_eight_bits(samples: np.ndarray, shown: Range, white_is_zero: bool = False) -> np.ndarray:
    """Scale samples from a range to 0..255. Those outside it are clipped, and NaN is the range's low end."""
    with np.errstate(all="ignore"):
        values = samples.astype(np.result_type(samples.dtype, np.float32))
        values -= shown.black
        values *= 255 / shown.span
        levels = np.nan_to_num(values, copy=False).clip(0, 255).round().astype(np.uint8)
    return 255 - levels if white_is_zero else levels


def _extent(samples: np.ndarray) -> Range:
    """Return the least and the greatest value of a picture, without its stray ones."""
    values = np.sort(samples[np.isfinite(samples)].astype(np.float64))
    if not values.size:
        return Range(0, 0)
    others = values[values > values[0]]
    if values[0] < 0 and others.size and 0 <= others[0] < others[-1]:
        values = others  # one negative value, such as -9999, marks where there are no data
    strays = math.ceil(values.size * _STRAY_SHARE) if values.size >= 16 else 0
    core = Range(float(values[strays]), float(values[-1 - strays]))
    if core == (0, 0):  # the few other values are the picture
        return Range(float(values[0]), float(values[-1]))
    slack = core.span * _OVERSHOOT / 2
    near = values[(core.black - slack <= values) & (values <= core.white + slack)]
    return Range(float(near[0]), float(near[-1]))


def _usual_range(picture: Range, dtype: np.dtype) -> Range:
    """Return the narrowest usual range that holds a picture, or the picture's own if it would look blank in that."""
    ranges = [Range(0, 2**bits - 1) for bits in (8, 10, 12, 16)]
    if dtype.kind == "f":
        ranges = [Range(0, 1), Range(-1, 1), *ranges]
    else:
        limits = np.iinfo(dtype)
        ranges = [each for each in ranges if each.white < limits.max]
        ranges += [Range(0, limits.max), Range(limits.min, limits.max)]
    own = Range(min(picture.black, 0), max(picture.white, 0))
    usual = next((each for each in ranges if each.holds(picture)), own)
    return usual if usual == ranges[0] or own.span >= usual.span / 8 else own
