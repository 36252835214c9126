"""Paged attention for ragged queries, by one of three kernels.

With a head dimension of 128 and pages of a multiple of 16 keys:
- For a few queries per sequence, all keys are cut into equal parts, about one per SM. A second kernel merges the
  parts of each sequence.
- For more, resident blocks take items of 192 rows (token, head) in a greedy schedule that they work out from the
  lengths, or in a long call from a counter. Three warpgroups share tiles of 128 keys, and narrow their products at
  the diagonal.

Everything else goes to a Triton kernel.
"""

import math
from typing import Any

from torch import Tensor, float32, int32

from generated._shared.gemm.tile_queue import TileCounters
from generated.paged_attention.sm90.ragged_any_shape import attend_any_shape
from justgoal_kernels.launch import CudaFile, cdiv, scratch, target, tiles

WARPS = 8  # decode, like the next two
HEADS = 1  # key heads for each block
STAGES = 2

DECODE_ROWS = 48
DECODE_BATCH = 512
DECODE_SHARED = WARPS * STAGES * 8192 + HEADS * 4096 + 2048 + 16 * DECODE_BATCH
PREFILL_SHARED = 225 * 1024
ITEM_ROWS = 192

KERNELS = CudaFile(__file__)


def _item_counter(rows: int, capacity: int, dim: int) -> Tensor | None:
    """For a prefill with several items for each SM. Full tables would make it take about 200 us or more."""
    return TileCounters(rows * capacity * dim // 4).take() if rows >= 2 * ITEM_ROWS * target().sm_count else None


def supports(query: Tensor) -> str | None:
    return None if query.shape[2] <= 512 else "the head dimension is above 512"


def launch(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    cu_seq_q: Tensor | None, sinks: Tensor | None, max_q: int, scale: float, left: int, softcap: float,
    output: Tensor, lse: Tensor,
) -> None:  # fmt: skip
    tokens, heads, dim = query.shape
    pages, page_size, kv_heads, _ = key_cache.shape
    batch, max_pages = block_table.shape
    group, capacity, sm_count = heads // kv_heads, max_pages * page_size, target().sm_count
    fits = capacity < 2**30 and tokens * heads < 2**30 and kv_heads <= 1024

    if cu_seq_q is not None and dim == 128 and page_size % 16 == 0 and scale > 1e-20 and softcap >= 0 and fits:
        window = 0 <= left < capacity
        factors = (softcap or scale) * math.log2(math.e), scale / softcap if softcap else 0.0
        sizes = kv_heads, pages, page_size, max_pages, left if window else 0
        defines: dict[str, Any] = {
            "ELEMENT": query.dtype,
            "SINK": float32 if sinks is None else sinks.dtype,
            "SINKS": int(sinks is not None),
            "GROUP": group,
            "WINDOW": int(window),
            "CAPPED": int(softcap != 0),
        }
        rows = max(min(max_q, tokens), 1) * group

        if rows <= DECODE_ROWS and batch <= DECODE_BATCH and batch * capacity < 2**33:
            strips = kv_heads * cdiv(rows, 16)
            block_heads = math.gcd(kv_heads, HEADS)
            parts = max(sm_count * block_heads // strips, 1)
            partial, softmax = scratch(parts + batch, strips, 16, dim), scratch(parts + batch, strips, 16, 2)
            spans = scratch(batch, 4, dtype=int32)
            options = {"PREFILL": 0, "WARPS": WARPS, "HEADS": block_heads, "STAGES": STAGES, **defines}
            options |= {"MAX_BATCH": DECODE_BATCH, "SHARED_BYTES": DECODE_SHARED}
            KERNELS.run(
                "decode", (strips // block_heads, parts),
                query, key_cache, value_cache, block_table, seq_lens, cu_seq_q, partial, softmax, spans,
                *query.stride()[:2], *key_cache.stride()[:3], *value_cache.stride()[:3], batch, *sizes, *factors,
                threads=32 * WARPS, shared=DECODE_SHARED, **options,
            )  # fmt: skip
            KERNELS.run(
                "merge", (batch, strips), partial, softmax, spans, sinks, output, lse, tokens, kv_heads,
                threads=256, overlap=True, **options,
            )  # fmt: skip
            return

        if group <= 64:
            maps = [tiles(query, (64 // group, group, 64))]
            maps += [tiles(cache, (1, 16, 1, 64)) for cache in (key_cache, value_cache)]
            if all(tensor_map is not None for tensor_map in maps):
                team = math.gcd(kv_heads, sm_count, 4)
                teams = min(sm_count // team, 255)
                faults = scratch(teams * team, 2, dtype=int32)
                counter = _item_counter(tokens * heads, capacity, dim)
                options = {"PREFILL": 1, "QUEUED": int(counter is not None), "TEAM": team, "TEAMS": teams, **defines}
                options |= {"SHARED_BYTES": PREFILL_SHARED}
                KERNELS.run(
                    "prefill", teams * team,
                    *maps, value_cache, block_table, seq_lens, cu_seq_q, sinks, output, lse, faults, counter,
                    *value_cache.stride()[:3], batch, tokens, *sizes, *factors,
                    threads=512, shared=PREFILL_SHARED, **options,
                )  # fmt: skip
                KERNELS.run("report", 1, faults, threads=teams * team, overlap=True, **options)
                return

    attend_any_shape(
        query, key_cache, value_cache, block_table, seq_lens, cu_seq_q, sinks, max_q, scale, left, softcap, output, lse
    )
