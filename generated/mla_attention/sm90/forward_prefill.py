"""Causal attention of many queries, by one warpgroup for scores and two for values.

A sequence's tokens and heads form one axis of rows. A block keeps 64 rows of queries in registers, which leaves shared
memory for three tiles of 64 keys. A first kernel checks the inputs and sorts the spans of rows by cost, and resident
blocks take them in turns. In a long call, spare blocks share out the turns of those that found no free SM. If a page is
not made of whole tiles, the first kernel also gathers each sequence's keys, so that TMA can multicast them to pairs of
blocks. Where that does not pay or fit, the blocks copy by cp.async.

The smallest calls take one kernel instead, in which a block has 16 or 32 rows and multiplies by mma.sync.

Every kernel is launched with PDL, since the runtime's check of the offsets precedes the first.
"""

from typing import Any

from torch import Tensor, bfloat16, float16, int32

from generated.mla_attention.sm90.three_groups import LOG2E, MAX_ITEMS, SHARED, THREADS, by_map, by_pointer
from justgoal_kernels.launch import CudaFile, cdiv, scratch, target

GATHER = 1
MULTICAST = 1
AHEAD = 2
EAGER = 1
LEAD = 4
SPREAD = 1
MOST_GATHERED_KEYS = 2**17
ROWS_THAT_REPAY_GATHERING = 1024  # for each sequence
SPANS_THAT_REPAY_SPARES = 8  # for each cluster

KERNELS = CudaFile(__file__)


def supports(q_nope: Tensor, cu_seq_q: Tensor | None) -> str | None:
    if cu_seq_q is None:
        return "needs cu_seq_q"
    return None if q_nope.dtype in (bfloat16, float16) else "needs half precision"


def _query_maps(*queries: Tensor) -> list[Any] | None:
    """Maps with tokens and heads as one axis, or None if the strides allow none."""
    tokens, heads, _ = queries[0].shape
    if heads > 1 and any(query.stride(0) != heads * query.stride(1) for query in queries):
        return None
    return by_map(*(query.view(1, tokens * heads, query.shape[2]) for query in queries))


def launch(
    q_nope: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seq_q: Tensor,
    max_q: int,
    scale: float,
    output: Tensor,
    lse: Tensor,
) -> None:
    tokens, heads, _ = q_nope.shape
    pages, page_size, _ = latent_cache.shape
    batch, max_pages = block_table.shape
    capacity = min(max_pages * page_size, 2**31 - 1)
    padded = cdiv(capacity, 64) * 64
    sm_count = target().sm_count
    longest = max(min(max_q, tokens), 1) * heads
    tensors = (q_nope, q_rope, latent_cache, rope_cache)
    common: dict[str, Any] = {"ELEMENT": q_nope.dtype, "HEADS": heads}

    if batch * cdiv(longest, 32) <= sm_count:
        # With blocks to spare, the rows that see the most keys go 16 to a block.
        units = cdiv(longest, 16)
        each = min(units, sm_count // batch) if SPREAD or batch * units <= sm_count else cdiv(units, 2)
        KERNELS.run(
            "attend_few",
            (each, batch),
            *by_pointer(*tensors),
            *(block_table, seq_lens, cu_seq_q, output, lse),
            *(tokens, max_pages, pages, capacity, 2 * each - units, scale * LOG2E),
            threads=THREADS,
            shared=SHARED,
            overlap=True,
            **common,
            PAGE=page_size,
            FEW=1,
            SPLITS=1,
            RING=5,
            MOST_ROWS=32,
            SHARED_BYTES=SHARED,
        )
        return

    query_maps = _query_maps(q_nope, q_rope)
    key_maps, gathered = None, None
    if query_maps and page_size % 64 == 0:
        key_maps = by_map(latent_cache, rope_cache)
    elif query_maps and GATHER:
        if batch * padded <= MOST_GATHERED_KEYS and tokens * heads >= ROWS_THAT_REPAY_GATHERING * batch:
            keys = scratch(batch, padded, 576, dtype=q_nope.dtype)
            key_maps = by_map(keys[:, :, :512], keys[:, :, 512:])
            gathered = keys if key_maps else None
    cluster = 2 if key_maps and MULTICAST else 1
    defines: dict[str, Any] = {
        **common,
        "FEW": 0,
        "CACHE_PAGE": page_size,
        "PAGE": page_size if gathered is None else 0,
        "CAUSAL": 1,
        "USE_TMA": int(key_maps is not None),
        "CLUSTER": cluster,
        "AHEAD": AHEAD,
        "EAGER": EAGER,
        "LEAD": LEAD,
        "POSITIVE": int(scale > 1e-30),
    }

    spans = tokens * heads // (64 * cluster) + batch  # at most
    resident = sm_count // cluster
    lists = cdiv(spans, MAX_ITEMS * resident) * resident
    clusters = 2 * lists if spans >= SPANS_THAT_REPAY_SPARES * resident else lists
    order, tally = scratch(spans, 2, dtype=int32), scratch(3 + clusters, dtype=int32)
    chunks = 1 if gathered is None else min(padded // 32, cdiv(8 * sm_count, batch))
    KERNELS.run(
        "prepare",
        batch * (1 + chunks),
        *by_pointer(latent_cache, rope_cache),
        *(block_table, seq_lens, cu_seq_q, gathered, order, tally),
        *(batch, max_pages, pages, capacity, min(padded, 2**31 - 1), chunks),
        threads=256,
        overlap=True,
        **defines,
        PREPARE=1,
    )
    blocks = clusters * cluster
    KERNELS.run(
        "attend_rows",
        blocks,
        *(query_maps + key_maps if query_maps and key_maps else by_pointer(*tensors)),
        *(block_table, seq_lens, cu_seq_q, output, lse, order, tally, scratch(blocks, MAX_ITEMS, 8, dtype=int32)),
        *(lists, batch, tokens, max_pages, pages, capacity, scale * LOG2E),
        threads=THREADS,
        shared=SHARED,
        overlap=True,
        **defines,
        PREPARE=0,
    )
