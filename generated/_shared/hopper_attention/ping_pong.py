"""Hopper's attention forward up to 256 channels and with no attn_mask, by an online softmax.

One block stays on each SM and takes tiles of queries, longest first. One warp loads through TMA, and two or three
warpgroups of 64 queries take turns on the tensor cores. Each starts a tile's scores together with the values' GEMM
of the tile before, also across tasks, and computes its softmax during the others' turns. A row's maximum is only
renewed when its weights grow large. Key tiles are counted from the end of the span that the queries see, so nothing
past it is read, and only tiles on its edges are masked.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from generated._shared.attention.kernel_forward import AttentionForward
from generated._shared.common.arithmetic import LOG2E
from generated._shared.heads.tma import panels, readable, writable
from generated._shared.hopper_attention.arguments import dropout_fields, mask_fields, panel_width, query_sections
from generated._shared.hopper_attention.reset import flag_and_counter
from justgoal_kernels.launch import CudaFile, cdiv, target

CUDA = CudaFile(__file__)


class Config(NamedTuple):
    consumers: int  # warpgroups, of 64 queries each
    block_n: int  # keys per step
    stages: int  # of the KV pipelines
    query_stages: int


def run_ping_pong(call: AttentionForward, config: Config, are_even: bool) -> Tensor | None:
    """`are_even` says that the tasks are short and of about one length. Returns the NaN flag."""
    query, key, value, sinks = call.query, call.key, call.value, call.sinks
    (batch, heads, length, _), (_, key_heads, key_length, _) = query.shape, key.shape
    width, value_width = panel_width(query), panel_width(value)
    consumers, keys, stages, query_stages = config
    operands = panels(readable(query), 64 * consumers), panels(readable(key), keys), panels(readable(value), keys)
    tasks, blocks, packed = batch * heads * cdiv(length, 64 * consumers), target().sm_count, len(call.spans) == 1
    defines: dict[str, Any] = {
        "T": query.dtype,
        "SINK": torch.float32 if sinks is None else sinks.dtype,
        "WIDTH": width,
        "VALUE_WIDTH": value_width,
        "CONSUMERS": consumers,
        "BLOCK_N": keys,
        "STAGES": stages,
        "QUERY_STAGES": query_stages,
        "SOFTCAP": call.softcap > 0,
        "TABLE": packed,
        "DROPOUT": call.dropout is not None,
    }
    # With a queue, a block that waits for an SM, as beside a collective, holds up no tasks. It costs 2 us, which shows
    # only where each block has two even tasks.
    nan_flag, counter = flag_and_counter(CUDA, defines, packed, queued=tasks > (2 * blocks if are_even else blocks))
    with writable(call.output) as result:
        CUDA.run(
            "attention_forward",
            min(tasks, blocks),
            *operands,
            sinks,
            call.lse,
            *result,
            *mask_fields(call.spans),
            length,
            key_length,
            counter,
            batch,
            heads,
            heads // key_heads,
            *query_sections(query, key, value),
            (call.softcap or call.scale) * LOG2E.value,
            call.scale / (call.softcap or 1.0),
            nan_flag,
            *dropout_fields(call.dropout, holds_keys=False),
            threads=128 * (consumers + 1),
            overlap=True,
            shared=2 * (query_stages * 64 * consumers * width + stages * keys * (width + value_width)) + 1024,
            **defines,
        )
    return nan_flag
