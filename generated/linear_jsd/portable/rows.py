"""The Jensen-Shannon divergence of two rows of logits, and its gradient.

q is the student's distribution, p the teacher's, and m their mixture. A program takes one token in three passes: the
log-sum-exps; the loss; the gradient, which overwrites the student's logits. The second runs backwards, so that it and
the third start on what L2 still holds. Each class's term is taken relative to whichever of p and q leads, by adding
more to m. With expm1 and log1p, nothing then overflows, and a student near its teacher keeps the digits of its loss.
"""

import math
from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import exp
from generated._shared.common.scaling import token_gradient
from justgoal_kernels.launch import cdiv, matmul, next_power_of_2, run_triton, scratch

TEACHER_LOGITS = 2**26 * 5 // 4  # about the most that are held at once
ABSENT = tl.constexpr(-1e30)  # the logit of a column past the last class
FORWARD_KL, MIXTURE, REVERSE_KL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _tile(part, GROUPS: tl.constexpr):
    return (part * GROUPS + tl.arange(0, GROUPS)[:, None]) * 8 + tl.arange(0, 8)[None, :]


@triton.jit
def _load(row, columns, classes, stride, scale, LAST_USE: tl.constexpr = False):
    logits = tl.load(row + columns, columns < stride, eviction_policy="evict_first" if LAST_USE else "")
    return tl.where(columns < classes, logits.to(tl.float32) * scale, ABSENT)


@triton.jit
def _add_to_softmax(peaks, sums, logits):
    higher = tl.maximum(peaks, tl.max(logits, 1))
    return higher, sums * exp(peaks - higher) + tl.sum(exp(logits - higher[:, None]), 1)


@triton.jit
def _log_sum_exp(peaks, sums):
    peak = tl.max(peaks, 0)
    return peak + tl.log(tl.sum(sums * exp(peaks - peak), 0))


@triton.jit
def _terms(log_q, log_p, teacher_share, student_share, crossing, KIND: tl.constexpr):
    """Each class's part of the loss, q, and its pull. The gradient is q * (the sum of the pulls) - pull."""
    log_ratio = log_p - log_q
    teacher_leads = log_ratio > crossing
    leader, gap = exp(tl.where(teacher_leads, log_p, log_q)), tl.where(teacher_leads, -log_ratio, log_ratio)
    near = tl.abs(gap) < 0.125
    series = gap + gap * gap * (1.0 / 2 + gap * (1.0 / 6 + gap * (1.0 / 24 + gap * (1.0 / 120))))
    ratio = tl.where(near, 1.0 + series, exp(gap))  # of the other probability to the leader
    ratio_less_one = tl.where(near, series, ratio - 1.0)
    q = tl.where(teacher_leads, leader * ratio, leader)
    if KIND == MIXTURE:
        share = tl.where(teacher_leads, student_share, teacher_share)
        mixture = share * ratio + tl.where(teacher_leads, teacher_share, student_share)  # over the leader
        log_mixture = tl.log(mixture) + (share * ratio_less_one - (mixture - 1.0))  # with what rounding dropped
        term = share * ratio * gap - mixture * log_mixture
        pull = student_share * q * (log_mixture + tl.where(teacher_leads, log_ratio, 0.0))
    else:
        first_leads = teacher_leads if KIND == FORWARD_KL else ~teacher_leads
        term = tl.where(first_leads, ratio_less_one - gap, ratio * gap - ratio_less_one)
        p_less_q = leader * tl.where(teacher_leads, -ratio_less_one, ratio_less_one)
        pull = p_less_q if KIND == FORWARD_KL else q * log_ratio
    return leader * term, q, pull


@triton.jit(do_not_specialize=["first"])
def linear_jsd_rows(
    logits,
    teacher_logits,
    losses,
    grad_loss,
    first,
    stride,
    classes,
    teacher_share,
    student_share,
    crossing,
    scale,
    factor,
    KIND: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """The gradient is multiplied by `factor`, and by `grad_loss` if there is one. With no `factor` it is not made."""
    origin, token = tl.program_id(0).to(tl.int64) * stride, tl.program_id(0).to(tl.int64) + first
    student, teacher, parts = logits + origin, teacher_logits + origin, tl.cdiv(classes, 8 * GROUPS)

    peaks, sums = tl.full((GROUPS,), ABSENT, tl.float32), tl.zeros((GROUPS,), tl.float32)
    teacher_peaks, teacher_sums = peaks, sums
    for part in range(parts):
        columns = _tile(part, GROUPS)
        peaks, sums = _add_to_softmax(peaks, sums, _load(student, columns, classes, stride, scale))
        teachers = _load(teacher, columns, classes, stride, scale)
        teacher_peaks, teacher_sums = _add_to_softmax(teacher_peaks, teacher_sums, teachers)
    shift, teacher_shift = _log_sum_exp(peaks, sums), _log_sum_exp(teacher_peaks, teacher_sums)

    loss, pulls = tl.zeros((GROUPS,), tl.float32), tl.zeros((GROUPS,), tl.float32)
    for part in range(parts):
        columns = _tile(parts - 1 - part, GROUPS)
        log_q = _load(student, columns, classes, stride, scale) - shift
        log_p = _load(teacher, columns, classes, stride, scale) - teacher_shift
        terms, _, pull = _terms(log_q, log_p, teacher_share, student_share, crossing, KIND)
        loss += tl.sum(terms, 1)
        pulls += tl.sum(pull, 1)
    if losses is not None:
        tl.store(losses + token, tl.sum(loss, 0))

    if factor is not None:
        total_pull = 0.0 if KIND == FORWARD_KL else tl.sum(pulls, 0)
        weight = factor if grad_loss is None else factor * token_gradient(grad_loss, None, token, PER_TOKEN)
        for part in range(parts):
            columns = _tile(part, GROUPS)
            log_q = _load(student, columns, classes, stride, scale, LAST_USE=True) - shift
            log_p = _load(teacher, columns, classes, stride, scale, LAST_USE=True) - teacher_shift
            _, q, pull = _terms(log_q, log_p, teacher_share, student_share, crossing, KIND)
            tl.store(student + columns, (q * total_pull - pull) * weight, columns < stride)


def row_options(classes: int, beta: float, temperature: float, warps: int, per_thread: int) -> dict[str, Any]:
    """A thread takes `per_thread` groups of 8 logits in each step."""
    groups = min(32 * warps * per_thread, next_power_of_2(max(classes // 8, 32)))
    kind = FORWARD_KL if beta == 0 else REVERSE_KL if beta == 1 else MIXTURE
    return {
        "classes": classes,
        "teacher_share": beta,
        "student_share": 1 - beta,
        "crossing": math.log((1 - beta) / beta) if 0 < beta < 1 else 0.0,  # the log(p / q) from which p leads
        "scale": 1 / temperature,
        "KIND": kind.value,
        "GROUPS": groups,
        "num_warps": min(warps, groups // 32),
    }


def run_rows(
    blocks: Iterator[tuple[int, Tensor]], teacher_input: Tensor, teacher_weight: Tensor, **arguments: Any
) -> None:
    """Runs the kernel on each block of the student's logits. The teacher's are made in smaller parts."""
    classes = len(teacher_weight)
    stride = 64 * cdiv(classes, 64)
    size = min(max(TEACHER_LOGITS // stride // 128 * 128, 8), len(teacher_input))
    buffer = scratch(size, stride, dtype=teacher_input.dtype)
    for first, block in blocks:
        for start in range(0, len(block), size):
            logits, token = block[start : start + size], first + start
            teacher_logits = buffer[: len(logits), :classes]
            matmul(teacher_input[token : token + len(logits)], teacher_weight.T, teacher_logits)
            run_triton(linear_jsd_rows, len(logits), logits, teacher_logits, first=token, stride=stride, **arguments)
