"""What the host must know of roles.cuh."""

from justgoal_kernels.launch import cdiv

THREADS, HEADS, TILE, PIECES, STAGES = 640, 16, 32, 64, 4
RECORD_FLOATS = HEADS * (256 + 2)


def shared_bytes(cluster: int, slices: int) -> int:
    """At least the size of Shared."""
    slot, scores = TILE * 1168 + 1664, 20 * 1024
    inbox = cdiv(PIECES // 2 // slices, cluster) * cluster if cluster > 1 else 1
    return STAGES * slot + scores + inbox * 512 + cluster * HEADS * 8 + 256
