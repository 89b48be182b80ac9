"""The exponential and the activations, on vectors."""

import math

from trifocal_kernels.cpu.jit import routine
from trifocal_kernels.cpu.simd import Vector, copysign, fma, maximum, minimum, shift_into_exponent
from trifocal_kernels.operands import Activation

LOG2_E = math.log2(math.e)
# Adding this rounds to an integer, and leaves that integer plus the exponent's bias in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)


@routine
def _split_exponent(x: Vector) -> tuple[Vector, Vector]:
    """Return 2 ** n for the integer n nearest to x, and x - n."""
    rounded = x + _ROUNDER
    return shift_into_exponent(rounded), x - (rounded - _ROUNDER)


@routine
def exp2(x: Vector) -> Vector:
    """Return 2 ** x for x <= 127, within 2e-7 of its value. Below -126.5 it is exactly zero."""
    whole_power, f = _split_exponent(maximum(-127.0, x))
    # A minimax fit of 2 ** f on [-0.5, 0.5].
    power = fma(0.001326473, f, 0.009671513)
    power = fma(power, f, 0.055507337)
    power = fma(power, f, 0.240222421)
    power = fma(power, f, 0.693146978)
    power = fma(power, f, 1.0)
    return power * whole_power


@routine
def rough_exp2(x: Vector) -> Vector:
    """Return 2 ** x for x from -100 to 127, within 8e-5 of its value. It is for what is then rounded to 14 bits."""
    whole_power, f = _split_exponent(maximum(-100.0, x))
    power = fma(0.05517179, f, 0.24261143)
    power = fma(power, f, 0.693261)
    power = fma(power, f, 0.99992806)
    return power * whole_power


@routine
def times_sigmoid(x: Vector, argument: Vector) -> Vector:
    """Return `x * sigmoid(argument)`."""
    return x / (1.0 + exp2(minimum(126.0, argument * -LOG2_E)))


@routine
def _erf(x: Vector) -> Vector:
    """Return the error function by Abramowitz and Stegun's formula 7.1.26, within 1.5e-7."""
    t = 1.0 / fma(copysign(x, 1.0), 0.3275911, 1.0)
    series = fma(1.061405429, t, -1.453152027)
    series = fma(series, t, 1.421413741)
    series = fma(series, t, -0.284496736)
    series = fma(series, t, 0.254829592)
    return copysign(1.0 - t * series * exp2(x * x * -LOG2_E), x)


@routine
def activate(x: Vector, activation: int) -> Vector:
    if activation == Activation.GELU_TANH.value:
        return times_sigmoid(x, x * fma(x * x, 0.044715 * _GELU_SCALE, _GELU_SCALE))
    if activation == Activation.QUICK_GELU.value:
        return times_sigmoid(x, x * 1.702)
    if activation == Activation.GELU.value:
        return 0.5 * x * (1.0 + _erf(x * math.sqrt(0.5)))
    return x
