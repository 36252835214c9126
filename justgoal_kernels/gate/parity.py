"""The rule by which outputs count as right."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.specs.definition import Spec, Tensors
from . import Rejection
from .samples import main_tensor, reference, widened

SLACK = 2.0  # times the error of torch's own computation in the same dtype
QUANTISED_SLACK = 1.1  # times the reference's L2 error, where that is the error of quantising
FP8_SUM_ERROR = 2.0**-10  # FP8 tensor cores keep about 14 bits, and sums that are promoted to float32 stay within this
CHUNK = 2**26
Errors = dict[str, list[float]]  # by output: worst-element and L2 error, then torch's, relative to the truth


def floors(dtype: torch.dtype, input_dtype: torch.dtype) -> tuple[float, float]:
    """The worst-element and L2 errors that always pass, relative to the truth's largest element and its norm."""
    ulp = torch.finfo(dtype).eps
    if dtype.itemsize == 1:  # almost bit for bit: one value in a thousand may round the other way
        return ulp, ulp / 32
    if dtype.itemsize == 2:
        return 2 * ulp, ulp / 2  # correct rounding alone gives up to ulp / 2, and about ulp / 5
    # Float32 statistics of half inputs carry the tensor cores' truncation.
    return (256 * ulp, 256 * ulp) if input_dtype.itemsize == 2 else (16 * ulp, 16 * ulp)


def _floor(dtype: torch.dtype, input_dtype: torch.dtype, operands: torch.dtype, sizes: Sequence[float]) -> list[float]:
    """`floors` for a truth of these sizes, from products of these operands."""
    least = FP8_SUM_ERROR if operands.itemsize == 1 else 0.0
    worst, norm = (max(floor, least) * size for floor, size in zip(floors(dtype, input_dtype), sizes, strict=True))
    return [worst, max(norm, worst) if dtype.itemsize == 1 else norm]  # however few the values, one may


def _chunks(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    pieces = -(-tensors[0].numel() // CHUNK)
    for chunks in zip(*(torch.atleast_1d(tensor).chunk(max(pieces, 1)) for tensor in tensors), strict=True):
        yield [each.float() if each.itemsize == 1 else each for each in chunks]  # 8-bit floats have no arithmetic


def _norms(chunks: Iterable[Tensor]) -> Tensor:
    """Each chunk's largest element and L2 norm. They stay on the device, since each wait for a shared card is long."""
    wide = (chunk.double() for chunk in chunks)
    return torch.stack([torch.linalg.vector_norm(chunk, order) for chunk in wide for order in (math.inf, 2)])


def _read(norms: Tensor) -> tuple[float, float]:
    """The two norms of all chunks together. Any NaN is infinitely wrong."""
    values = norms.tolist()
    return (math.inf, math.inf) if any(map(math.isnan, values)) else (max(values[::2]), math.hypot(*values[1::2]))


def _distance(value: Tensor, truth: Tensor) -> Tensor:
    """Equal infinities agree."""
    return _norms((ours - theirs).masked_fill_(ours == theirs, 0) for ours, theirs in _chunks(value, truth))


def _size(truth: Tensor) -> Tensor:
    return _norms(chunk.nan_to_num(0.0, 0.0, 0.0) for (chunk,) in _chunks(truth))


class Oracle:
    """The truth for some inputs, from the reference in float64 (float32 if they are large), and torch's own errors."""

    def __init__(self, spec: Spec, args: Any, pieces: int = 1) -> None:
        self._names, self._input_dtype = (*spec.outputs, *spec.updates), main_tensor(args).dtype
        large = main_tensor(args).numel() >= 2**24 and self._input_dtype.itemsize == 2
        dtype = torch.float32 if large else torch.float64
        self._tie_aware = {
            name: functools.partial(value_of, widened(args, dtype)) for name, value_of in spec.tie_aware.items()
        }
        self._operands, self._slacks = spec.operands(args), (SLACK, QUANTISED_SLACK if spec.unquantised else SLACK)
        exact = dataclasses.replace(spec, reference=spec.unquantised) if spec.unquantised else spec
        self._truths = self._comparable(reference(exact, args, pieces, dtype))
        pairs = zip(self._comparable(reference(spec, args, pieces)), self._truths, strict=True)
        self._scales = [None if t is None or own is None else (_size(t), _distance(own, t)) for own, t in pairs]

    def _comparable(self, outputs: Tensors) -> Tensors:
        """An integer output counts as right if it is as good a choice, at the precision of the input."""
        return [
            self._tie_aware[name](value).to(self._input_dtype)
            if name in self._tie_aware and value is not None
            else value
            for name, value in zip(self._names, outputs, strict=True)
        ]

    def judge(self, outputs: Tensors) -> Errors:
        errors: Errors = {}
        outputs, measured = self._comparable(outputs), []
        for name, value, truth, scales in zip(self._names, outputs, self._truths, self._scales, strict=True):
            if truth is None or scales is None:
                continue
            if value is None or value.shape != truth.shape:
                raise Rejection(f"{name} is missing or has the wrong shape")
            measured.append((name, value, (*scales, _distance(value, truth))))
        for name, value, norms in measured:
            sizes, own, ours = map(_read, norms)
            if math.isinf(ours[0]):
                raise Rejection(f"{name} holds {int(value.isnan().sum())} NaN (unwritten?) or a wrong infinity")
            # Values below these may be flushed to zero.
            tiny = 2.0**-24 if value.dtype == torch.float16 else 1e-30
            absolute = (tiny, tiny * math.sqrt(value.numel()))
            for index, kind in enumerate(("worst-element", "L2")):
                floor = _floor(value.dtype, self._input_dtype, self._operands, sizes)[index]
                torchs = own[index] if math.isfinite(own[index]) else 0.0
                if ours[index] > (bound := max(self._slacks[index] * torchs, floor, absolute[index])):
                    raise Rejection(f"{name} has {kind} error {ours[index]:.3g}, above the bound of {bound:.3g}")
            relative = [error / max(size, tiny) for error, size in zip(ours + own, sizes + sizes, strict=True)]
            errors[name] = [float(f"{error:.2g}") for error in relative]
        return errors
