"""The backward of a grouped GEMM: two more, which share one launch of the forward's persistent kernel."""

from torch import Tensor

from generated._shared.common.scaling import rescale
from generated._shared.gemm.grouped import group_totals
from generated.grouped_mm.sm90.queued import Gemm, run_gemms
from justgoal_kernels.launch import CudaFile, scratch

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor,
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor,
    grad_mat_a: Tensor | None,
    grad_mat_b: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    grad = grad_output
    if grad_bias is not None:
        group_totals(grad if mat_a.ndim == 2 else grad.T, grad_bias, offs)
    if grad.dtype != mat_a.dtype:
        rescale(grad_output, grad := scratch(*grad.shape, dtype=mat_a.dtype))
    gemms = [(grad, mat_b.mT, grad_mat_a), (mat_a.mT, grad, grad_mat_b)]
    run_gemms(kernels, [Gemm(a, b, out) for a, b, out in gemms if out is not None], offs)
