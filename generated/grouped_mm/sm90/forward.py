"""A persistent wgmma kernel whose clusters draw blocks of up to 256 x 256 results from a queue (persistent.cuh).

Ragged rows lie along wgmma's N, so groups are padded only to 16 rows. Ragged sums are cut off by TMA's zero fill.
Float32, and layouts that the kernel does not take, go to plain Triton kernels (strided.py).
"""

from generated.grouped_mm.sm90.products import Tensor, run_products
from justgoal_kernels.launch import CudaFile

CUDA = CudaFile(__file__)
LEFT_BOX = 32
BAND_MIB = 16
STORE_EVERY = 2
STREAM_OUTPUT = 0
EVEN_CUT = 1


def supports(offs: Tensor | None) -> str | None:
    return "needs offs" if offs is None else None


def launch(mat_a: Tensor, mat_b: Tensor, offs: Tensor, bias: Tensor | None, output: Tensor) -> None:
    tuning = dict(LEFT_BOX=LEFT_BOX, BAND_MIB=BAND_MIB, STORE_EVERY=STORE_EVERY, STREAM_OUTPUT=STREAM_OUTPUT)
    tuning.update(EVEN_CUT=EVEN_CUT, INTERLEAVE=0)
    run_products(CUDA, [(mat_a, mat_b, output)], offs, bias, tuning)
