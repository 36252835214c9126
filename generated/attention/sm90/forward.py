"""Attention forward for Hopper, with an online softmax.

One block stays on each SM and takes tiles of queries, longest first. One warp loads through TMA, and two or three
warpgroups of 64 queries take turns on the tensor cores. Each starts a tile's scores together with the values' GEMM
of the tile before, also across tasks, and computes its softmax during the others' turns. A row's maximum is only
renewed when its weights grow large. Key tiles are counted from the end of the span that the queries see, so nothing
past it is read, and only tiles on its edges are masked. With packed documents a Triton kernel follows, which recomputes
the tiles that another document's NaN has reached.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from generated._shared.common.arithmetic import LOG2E
from generated._shared.heads.tma import panels, readable, writable
from generated.attention.portable.kernel_forward import AttentionForward
from generated.attention.portable.repair import new_nan_flag
from generated.attention.portable.tiles import row_spans
from generated.attention.sm90.arguments import mask_fields, panel_width, query_sections
from justgoal_kernels.launch import CudaFile, cdiv, scratch, target

CUDA = CudaFile(__file__)


class Config(NamedTuple):
    consumers: int  # warpgroups, of 64 queries each
    block_n: int  # keys per step
    stages: int  # of the KV pipelines
    query_stages: int


# By the wider tile.
TILES = {
    64: Config(consumers=3, block_n=128, stages=3, query_stages=2),
    128: Config(consumers=2, block_n=128, stages=2, query_stages=2),
    192: Config(consumers=2, block_n=128, stages=2, query_stages=1),
    256: Config(consumers=2, block_n=80, stages=2, query_stages=1),
}
NARROW = Config(
    consumers=2, block_n=128, stages=4, query_stages=2
)  # for 64 columns and a short window, most of which a taller tile would waste


def supports() -> str | None:
    return None


def launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    document_ids: Tensor | None,
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    scale: float,
    left: int,
    right: int,
    bottom_right: bool,
    softcap: float,
    output: Tensor,
    lse: Tensor,
) -> None:
    batch, heads, length, _ = query.shape
    _, key_heads, key_length, _ = key.shape
    width, value_width = panel_width(query), panel_width(value)
    widest = 256 if value_width > 128 else max(width, value_width)
    consumers, keys, stages, query_stages = NARROW if widest == 64 and 0 <= left < 512 else TILES[widest]
    tasks, blocks = batch * heads * cdiv(length, 64 * consumers), target().sm_count
    operands = panels(readable(query), 64 * consumers), panels(readable(key), keys), panels(readable(value), keys)
    nan_flag = new_nan_flag(document_ids, cu_seq_q)
    spans = row_spans(length, key_length, left, right, bottom_right, document_ids, cu_seq_q, cu_seq_k)
    defines: dict[str, Any] = {
        "T": query.dtype,
        "SINK": torch.float32 if sinks is None else sinks.dtype,
        "WIDTH": width,
        "VALUE_WIDTH": value_width,
        "CONSUMERS": consumers,
        "BLOCK_N": keys,
        "STAGES": stages,
        "QUERY_STAGES": query_stages,
        "SOFTCAP": softcap > 0,
        "TABLE": len(spans) == 1,
    }
    counter = None
    if tasks > blocks and (len(spans) == 1 or (left < 0) != (right < 0)):  # many tasks, of unequal lengths
        counter = scratch(1, dtype=torch.int32)
        CUDA.run("attention_reset", 1, counter, threads=1, **defines)
    with writable(output) as result:
        CUDA.run(
            "attention_forward",
            min(tasks, blocks),
            *operands,
            sinks,
            lse,
            *result,
            *mask_fields(spans),
            length,
            key_length,
            counter,
            batch,
            heads,
            heads // key_heads,
            *query_sections(query, key, value),
            (softcap or scale) * LOG2E.value,
            scale / (softcap or 1.0),
            nan_flag,
            threads=128 * (consumers + 1),
            overlap=True,
            shared=2 * (query_stages * 64 * consumers * width + stages * keys * (width + value_width)) + 1024,
            **defines,
        )
    AttentionForward(query, key, value, None, sinks, spans, scale, softcap, output, lse, nan_flag).repair()
