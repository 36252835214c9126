"""Attention forward for Hopper, with an online softmax.

One block stays on each SM and takes tiles of queries, longest first. One warp loads through TMA, and two or three
warpgroups of 64 queries take turns on the tensor cores. Each starts a tile's scores together with the values' product
of the tile before, also across tasks, and computes its softmax during the others' turns. A row's maximum is only
renewed when its weights grow large. Key tiles are counted from the end of the span that the queries see, so nothing
past it is read, and only tiles on its edges are masked.
"""

import torch
from torch import Tensor

from justgoal_kernels.launch import CudaFile, cdiv, scratch, target
from justgoal_kernels.triton_lib import (
    LOG2E,
    mask_fields,
    panel_width,
    panels,
    query_sections,
    readable,
    row_spans,
    writable,
)

CUDA = CudaFile(__file__)

# Warpgroups, keys per step, stages and query buffers, by the wider tile.
TILES = {64: (3, 128, 3, 2), 128: (2, 128, 2, 2), 192: (2, 128, 2, 1), 256: (2, 80, 2, 1)}
NARROW = (2, 128, 4, 2)  # for 64 columns and a short window, most of which a taller tile would waste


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
    groups, keys, stages, held = NARROW if widest == 64 and 0 <= left < 512 else TILES[widest]
    tasks, blocks = batch * heads * cdiv(length, 64 * groups), target().sm_count
    operands = panels(readable(query), 64 * groups), panels(readable(key), keys), panels(readable(value), keys)
    spans = row_spans(length, key_length, left, right, bottom_right, document_ids, cu_seq_q, cu_seq_k)
    defines = {
        "T": query.dtype, "SINK": torch.float32 if sinks is None else sinks.dtype, "WIDTH": width,
        "VALUE_WIDTH": value_width, "GROUPS": groups, "KEYS": keys, "STAGES": stages, "HELD": held,
        "SOFTCAP": softcap > 0, "TABLE": len(spans) == 1,
    }  # fmt: skip
    counter = None
    if tasks > blocks and (len(spans) == 1 or (left < 0) != (right < 0)):  # many tasks, of unequal lengths
        counter = scratch(1, dtype=torch.int32)
        CUDA.run("attention_reset", 1, counter, threads=1, **defines)
    with writable(output) as result:
        CUDA.run(
            "attention_forward", min(tasks, blocks), *operands, sinks, lse, *result,
            *mask_fields(spans), length, key_length,
            counter, batch, heads, heads // key_heads, *query_sections(query, key, value),
            (softcap or scale) * LOG2E.value, scale / (softcap or 1.0),
            threads=128 * (groups + 1), overlap=True,
            shared=2 * (held * 64 * groups * width + stages * keys * (width + value_width)) + 1024, **defines,
        )  # fmt: skip
