"""The Jensen-Shannon divergence and its gradients, a chunk of tokens at a time.

GEMMs make a chunk of each model's logits, and the cross-entropy kernel their log-sum-exps. The rest is torch's
elementwise ops in float32, on smaller blocks. A block's gradient overwrites the student's logits.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common import compute_dtype
from .cross_entropy import cross_entropy

CHUNK_BYTES = 2**28  # of one model's logits. Each chunk reads and writes the weight's gradient, so they must be few.
BLOCK_LOGITS = 2**23  # of which up to four copies are held in float32
MOST_CLASSES = 2**16  # in one GEMM's sum: tensor cores truncate as they add
FLOAT16_LOSS_SCALE = 256.0  # keeps the gradients of unlikely classes from underflowing

Head = tuple[Tensor, Tensor]  # hidden states [tokens, H] and a weight [V, H]


def _slices(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def _chunk_size(x: Tensor, classes: int) -> int:
    size = max(CHUNK_BYTES // (classes * x.itemsize), 1)
    return size // 128 * 128 or size  # whole GEMM tiles


def _logits(head: Head, chunk: slice, temperature: float) -> Tensor:
    """Divided by the temperature before they are rounded. Rows are aligned for the GEMMs, whatever V is."""
    x, weight = head[0][chunk], head[1]
    logits = x.new_empty(len(x), (len(weight) + 63) // 64 * 64)[:, : len(weight)]
    return logits.addmm_(x, weight.T, beta=0, alpha=1 / temperature)


def _log_sum_exp(logits: Tensor) -> Tensor:
    """[tokens, 1], from the loss of class 0. That kernel reads the logits once, and `torch.logsumexp` four times."""
    first = logits.new_zeros(len(logits), dtype=torch.int64)
    return (cross_entropy(logits, first, reduction="none") + logits[:, 0]).unsqueeze(-1)


def _shares(beta: float) -> tuple[float, float]:
    """The factors of the student's and the teacher's probabilities."""
    return (1.0, 1.0) if beta in (0, 1) else (1 - beta, beta)


def _divergence(log_q: Tensor, log_p: Tensor, beta: float, total: float, descent: Tensor | None) -> Tensor:
    """One block. q and p are the student's and the teacher's probabilities, times their shares and the loss scale.

    A row of q adds up to `total`. Returns the scaled divergence, less the entropy of the shares, and fills `descent`
    with the negative of its gradient for the student's logits. Overwrites both logarithms.
    """
    log_ratio = log_p - log_q
    if beta == 0:
        p = log_p.exp_()
        if descent is not None:
            torch.sub(p, log_q.exp_(), out=descent)
        return log_ratio.mul_(p).sum(-1)
    q = log_q.exp_()
    # With the mixture m = p + q, log(m / q) is softplus(log_ratio), and log(p / m) is logsigmoid(log_ratio).
    terms = (log_ratio if beta == 1 else F.softplus(log_ratio, threshold=40)).mul_(q)
    sums = terms.sum(-1)
    if descent is not None:  # the softmax's backward
        torch.addcmul(terms, q, sums.unsqueeze(-1), value=-1 / total, out=descent)
    del terms
    return -sums if beta == 1 else F.logsigmoid(log_ratio).mul_(log_p.exp_()).sum(-1).sub_(sums)


def _add_product(accumulator: Tensor, a: Tensor, b: Tensor, alpha: float) -> None:
    if a.is_cuda and a.dtype != accumulator.dtype:
        torch.addmm(accumulator, a, b, out_dtype=accumulator.dtype, alpha=alpha, out=accumulator)
    else:
        accumulator.addmm_(a.to(accumulator.dtype), b.to(accumulator.dtype), alpha=alpha)


def _chunk_losses(z: Tensor, teacher_z: Tensor, beta: float, scale: float, overwrite: bool) -> Tensor:
    """With `overwrite`, the student's logits z become the negative of their gradient, times the loss scale."""
    share, teacher_share = _shares(beta)
    shift = _log_sum_exp(z) - math.log(scale * share)
    teacher_shift = _log_sum_exp(teacher_z) - math.log(scale * teacher_share)
    size, found = max(BLOCK_LOGITS // z.shape[1], 1), []
    for block in _slices(len(z), size):
        logs = z[block] - shift[block], (teacher_z[block] - teacher_shift[block]).to(shift.dtype)
        found.append(_divergence(*logs, beta, scale * share, z[block] if overwrite else None))
        del logs
    return torch.cat(found) / scale - (share * math.log(share) + teacher_share * math.log(teacher_share))


def losses_and_gradients(
    student: Head, teacher: Head, beta: float, temperature: float, grad_losses: Tensor | None, needs: Sequence[bool]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Each token's loss, and the student's gradients that are needed. Without `grad_losses` they are the sum's."""
    (x, weight), dtype = student, compute_dtype(student[0])
    scale = FLOAT16_LOSS_SCALE if x.dtype == torch.float16 else 1.0
    alpha = -1 / (scale * temperature)  # undoes the sign and the scale of a descent
    losses = x.new_empty(len(x), dtype=dtype)
    grad_x = x.new_zeros(x.shape, dtype=dtype) if needs[0] else None
    grad_weight = x.new_zeros(weight.shape, dtype=dtype) if needs[1] else None
    weighted, peak = x, None
    if grad_losses is not None and needs[1] and len(x):  # factors of at most 1 cannot overflow float16
        peak = grad_losses.abs().amax().clamp(min=torch.finfo(dtype).tiny)
        weighted = (x * (grad_losses / peak).unsqueeze(-1)).to(x.dtype)

    for chunk in _slices(len(x), _chunk_size(x, len(weight))):
        z = _logits(student, chunk, temperature)
        losses[chunk] = _chunk_losses(z, _logits(teacher, chunk, temperature), beta, scale, overwrite=any(needs))
        if grad_x is not None:
            for classes in _slices(len(weight), MOST_CLASSES):
                _add_product(grad_x[chunk], z[:, classes], weight[classes], alpha)
        if grad_weight is not None:
            _add_product(grad_weight, z.T, weighted[chunk], alpha)

    if grad_x is not None and grad_losses is not None:
        grad_x *= grad_losses.unsqueeze(-1)
    if grad_weight is not None and peak is not None:
        grad_weight *= peak
    return losses, grad_x, grad_weight
