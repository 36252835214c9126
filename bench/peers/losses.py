"""The peers of the losses."""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import justgoal_kernels as jg
from justgoal_kernels.ops.losses.softmax import MEAN
from justgoal_kernels.runtime.specs.definition import OPS

from .contest import Contest, Function, Peer, always, compiled, imported, liger, mend_quack


def _reduction(a: Any) -> str:
    return "mean" if a.reduction == MEAN else "none"


def _for_a_mean(peer: Peer) -> Peer:
    return lambda case: peer(case) if case.reduction == MEAN else None


def _torch_head(a: Any) -> Tensor:
    return F.cross_entropy(F.linear(a.input, a.linear_weight).float(), a.target, reduction=_reduction(a))


def _quack_head(case: Any) -> Function:
    mend_quack()
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    # Its default chunk, unless that equals the hidden size, which it cannot take.
    chunk = 8192 if case.input.shape[-1] == 4096 else 4096
    function = functools.partial(chunked_linear_cross_entropy, chunk_size=chunk, tuned=False)
    return lambda a: function(a.input, a.linear_weight, a.target)


def _torch_logprobs(a: Any) -> tuple[Tensor, Tensor, Tensor]:
    log_p = F.linear(a.input, a.linear_weight).float().log_softmax(-1)
    return log_p.gather(-1, a.target[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1), log_p.argmax(-1)


def _liger_jsd(module: Any, a: Any) -> Tensor:
    return module.liger_fused_linear_jsd(*a[:4], None, a.beta, temperature=a.temperature) * len(a.input)


_HEAD = {"tokens": 64, "hidden": 64, "classes": 1024}
CONTESTS = {
    "cross_entropy": Contest(
        {
            "jg": always(lambda a: jg.cross_entropy(a.input, a.target)),
            "torch": always(lambda a: F.cross_entropy(a.input.float(), a.target)),
            "compile": compiled("cross_entropy"),
            "liger": liger(lambda m, a: m.liger_cross_entropy(a.input, a.target)),
            "quack": imported("quack.cross_entropy", lambda m, a: m.cross_entropy(a.input, a.target)),
        },
        {"tokens": 64, "classes": 1024},
        "tokens",
    ),
    "linear_cross_entropy": Contest(
        {
            "jg": always(
                lambda a: jg.linear_cross_entropy(a.input, a.linear_weight, a.target, reduction=_reduction(a))
            ),
            "torch": always(_torch_head),
            "compile": compiled("linear_cross_entropy"),
            "liger": _for_a_mean(
                liger(lambda m, a: m.liger_fused_linear_cross_entropy(a.input, a.linear_weight, a.target))
            ),
            "quack": _for_a_mean(_quack_head),
        },
        _HEAD,
        "tokens",
    ),
    "linear_jsd": Contest(
        {
            "jg": always(lambda a: jg.linear_jsd(*a[:4], beta=a.beta, temperature=a.temperature, reduction="sum")),
            "torch": lambda _: OPS["linear_jsd"].expression,
            "compile": compiled("linear_jsd"),
            "liger": liger(_liger_jsd),
        },
        _HEAD,
        "tokens",
    ),
    "token_logprobs": Contest(
        {
            "jg": always(lambda a: jg.token_logprobs(a.input, a.linear_weight, a.target)),
            "torch": always(_torch_logprobs),
            "compile": compiled("token_logprobs"),
        },
        _HEAD,
        "tokens",
    ),
}
