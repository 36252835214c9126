"""Attention forward for head dimensions of at most 128, with the heads of a group packed into the same tasks.

One block stays on each SM and takes tasks from a counter, longest first. A task gives each of two consumer warpgroups
64 queries of one head. Where it can it takes two heads of a group at the same rows, so that the mask's edge is followed
in steps of 64. K and V stream from the end of the span that the queries see down to its start, and Q stays in
registers. The consumers take turns on the tensor cores, and a task's last PV GEMM shares a turn with the next task's
first QK GEMM.

The online softmax seldom needs a row's maximum. Weights are relative to the largest of the row's first few scores. Only
when their sum shows that one may have grown too large does a warp find the maximum, rescale its output and recompute
the step's exponentials.
"""

from typing import Any

import torch
from torch import Tensor

from generated._shared.attention.kernel_forward import AttentionForward
from generated._shared.common.arithmetic import LOG2E
from generated._shared.heads.tma import panels, readable, writable
from generated._shared.hopper_attention.arguments import mask_fields, query_sections
from generated._shared.hopper_attention.reset import flag_and_counter
from justgoal_kernels.launch import CudaFile, cdiv, target

CUDA = CudaFile(__file__)

# As in the .cu file.
PADDED, BLOCK_M, WARP_M, BLOCK_N, CONSUMERS = 128, 64, 16, 128, 2
STAGES = 5  # each holds a tile of K or one of V. With 4, the timed cases take 8% to 10% longer.
SHARED_BYTES = 2 * PADDED * (STAGES * BLOCK_N + 2 * CONSUMERS * BLOCK_M) + 1024  # `Shared`


def run_pack_gqa(call: AttentionForward) -> Tensor | None:
    """It takes no softcap. Returns the NaN flag."""
    batch, heads, length, dim = call.query.shape
    _, key_heads, key_length, value_dim = call.value.shape
    group = heads // key_heads
    band = group if group % CONSUMERS else group // CONSUMERS  # the fewest tasks that cover some rows for a group
    bands = cdiv(group * cdiv(length, BLOCK_M), CONSUMERS * band)
    sections = [each // group * band for each in query_sections(call.query, call.key, call.value)]
    query, key, value = (readable(each) for each in (call.query, call.key, call.value))
    packed = len(call.spans) == 1
    defines: dict[str, Any] = {
        "T": query.dtype,
        "SINK": torch.float32 if call.sinks is None else call.sinks.dtype,
        "WIDTH": 16 * cdiv(dim, 16),
        "VALUE_WIDTH": 16 * cdiv(value_dim, 16),
        "STAGES": STAGES,
        "SHARED_BYTES": SHARED_BYTES,
        "SINKS": call.sinks is not None,
        "TABLE": packed,
    }
    nan_flag, counter = flag_and_counter(CUDA, defines, packed, queued=True)
    with writable(call.output) as (result, *strides, columns):
        CUDA.run(
            "attention_forward_pack_gqa",
            min(batch * key_heads * band * bands, target().sm_count),
            panels(query, BLOCK_M),
            panels(key, BLOCK_N),
            panels(value, BLOCK_N),
            panels(result.as_strided((batch, heads, length, columns), (*strides, 1)), WARP_M),
            *mask_fields(call.spans),
            length,
            key_length,
            key_heads,
            group,
            band,
            call.scale * LOG2E.value,
            call.sinks,
            call.lse,
            nan_flag,
            counter,
            batch,
            bands,
            *sections,
            threads=128 * (CONSUMERS + 1),
            shared=SHARED_BYTES,
            overlap=True,
            **defines,
        )
    return nan_flag
