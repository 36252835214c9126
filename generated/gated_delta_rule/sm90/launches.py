"""The launches of the delta rule's CUDA kernels for Hopper, as common.cuh takes them."""

from typing import Any

import torch
from torch import Tensor

from generated._shared.heads.tma import panels, readable
from generated._shared.recurrent.sequences import sequence_slots
from generated.gated_delta_rule.portable.chunks import FACTORS, Prepared
from generated.gated_delta_rule.portable.scan import LEAST_SEGMENT
from generated.gated_delta_rule.portable.tiles import CHUNK, KEYS, VALUES
from justgoal_kernels.launch import CudaFile, cdiv, scratch, target

# Shared memory, after the headers' structs, whose static asserts check these sums.
WALK_STAGES, WALK_SOLVED = 4, 3  # as in walk.cuh
SQUARE_BYTES = CHUNK.value * 64 * 2
KEYS_BYTES = CHUNK.value * KEYS.value * 2
PER_TOKEN_BYTES = CHUNK.value * 4
FACTORS_BYTES = FACTORS.value * PER_TOKEN_BYTES
DECAYS_BYTES = (1 + CHUNK.value) * 68 * 4 + 16
BARRIER_BYTES = 8


def _aligned(size: int) -> int:
    """A struct that holds tiles is a multiple of their alignment."""
    return cdiv(size, 1024) * 1024


def _prepare_bytes(channels: bool) -> int:
    """Of `PrepareShared`."""
    own = 3 * SQUARE_BYTES + DECAYS_BYTES + 3 * PER_TOKEN_BYTES if channels else FACTORS_BYTES
    return _aligned(2 * KEYS_BYTES + own + BARRIER_BYTES)


def _walk_bytes() -> int:
    """Of `WalkShared`."""
    stage = 2 * KEYS_BYTES + SQUARE_BYTES + FACTORS_BYTES + 3 * BARRIER_BYTES
    return _aligned(WALK_STAGES * stage + WALK_SOLVED * 2 * SQUARE_BYTES)


def _gradients_bytes() -> int:
    """Of `GradientShared`, with a decay per channel."""
    value_stage = 3 * SQUARE_BYTES + 2 * KEYS_BYTES
    operands = 2 * value_stage + 2 * KEYS_BYTES + 4 * SQUARE_BYTES
    sums = 4 * 256 * 8 + 8 * 4  # four pairs of floats for each thread, and a float for each warp
    return _aligned(operands + 2 * DECAYS_BYTES + FACTORS_BYTES + PER_TOKEN_BYTES + sums + 3 * BARRIER_BYTES)


ALL_BYTES = max(_walk_bytes(), _gradients_bytes())


def token_panels(tensor: Tensor) -> Any:
    """The `TensorMap` for chunks of a [B, S, H, D] tensor."""
    return panels(readable(tensor.transpose(1, 2)), CHUNK.value)


class HopperDelta:
    """One call's kernels, from a file that includes prepare.cuh and defines `walk`."""

    def __init__(
        self,
        file: CudaFile,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial: Tensor | None,
        offsets: Tensor | None,
        scale: float,
        normalise: bool,
    ) -> None:
        self.slots, self.sequences = sequence_slots(q, offsets, CHUNK.value)
        self.heads, self.group, self.blocks = v.shape[2], v.shape[2] // q.shape[2], cdiv(v.shape[3], VALUES.value)
        self.file, self.inputs, self.channels = file, (q, k, g, beta), g.ndim == 4
        self.maps = (token_panels(q), token_panels(k))
        self.sizes = (*self.sequences, self.heads, self.group, q.shape[3], v.shape[3], int(normalise), scale)
        self.macros: dict[str, Any] = dict(
            T=q.dtype,
            GATE=g.dtype,
            BETA=beta.dtype,
            STATE=torch.float32 if initial is None else initial.dtype,
            OFFSET=torch.int32 if offsets is None else offsets.dtype,
            CHANNELS=self.channels,
            PREPARE_BYTES=_prepare_bytes(self.channels),
            ALL_BYTES=ALL_BYTES,
        )

    def run(self, name: str, programs: int, threads: int, *args: Any, shared: int = ALL_BYTES, **options: Any) -> None:
        arguments = (*self.maps, *args, *self.sizes)
        self.file.run(name, programs, *arguments, threads=threads, shared=shared, **options, **self.macros)

    def new_factors(self) -> Tensor:
        return scratch(self.slots * self.heads, FACTORS.value, CHUNK.value)

    def walkers(self, directions: int) -> int:
        return directions * self.sequences[1] * self.heads * self.blocks

    def walks_whole(self, directions: int) -> bool:
        """Whether `walk` serves the call. The scans of portable/scan.py are faster with three segments or more."""
        most = self.sequences[2] // (LEAST_SEGMENT * CHUNK.value)
        return not self.channels and min(target().sm_count // self.walkers(directions), most) < 3

    def walk(self, directions: int, *args: Any, overlap: bool = False) -> None:
        self.run("walk", self.walkers(directions), 512, *args, overlap=overlap)

    def prepare(self) -> Prepared:
        """Stands for `prepare_chunks`. The scans ask of the masks only whether there are any."""
        (q, k, g, beta), count, size = self.inputs, self.slots * self.heads, CHUNK.value
        squares = [scratch(count, size, size, dtype=dtype) for dtype in (q.dtype, torch.float16)]
        tokens = tuple(scratch(*g.shape, dtype=q.dtype) for _ in range(3)) if self.channels else (q, k, k)
        factors = self.new_factors()
        self.run("prepare", count, 128, g, beta, *squares, factors, *tokens, shared=self.macros["PREPARE_BYTES"])
        masks = (None,) if self.channels else None
        return Prepared((*self.sequences, self.heads), squares[0], squares[1], factors, masks, tokens)
