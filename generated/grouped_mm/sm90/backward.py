"""Both operands' gradients are grouped products, which share one launch of a persistent kernel (persistent.cuh).

Float32, layouts that the kernel does not take, and the gradient of the bias go to plain Triton kernels (strided.py).
"""

from generated.grouped_mm.sm90.products import Tensor, run_products
from generated.grouped_mm.sm90.strided import column_sums
from justgoal_kernels.launch import CudaFile

CUDA = CudaFile(__file__)
LEFT_BOX = 32
BAND_MIB = 16
STORE_EVERY = 2
STREAM_OUTPUT = 0
EVEN_CUT = 1
INTERLEAVE = 1


def supports(offs: Tensor | None) -> str | None:
    return "needs offs" if offs is None else None


def launch(
    grad_output: Tensor,
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor,
    grad_mat_a: Tensor | None,
    grad_mat_b: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    products = [(grad_output, mat_b.mT, grad_mat_a), (mat_a.mT, grad_output, grad_mat_b)]
    tuning = dict(LEFT_BOX=LEFT_BOX, BAND_MIB=BAND_MIB, STORE_EVERY=STORE_EVERY, STREAM_OUTPUT=STREAM_OUTPUT)
    tuning.update(EVEN_CUT=EVEN_CUT, INTERLEAVE=INTERLEAVE)
    run_products(CUDA, [each for each in products if each[2] is not None], offs, None, tuning)
    if grad_bias is not None:
        column_sums(grad_output if mat_a.ndim == 2 else grad_output.T, grad_bias, offs)
