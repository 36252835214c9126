"""The helpers with which a generated kernel describes its launches.

`supports` and `launch` run once per call signature, on meta tensors. These helpers record what `launch` asks for, and
the runtime replays that for every call with the same shapes, strides, dtypes and options.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .runtime.compilers.cuda_backend import CudaProgram, CudaSource
from .runtime.errors import KernelError
from .runtime.plans.plan import Tiles
from .runtime.plans.target import Target
from .runtime.plans.trace import current, signature_of

__all__ = ["CudaFile", "cdiv", "matmul", "next_power_of_2", "run_triton", "scratch", "target", "tiles"]

_TRITON_OPTIONS = ("num_warps", "num_stages", "maxnreg", "launch_pdl", "debug")
_MAX_GRID = (2**31 - 1, 65535, 65535)


def cdiv(a: int, b: int) -> int:
    """a / b, rounded up."""
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def target() -> Target:
    """The GPU: `.capability` (90 for sm_90), `.sm_count`, and `.shared_memory` in bytes per block."""
    return current().target


def scratch(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A contiguous work buffer that lives for one call. It starts out holding garbage."""
    return current().scratch(shape, dtype)


def tiles(tensor: Tensor, block: Sequence[int]) -> Tiles | None:
    """A tensor descriptor (TMA) with this block shape, or None if the GPU or the strides allow none.

    A CUDA kernel gets it as a `TensorMap`, swizzled if a block's rows are 32, 64 or 128 bytes of halves or FP8.
    """
    *outer, inner = tensor.stride()
    strides_fit = inner == 1 and all(step > 0 and step * tensor.itemsize % 16 == 0 for step in outer)
    if target().capability < 90 or not strides_fit or tensor.storage_offset() * tensor.itemsize % 16:
        return None
    return Tiles(current().view(tensor), tuple(block))


def matmul(a: Tensor, b: Tensor, out: Tensor, accumulate: bool = False) -> None:
    """out = a @ b, or out += a @ b, by cuBLAS, if the op allows that. `out` has the operands' dtype or float32."""
    current().product(a, b, out, accumulate)


def run_triton(function: Any, grid: int | Sequence[int], *args: Any, **kwargs: Any) -> None:
    """Launches a `@triton.jit` function, as `function[grid](*args, **kwargs)` would.

    Arguments are tensors, `tiles()`, None, integers, floats and tuples of these. The options are `num_warps`,
    `num_stages`, `maxnreg`, `launch_pdl`, and `debug`, which turns `tl.device_assert` on. A variant is compiled for
    each pattern of integers that are multiples of 8, so name lengths in `do_not_specialize`. The value 1 is not
    specialised. Integers have 32 bits unless they need 64 or are annotated `tl.int64`.
    """
    from .runtime.compilers.triton_backend import TritonProgram

    options = {name: kwargs.pop(name) for name in _TRITON_OPTIONS if name in kwargs}
    bound = signature_of(function.fn).bind(*args, **kwargs)
    bound.apply_defaults()
    values = {name: _argument(value) for name, value in bound.arguments.items()}
    current().steps.append(TritonProgram(function, _grid(grid), values, options, target().capability))


class CudaFile:
    """`CudaFile(__file__)` is the `.cu` file of the same name: device code only, with `extern "C"` kernels."""

    def __init__(self, python_file: str) -> None:
        self._source = CudaSource(Path(python_file).with_suffix(".cu"))

    def run(
        self,
        name: str,
        grid: int | Sequence[int],
        *args: Any,
        threads: int,
        shared: int = 0,
        overlap: bool = False,
        **defines: int | torch.dtype,
    ) -> None:
        """Launches the kernel `name`, with `shared` bytes of dynamic shared memory.

        Tensors and None arrive as pointers, integers as `i64` (or `int`), floats as `float`. `defines` become macros,
        and dtypes their types in prelude.cuh. The macros reach the headers too, which use names such as `T` and `N`.
        Clusters are declared with `__cluster_dims__`. With `overlap` the kernel may start before the previous one
        ends, and must call `wait_for_previous_kernel()` before it touches global memory.
        """
        values = [_argument(value) for value in args]
        current().steps.append(
            CudaProgram(self._source, name, _grid(grid), values, threads, shared, overlap, defines, target().capability)
        )


def _argument(value: Any) -> Any:
    if isinstance(value, Tensor):
        return current().view(value)
    if isinstance(value, tuple | list) and not isinstance(value, Tiles):
        return tuple(map(_argument, value))
    return value


def _grid(grid: int | Sequence[int]) -> tuple[int, ...]:
    sizes = (grid,) if isinstance(grid, int) else tuple(grid)
    if len(sizes) > 3 or not all(0 < size <= most for size, most in zip(sizes, _MAX_GRID, strict=False)):
        raise KernelError(f"the grid {sizes} is outside CUDA's limits of {_MAX_GRID}")
    return (*sizes, 1, 1)[:3]
