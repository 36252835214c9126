"""Latent attention over a paged cache, for one query per sequence.

A block serves 16 heads, with a ring of tiles of 32 keys in shared memory. Four warps fill it. Two groups of four
take turns at the scores, each warp over a quarter of the columns, and at the online softmax. Eight add up 64 columns
of the values each.

Small batches of bounded length take one kernel: the blocks of a cluster take turns at the tiles of a sequence, and
merge their results through each other's shared memory. Otherwise the tiles of all sequences are divided evenly, on the
device, among one block for each SM, and a second kernel merges the sequences that were cut.
"""

from typing import Any

from torch import Tensor, int32

from generated._shared.latent_decode.sizes import HEADS, PIECES, RECORD_FLOATS, STAGES, THREADS, shared_bytes
from generated._shared.paged.arguments import LOG2E, LONGEST_WHOLE, divisor, rows
from justgoal_kernels.launch import CudaFile, cdiv, scratch, target

KERNELS = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    q_nope: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    scale: float,
    output: Tensor,
    lse: Tensor,
) -> None:
    batch, heads, _ = q_nope.shape
    pages, page_size, _ = latent_cache.shape
    max_pages = block_table.shape[1]
    capacity = max_pages * page_size
    groups = cdiv(heads, HEADS)
    arguments = (
        *rows(q_nope, q_rope),
        *rows(latent_cache, rope_cache),
        *(block_table, seq_lens, *divisor(page_size), pages, max_pages, capacity),
        *(float(scale * LOG2E), output, lse, heads),
    )
    defines: dict[str, Any] = dict(ELEMENT=q_nope.dtype, STAGES=STAGES, EVICT_FIRST=1)

    sms = target().sm_count
    cluster, slices = (8, 4) if batch * groups <= 2 else (6, 1)
    if batch * groups * cluster <= sms and capacity <= LONGEST_WHOLE:
        defines.update(DIVIDED=0, CLUSTER=cluster, SLICES=slices)
        shared = shared_bytes(cluster, slices)
        KERNELS.run(
            "attend_whole", (cluster, groups * slices, batch), *arguments, threads=THREADS, shared=shared, **defines
        )
        return

    workers = max(sms // groups, 1)
    records, spans = scratch(workers + batch, groups, RECORD_FLOATS), scratch(batch, 2, dtype=int32)
    defines.update(DIVIDED=1, CLUSTER=1, SLICES=1)
    shared = shared_bytes(1, 1)
    KERNELS.run(
        "attend_shares", (workers, groups), *arguments, records, spans, batch, threads=THREADS, shared=shared, **defines
    )
    team_bits = min((workers // (6 * batch)).bit_length(), 3)
    grid = (batch * PIECES // 8 << team_bits, groups)
    KERNELS.run(
        "merge_shares", grid, output, lse, heads, records, spans, team_bits, threads=256, overlap=True, **defines
    )
