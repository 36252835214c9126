"""The generalised Jensen-Shannon divergence between rows of logits, and its gradient.

q is the student's distribution, p the teacher's, and m = beta * p + (1 - beta) * q.
"""

import math

import torch
from torch import Tensor


def _log_mixture_ratio(log_ratio: Tensor, beta: float, rest: float) -> Tensor:
    """log(m / q), from log(p / q) and the shares of p and q. It keeps its digits where p is close to q."""
    near = torch.log1p(beta * torch.expm1(log_ratio.clamp(-1, 1)))
    far = torch.logaddexp(log_ratio + math.log(beta), log_ratio.new_full((), math.log(rest)))
    return torch.where(log_ratio.abs() < 1, near, far)


def divergences(logits: Tensor, teacher_logits: Tensor, beta: float) -> Tensor:
    """One for each row. The sum of p - q is zero, but cancels the rounding of the log-sum-exps."""
    log_q, log_p = logits.log_softmax(-1), teacher_logits.log_softmax(-1)
    q, p, log_ratio = log_q.exp(), log_p.exp(), log_p - log_q
    if beta == 0:
        return (p * log_ratio - (p - q)).sum(-1)
    if beta == 1:
        return ((p - q) - q * log_ratio).sum(-1)
    teachers = beta * p * _log_mixture_ratio(-log_ratio, 1 - beta, beta)
    return -(teachers + (1 - beta) * q * _log_mixture_ratio(log_ratio, beta, 1 - beta)).sum(-1)


def logit_gradients(logits: Tensor, teacher_logits: Tensor, beta: float) -> Tensor:
    """Of each row's divergence, for the student's logits."""
    log_q, log_p = logits.log_softmax(-1), teacher_logits.log_softmax(-1)
    q = log_q.exp()
    if beta == 0:
        return q - log_p.exp()
    pull = q * (log_p - log_q if beta == 1 else (1 - beta) * _log_mixture_ratio(log_p - log_q, beta, 1 - beta))
    return q * pull.sum(-1, keepdim=True) - pull


def plain_divergences(logits: Tensor, teacher_logits: Tensor, beta: float) -> Tensor:
    """The definition, in the fewest operations."""
    log_q, log_p = logits.log_softmax(-1), teacher_logits.log_softmax(-1)

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second)).sum(-1)

    if beta in (0, 1):
        return kl(log_q, log_p) if beta else kl(log_p, log_q)
    log_m = torch.logaddexp(log_q + math.log1p(-beta), log_p + math.log(beta))
    return beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
