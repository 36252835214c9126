"""Small ops that use what no shipped op does yet, each with a kernel. Importing this leaves the registry as it was."""

from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from justgoal_kernels.runtime.dispatch.dispatcher import DISPATCHERS, register
from justgoal_kernels.runtime.specs.cases import Case
from justgoal_kernels.runtime.specs.definition import OPS, Op, Spec, Varying, VaryingInt

E4M3 = torch.float8_e4m3fn
WIDTH = 16
HEAD = """\"\"\"A toy.\"\"\"
import triton
import triton.language as tl
from justgoal_kernels.launch import run_triton

def supports():
    return None
"""


def toy(name, forward, backward, fallback, example, check=lambda a: None):
    cases = [Case(kind, kind, {}) for kind in ("timed", "parity")]
    return Op(name, {}, forward, backward, 1, check, fallback, {"any": ""}, lambda a: "any", example, lambda: cases)


class Append(NamedTuple):
    """Writes a row to an FP8 cache, and returns the sum of the rows up to it."""

    row: Tensor
    cache: Tensor
    position: VaryingInt


def _append_fallback(a):
    a.cache[a.position] = a.row.to(a.cache.dtype)
    return (a.cache[: a.position + 1].float().sum(0),)


def _append_reference(a):
    cache = a.cache.clone()
    cache[a.position] = a.row.to(E4M3).to(cache.dtype)
    return cache[: a.position + 1].to(torch.promote_types(a.row.dtype, torch.float32)).sum(0), cache.flatten()


def _append_check(a):
    if not 0 <= a.position < len(a.cache):
        raise ValueError(f"position {a.position} is outside the cache")


APPEND = toy(
    "toy_append",
    Spec(
        "forward",
        Append,
        ("total",),
        lambda a: [a.row.new_empty(WIDTH, dtype=torch.float32)],
        _append_reference,
        lambda a: (0, 0),
        updates=("cache",),
    ),
    None,
    _append_fallback,
    # Values that e4m3 holds, since the interpreter does not round to it as a GPU does.
    lambda draw: Append(draw.data([WIDTH], E4M3).half(), draw.data([8, WIDTH], E4M3), 5),
    _append_check,
)
APPEND_KERNEL = """
@triton.jit
def append(row, cache, total, position):
    columns = tl.arange(0, 16)
    new = tl.load(row + columns).to(tl.float32).to(tl.float8e4nv)
    tl.store(cache + position * 16 + columns, new)
    rows = tl.arange(0, 8)[:, None]
    old = tl.load(cache + rows * 16 + columns).to(tl.float32)
    tl.store(total + columns, tl.sum(tl.where(rows < position, old, 0.0), 0) + new.to(tl.float32))

def launch(row, cache, total, position):
    run_triton(append, 1, row, cache, total, position)
"""


class Roll(NamedTuple):
    input: Tensor
    scale: Varying
    shift: VaryingInt


class RollBackward(NamedTuple):
    grad_output: Tensor
    need_input: bool
    shift: VaryingInt
    scale: Varying


def _roll(a):
    return [a.scale * a.input.roll(a.shift % WIDTH)]


def _like_first(a):
    return [a[0].new_empty(WIDTH)]


ROLL = toy(
    "toy_roll",
    Spec("forward", Roll, ("output",), _like_first, _roll, lambda a: (0, 0)),
    Spec(
        "backward",
        RollBackward,
        ("grad_input",),
        _like_first,
        lambda a: _roll(Roll(a.grad_output, a.scale, -a.shift)),
        lambda a: (0, 0),
    ),
    _roll,
    lambda draw: Roll(draw.data([WIDTH], torch.float16), 0.5, 3),
)
ROLL_KERNEL = """
@triton.jit
def roll(source, result, scale, shift, SIGN: tl.constexpr):
    columns = tl.arange(0, 16)
    tl.store(result + ((columns + SIGN * shift) & 15), scale * tl.load(source + columns))

def launch({0}, {1}, scale, shift):
    run_triton(roll, 1, {0}, {1}, scale, shift, {2})
"""
KERNELS = {
    ("toy_append", "forward"): HEAD + APPEND_KERNEL,
    ("toy_roll", "forward"): HEAD + ROLL_KERNEL.format("input", "output", 1),
    ("toy_roll", "backward"): HEAD + ROLL_KERNEL.format("grad_output", "grad_input", -1),
}

with mock.patch.dict(OPS), mock.patch.dict(DISPATCHERS):
    _append, _run_roll = register(APPEND), register(ROLL)
    TOY_DISPATCHERS = {op.name: DISPATCHERS[op.name] for op in (APPEND, ROLL)}


def append(row, cache, position):
    return _append((row, cache), (position,))[0]


def roll(input, scale, shift):
    return _run_roll((input,), (scale, shift))[0]
