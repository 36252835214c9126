"""Launches the kernels that quantise activations and gradients, a tile of 128 x 128 at a time."""

from torch import Tensor

from generated._shared.fp8.operands import Blocked, Groups
from generated._shared.fp8.weights import Together
from justgoal_kernels.launch import CudaFile, cdiv

GATHERED_RUN = 4  # tiles that share a search for their group

kernels = CudaFile(__file__)


def quantising_bytes(staged: bool) -> int:
    """The shared memory of `Quantising` in activations.cuh."""
    return 4 * 2 * (16 * 132 + 128) + 128 * (128 if staged else 1)


def quantise(
    source: Tensor,
    rows: Blocked,
    columns: Blocked,
    groups: Groups,
    together: Together,
    gather: Tensor | None = None,
    fills: bool = False,
) -> None:
    """Fills the copies that are wanted. With `fills`, the blocks of `columns` that no group uses get zeros."""
    if rows.data is None and columns.data is None:
        return
    if columns.data is None and groups.ends is not None:  # a row is the same in any group
        groups = Groups(groups.rows, groups.ends[-1:])
    width, run = source.shape[1], 1 if gather is None else GATHERED_RUN
    staged = gather is not None and columns.data is not None
    kernels.run(
        "fp8_activations",
        groups.blocks * cdiv(width, 128 * run),
        *(source, source.stride(0), gather, width, run, *groups.arguments()),
        *(*rows.arguments(), *columns.arguments(), fills and columns.data is not None, together.join()),
        threads=256,
        shared=quantising_bytes(staged),
        overlap=True,
        ELEMENT=source.dtype,
        STAGES_COLUMNS=staged,
    )
