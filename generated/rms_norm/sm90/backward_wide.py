"""The gradients of RMS norm, in one pass over the rows.

Persistent blocks take rows in turn. Bulk copies keep a ring of rows of grad_output and input coming into shared memory.
A thread owns fixed columns: it writes their grad_input, and sums their grad_weight in registers. A block that falls
behind the others keeps more rows in flight, so that all end together. A second kernel, which is launched early and
waits, adds up the blocks' sums in a fixed order. Rows that do not start on 16-byte boundaries are read directly.
"""

from typing import Any

from torch import Tensor

from justgoal_kernels.launch import CudaFile, cdiv, scratch, target

PACK_BYTES = 16
MAX_ROW_BYTES = 32768
MIN_THREADS = 64
MAX_THREADS = 512
MIN_THREADS_PER_SM = 256
PACKS_PER_THREAD = 2
REGISTERS = 96  # leaves room on the SM for a waiting block of the second kernel
MAX_REGISTERS = 128
RING_BYTES = 114688
MAX_STAGES = 8
MIN_SHARED_BYTES = 50176  # over 48 KiB, so that static shared memory is never what crosses the default limit
BYTES_IN_FLIGHT = 69632
GAIN_PERCENT = 50  # of a row in flight, for each row that a block is behind
SUM_THREADS = 256

KERNELS = CudaFile(__file__)


def supports(input: Tensor) -> str | None:
    row_bytes = input.shape[1] * input.element_size()
    if row_bytes % PACK_BYTES or row_bytes > MAX_ROW_BYTES:
        return "rows must be a multiple of 16 bytes, up to 32 KiB"
    return None


def launch(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    weight_offset: float,
    grad_input: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    rows, width = input.shape
    row_bytes = width * input.element_size()
    sms = target().sm_count
    threads = max(MIN_THREADS, min(MAX_THREADS, 32 * cdiv(row_bytes, 32 * PACK_BYTES * PACKS_PER_THREAD)))
    blocks_per_sm = max(1, MIN_THREADS_PER_SM // threads)
    blocks = min(rows, sms * blocks_per_sm)
    aligned = all(t.stride(0) * t.element_size() % PACK_BYTES == 0 for t in (grad_output, input))
    stages = max(2, min(MAX_STAGES, RING_BYTES // (2 * row_bytes * blocks_per_sm)))
    sum_quads = 8 if width <= 4 * 8 * sms else 16
    partial = None if grad_weight is None else scratch(blocks, width)
    defines: dict[str, Any] = {
        "ELEMENT": input.dtype,
        "WEIGHT": input.dtype if weight is None else weight.dtype,
        "WIDTH": width,
        "BLOCK": threads,
        "REGISTERS": REGISTERS if threads < MAX_THREADS else MAX_REGISTERS,
        "STAGES": stages,
        "WEIGHTED": int(weight is not None),
        "ALIGNED": int(aligned),
        "NEED_INPUT": int(grad_input is not None),
        "NEED_WEIGHT": int(grad_weight is not None),
        "BYTES_IN_FLIGHT": max(3 * row_bytes, BYTES_IN_FLIGHT // blocks_per_sm),
        "GAIN_PERCENT": GAIN_PERCENT if blocks_per_sm == 1 else 0,
        "SMS": sms,
        "SUM_THREADS": SUM_THREADS,
        "SUM_QUADS": sum_quads,
    }
    KERNELS.run(
        "rms_backward",
        blocks,
        grad_output,
        input,
        weight,
        rstd,
        grad_input,
        partial,
        scratch(4),
        rows // blocks,
        rows % blocks,
        grad_output.stride(0),
        input.stride(0),
        float(weight_offset),
        threads=threads,
        shared=max(MIN_SHARED_BYTES, stages * 2 * row_bytes) if aligned else 0,
        **defines,
    )
    if grad_weight is not None:
        grid = cdiv(width, 4 * sum_quads)
        KERNELS.run("sum_partials", grid, partial, grad_weight, blocks, threads=SUM_THREADS, overlap=True, **defines)
