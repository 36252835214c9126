"""Constants and elementwise functions."""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
FAR = tl.constexpr(2**30)  # past any row
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def tanh(x):
    """To a relative 1e-6, where the hardware's own gives 5e-4."""
    square = x * x
    series = x * (1.0 + square * (square * (2.0 / 15.0) - 1.0 / 3.0))
    return tl.where(square < 0.01, series, 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2E)) + 1.0))


@triton.jit
def exp(x):
    return tl.exp2(x * LOG2E)


@triton.jit
def log1p(x):
    """For x >= 0. Dividing by what was really added to 1 undoes that rounding."""
    added = (1.0 + x) - 1.0
    return tl.where(added == 0.0, x, tl.log(1.0 + x) * (x / tl.where(added == 0.0, 1.0, added)))


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """The value and the derivative of SiLU (0), of GELU's tanh form (1), or of GELU itself (2)."""
    if ACTIVATION == 2:
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        derivative = gate + x * tl.exp2(x * x * (-0.5 * LOG2E)) * 0.3989422804014327
    elif ACTIVATION == 1:
        gate = 1.0 / (1.0 + tl.exp2(x * (x * x * (-0.0713548162726 * LOG2E) - 1.5957691216057308 * LOG2E)))
        derivative = gate + x * gate * (1.0 - gate) * (x * x * (3 * 0.0713548162726) + 1.5957691216057308)
    else:
        gate = 1.0 / (1.0 + tl.exp2(x * -1.4426950408889634))
        derivative = gate + x * gate * (1.0 - gate)
    return x * gate, derivative


@triton.jit
def sigmoid(x):
    """In five instructions, since the square of a reciprocal root needs none of a division's range checks."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2E))
    return root * root
