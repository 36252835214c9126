"""`token_logprobs` in the place of TRL's chunked head, and the probe that compares the two."""

import functools
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops.losses.logprobs import token_logprobs
from ...ops.losses.scored import ROW_MULTIPLE, ScoredRows
from ...runtime.dispatch.memo import PLAIN
from ...runtime.dispatch.modes import disabled_ops
from ...runtime.plans.target import target_of
from ..patch import autocast, probe, spare
from ..patch.probe import Refused, noise
from . import versions
from .versions import HeadInputs, HeadResults

OP = "token_logprobs"
# Logits that our backward may hold, for each element of the batch's hidden states. An unpatched decoder layer holds
# more than this for its own backward, even under checkpointing.
_LOGITS_PER_STATE = 16
_LEAN_LOGITS_PER_STATE = 8  # beside kept layers: what that layer holds beyond the tensors that its forward saves
_LEAST_ROWS = 512  # with fewer, a GEMM would wait for the weight's memory
Tell = Callable[[str | None], None]  # takes the reason why TRL's own head ran, or None


class Policy(NamedTuple):
    """What decides how a model's head runs. Its reference goes by the same, so that the two round alike."""

    outputs: tuple[str, ...]
    head_trains: bool


def policy_of(model: Any, forward: FunctionType) -> Policy:
    head = model.get_output_embeddings()
    return Policy(versions.outputs_of(forward), any(each.requires_grad for each in head.parameters()))


def _gemm_dtype(a: HeadInputs) -> torch.dtype:
    return autocast.dtype_for(a.hidden) or a.hidden.dtype


def _obstacle(a: HeadInputs, policy: Policy) -> str | None:
    """Ours would need another pass over the vocabulary, or could not compute it at all."""
    served = {"log_probs", "entropy", "is_top1", *(["mean_logits"] if a.softcap is None else [])}
    given = [name for name in ("support_ids", "score_ids", "vocab_size") if getattr(a, name) is not None]
    if others := [*given, *(name for name in (*a.outputs, *policy.outputs) if name not in served)]:
        return f"TRL's own head is the one for {others[0]}"
    if not (a.logit_scale > 0 and (a.softcap is None or a.softcap > 0)):
        return "the scale or the cap of its logits is not positive"
    operands = [each for each in (a.hidden, a.weight, a.bias) if each is not None]
    if any(type(each) not in PLAIN or versions.is_partitioned(each) for each in operands):
        return "its head's weight or its input is no plain tensor"
    if a.weight.itemsize < _gemm_dtype(a).itemsize:
        return "its head runs in a wider dtype than its weight's, and ours would copy the whole weight"
    if not a.hidden.is_cpu and (target_of(a.hidden.device) is None or OP in disabled_ops()):
        return "our kernels do not run here, and TRL's are faster than torch"
    return None


@torch.no_grad()
def _mean_logits(a: HeadInputs) -> Tensor:
    """The mean over the vocabulary is the logit of the weight's mean row."""
    mean = (a.hidden.float() * a.weight.mean(0, dtype=torch.float32)).sum(-1)
    mean = mean if a.bias is None else mean + a.bias.mean(dtype=torch.float32)
    return mean * (a.logit_scale / a.temperature)


def _rows_per_call(a: HeadInputs, tokens: int) -> int:
    """For a frozen head, whose block of logits could otherwise raise a checkpointed step's peak memory.

    `tokens` counts all of the batch, also those that `a` leaves out.
    """
    rows, (classes, width) = len(a.hidden), a.weight.shape
    if spare.is_claimed():
        logits = _LEAN_LOGITS_PER_STATE * tokens * width
    else:
        logits = max(versions.tile_logits(a), _LOGITS_PER_STATE * tokens * width)
    return min(max(logits // classes // ROW_MULTIPLE * ROW_MULTIPLE, _LEAST_ROWS), rows)


def can_be_lean(model: Any, policy: Policy, tokens: int) -> bool:
    """Whether our head's slices, for a batch of so many tokens, leave room for kept layers."""
    shape = model.get_output_embeddings().weight.shape
    return not policy.head_trains and _LEAST_ROWS * shape[0] <= _LEAN_LOGITS_PER_STATE * tokens * shape[-1]


def _ours(a: HeadInputs, rows_per_call: int) -> HeadResults:
    # cap * tanh(scale * z / cap) is scale times z under a cap of cap / scale, and the temperature takes that factor.
    softcap = None if a.softcap is None else a.softcap / a.logit_scale
    options: dict[str, Any] = {"linear_bias": a.bias, "temperature": a.temperature / a.logit_scale, "softcap": softcap}
    hidden, weight = (each.to(_gemm_dtype(a)) for each in (a.hidden, a.weight))
    if rows_per_call == len(hidden):
        log_probs, entropy, argmax = token_logprobs(hidden, weight, a.targets, **options)
    else:
        pieces = zip(hidden.split(rows_per_call), a.targets.split(rows_per_call), strict=True)
        parts = [token_logprobs(x, weight, targets, **options) for x, targets in pieces]
        log_probs, entropy, argmax = map(torch.cat, zip(*parts, strict=True))
    return HeadResults(
        log_probs.float(),
        entropy=entropy.float() if "entropy" in a.outputs else None,
        mean_logits=_mean_logits(a) if "mean_logits" in a.outputs else None,
        is_top1=argmax == a.targets if "is_top1" in a.outputs else None,
    )


def _head(theirs: Any, rows: ScoredRows, policy: Policy, tell: Tell, *inputs: Any) -> list[Tensor | None]:
    """Takes and gives the rows of all tokens, and computes the scored ones."""
    a = HeadInputs(*inputs)
    if len(a.hidden) != rows.mask.numel():
        raise ValueError(f"the labels score {rows.mask.numel()} positions, but the model gave {len(a.hidden)}")
    by_token = {name: getattr(a, name) for name in ("hidden", "targets", "support_ids", "score_ids")}
    gathered: dict[str, Any] = {name: rows.gather(each) for name, each in by_token.items() if each is not None}
    a = a._replace(**gathered)
    tell(obstacle := _obstacle(a, policy))
    if obstacle:
        results = theirs.apply(*a[: len(inputs)])
    else:  # a head that trains takes one call, in which its gradient adds up in float32
        results = _ours(a, len(a.hidden) if policy.head_trains else _rows_per_call(a, rows.mask.numel()))
    return [None if each is None else rows.scatter(each) for each in results]


def with_our_head(forward: FunctionType, options: dict[str, Any], policy: Policy, tell: Tell) -> FunctionType:
    """TRL's forward, for one call with these keyword arguments. It starts to count the scored tokens."""
    if (theirs := versions.own_head(forward)) is None:
        tell("another library has replaced TRL's head")
        return forward
    if (scored := versions.scored_positions(options)) is None:  # for which TRL raises
        return forward
    return versions.with_head(forward, functools.partial(_head, theirs, ScoredRows(scored), policy, tell))


def confirm(forward: FunctionType) -> None:
    """Raises `Refused` unless TRL's forward gives the same with our head, and reads only the scored positions."""
    if unknown := versions.unknown_options(forward):
        raise Refused(f"TRL's forward takes {min(unknown)}, which we do not know")
    head = nn.Linear(8, 11, dtype=torch.float64)
    hidden = noise(2, 6, 8)
    best = head(hidden).argmax(-1)  # so that some predictions are right
    labels = torch.tensor([[3, 1, -100, best[0, 2], 0, -100], [-100, -100, 5, 1, best[1, 3], 10]])

    def run(replace_head: bool, options: dict[str, Any], states: Tensor) -> tuple[Tensor, ...]:
        model = versions.stand_in_model(lambda **_: SimpleNamespace(last_hidden_state=states), head)
        function = with_our_head(forward, options, Policy((), True), lambda reason: None) if replace_head else forward
        output = function(model, **{versions.FUSED: True}, output_router_logits=False, **options)
        return tuple(torch.atleast_1d(each).double() for each in output.values())

    for options in ({"labels": labels}, {"labels": labels.flip(1), "shift_labels": labels, "num_items_in_batch": 5}):
        ours, theirs = (functools.partial(run, replace_head, options) for replace_head in (True, False))
        if found := probe.difference(ours, theirs, [hidden], head.parameters()):
            raise Refused(f"a probe found other {found} in TRL's head than in ours")
