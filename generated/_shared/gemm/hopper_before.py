"""Launches the CUDA kernels on mainloop.cuh. A kernel's `.cu` file includes the headers that hold them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from generated._shared.gemm.gates import Gating, Routes
from justgoal_kernels.launch import CudaFile, cdiv, run_triton, scratch, target, tiles

BLOCK_M, BLOCK_N, BLOCK_K = 128, 256, 64
BARRIER_BYTES = 1024  # after each group of buffers, which are aligned to that


def _map(stored: Tensor) -> Any:
    """Of one matrix or a stack, as it lies in memory. The stride of an axis of one can be anything."""
    shape, strides = (1, *stored.shape)[-3:], (0, *stored.stride())[-3:]
    outer = [step if size > 1 else 8 for size, step in zip(shape[:2], strides, strict=False)]
    return tiles(stored.as_strided(shape, (*outer, strides[2])), (1, 64, 64))


def _k_grouped_map(stored: Tensor) -> Any:
    """Of the 64 rows from each row on. No kernel asks for those past the last."""
    whole = _map(stored)
    (_, count, width), (_, step, _) = whole.view.shape, whole.view.stride
    return whole._replace(view=whole.view._replace(shape=(count, 64, width), stride=(step, step, 1)))


def _is_mn_major(matrices: Tensor) -> bool:
    return matrices.stride(-1) != 1


def _as_stored(matrices: Tensor) -> Tensor:
    return matrices.mT if _is_mn_major(matrices) else matrices


def suits_hopper_gemm(*operands: Tensor) -> bool:
    """Whether each is in half precision, and is K-major or MN-major with rows of whole 16-byte chunks."""
    return all(
        each.itemsize == 2 and _as_stored(each).shape[-1] % 8 == 0 and _map(_as_stored(each)) for each in operands
    )


@triton.jit
def _group_sizes(ends, groups, count):
    inside = groups < count
    return tl.load(ends + groups, inside, 0) - tl.load(ends + groups - 1, inside & (groups > 0), 0)


@triton.jit(do_not_specialize=["count"])
def _order_groups(ends, order, count, BLOCK: tl.constexpr):
    """The largest first."""
    groups = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    sizes, ahead = _group_sizes(ends, groups, count), tl.zeros((BLOCK, 128), tl.int32)
    for first in range(0, count, 128):
        others = first + tl.arange(0, 128)[None, :]
        theirs = _group_sizes(ends, others, count)
        ahead += (others < count) & ((theirs > sizes) | ((theirs == sizes) & (others < groups)))
    tl.store(order + tl.sum(ahead, 1, keep_dims=True), groups, groups < count)


def _shared_bytes(epilogue_warps: bool, tma_output: bool) -> int:
    """`GemmShared`, and the `StagingBuffer` of epilogue_warps.cuh or the half as wide one of epilogue_tma.cuh."""
    stage, staging = 2 * (BLOCK_M + BLOCK_N) * BLOCK_K, 2 * BLOCK_M * BLOCK_N
    if epilogue_warps:
        return 3 * stage + staging + 2 * BARRIER_BYTES
    return 4 * stage + BARRIER_BYTES + (staging // 2 if tma_output else 0)


class HopperGemm(NamedTuple):
    kernels: CudaFile
    cluster: int

    def run(
        self,
        name: str,
        a: Tensor,
        table: Tensor | None,
        bs: list[Tensor],
        *args: Any,
        tma_output: Tensor | None = None,
        k_grouped: bool = False,
        epilogue_warps: bool = False,
        **macros: Any,
    ) -> None:
        """a @ b.mT for each of `bs`, with a's rows in memory named by `table`, if any.

        `tma_output` is for epilogue_tma.cuh, and `epilogue_warps` for epilogue_warps.cuh.
        """
        stored, map_of = _as_stored(a), _k_grouped_map if k_grouped else _map
        a_arguments = [map_of(stored)] if table is None else [stored, stored.stride(0), table, stored.shape[1]]
        maps = [map_of(_as_stored(b)) for b in bs] + ([] if tma_output is None else [_map(_as_stored(tma_output))])
        macros = {"PAIRED": 0, name.upper(): 1} | {key: value for key, value in macros.items() if value is not None}
        warps = 0
        if epilogue_warps:
            warps = 3 if table is None else 4
        shared = _shared_bytes(epilogue_warps, tma_output is not None)
        self.kernels.run(
            name,
            target().sm_count // self.cluster * self.cluster,
            *a_arguments,
            *maps,
            *args,
            threads=512 if warps == 4 else 384,
            shared=shared,
            ELEMENT=a.dtype,
            CLUSTER=self.cluster,
            A_MN_MAJOR=_is_mn_major(a),
            B_MN_MAJOR=_is_mn_major(bs[0]),
            GATHER=table is not None,
            EPILOGUE_WARPS=warps,
            **macros,
        )

    def m_grouped(
        self, a: Tensor, b: Tensor, out: Tensor, ends: Tensor, bias: Tensor | None = None, places: Tensor | None = None
    ) -> None:
        """As `m_grouped_gemm`, for `a` and `out` with adjacent columns."""
        arguments = (out, bias, places, ends, len(ends), *a.shape, out.shape[1])
        macros = {"OFFSET": ends.dtype, "BIAS": _dtype(bias), "SCATTER": places is not None}
        self.run("m_grouped_gemm", a, None, [b.mT], *arguments, epilogue_warps=True, **macros)

    def k_grouped(self, a: Tensor, b: Tensor, out: Tensor, ends: Tensor, table: Tensor | None = None) -> None:
        """out[group] = a[rows].T @ b[rows], or with a table a[table[rows]], for operands with adjacent columns."""
        order = scratch(len(ends), dtype=torch.int32)
        run_triton(_order_groups, cdiv(len(ends), 8), ends, order, len(ends), BLOCK=8)
        self.run(
            "k_grouped_gemm",
            a.T,
            table,
            [b.T],
            ends,
            order,
            len(ends),
            len(b),
            *out.shape[1:],
            tma_output=out,
            k_grouped=True,
            OFFSET=ends.dtype,
            TRANSPOSED=_is_mn_major(out),
        )

    def gate_forward(
        self,
        input: Tensor,
        weights: list[Tensor],
        saved: list[Tensor],
        hidden: Tensor,
        gate: Gating,
        routes: Routes | None = None,
        bias: Tensor | None = None,
    ) -> None:
        """`weights` and `saved` are the gate's and the up values', or twice the same if they are interleaved."""
        ends, pairs, tokens = routes or (None, None, None)
        sizes = (1 if ends is None else len(ends), len(hidden), input.shape[1], hidden.shape[1], saved[0].stride(0))
        self.run(
            "gate_forward",
            input,
            tokens,
            weights,
            *saved,
            hidden,
            bias,
            pairs,
            ends,
            *sizes,
            gate.alpha,
            gate.limit,
            ACTIVATION=gate.activation,
            INTERLEAVED=gate.interleaved,
            PAIRED=not gate.interleaved,
            BIAS=_dtype(bias),
            SORTED=pairs is not None,
            epilogue_warps=True,
        )

    def gate_backward(
        self,
        grad: Tensor,
        down: Tensor,
        saved: list[Tensor],
        gradients: list[Any],
        hidden: Tensor | None,
        gate: Gating,
        routes: Routes | None = None,
        weights: Tensor | None = None,
        shares: Tensor | None = None,
    ) -> None:
        """`gradients` are those of `saved`, with its strides. `routes` and `weights` come together."""
        ends, pairs, tokens = routes or (None, None, None)
        sizes = (1 if ends is None else len(ends), len(saved[0]), *down.shape[-2:], saved[0].stride(0))
        self.run(
            "gate_backward",
            grad,
            tokens,
            [down.mT],
            *saved,
            *gradients,
            hidden,
            weights,
            shares,
            pairs,
            ends,
            *sizes,
            gate.alpha,
            gate.limit,
            ACTIVATION=gate.activation,
            INTERLEAVED=gate.interleaved,
            WEIGHT=_dtype(weights) or grad.dtype,
            SORTED=pairs is not None,
            epilogue_warps=True,
        )


def _dtype(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.dtype
