"""Decides whether a backbone's call is replayed.

The guards are those under which a batch may lose its padding: known modules, hooks and code, whose ops neither wait for
the GPU nor depend on a row's length. They are asked again when a `Watch` on the layers sees a change.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat import all_hooks, has_global_hooks
from ...runtime.dispatch import modes
from ..graphs import PART, ambient, capture, estimate, presumption
from ..graphs.sizes import Lengths
from ..graphs.stacks import Stacks, State
from ..patch.assumptions import Assumptions
from ..patch.fastpath import Known
from ..patch.fp8 import copies
from ..patch.guards import PLAN
from ..patch.options import option
from ..patch.plans import Plan
from ..patch.probe import Refused
from . import calls, extension, known_modules, versions
from .packing import Packing
from .padding_probe import Form, Verdict, form_of, verdict_of
from .rows import rows_of

_CAPTURE_SHARE = 0.5  # a capture's cost, over the estimate of the host's time for a step


class Replay(NamedTuple):
    stacks: Stacks
    state: State
    lengths: Lengths
    length: int


class Decision(NamedTuple):
    extra: int = 0  # positions to add to each row, also in a call that is not replayed yet, so that all round alike
    replay: Replay | None = None


class _Kept(NamedTuple):
    backbone: weakref.ref[nn.Module]
    stacks: Stacks
    work: estimate.Work
    trends: tuple[estimate.Trend, estimate.Trend]  # by grad mode


class _Findings:
    """About a backbone's layers in one state. Raises `Refused`."""

    def __init__(self, layers: nn.ModuleList) -> None:
        for name, module in layers.named_modules(prefix="layers"):
            if not all(map(versions.is_output_collector, all_hooks(module))):
                raise Refused(f"{name}: it has hooks")
        known_modules.require_known_attributes(layers, "layers")
        # What else the fast paths' guards read is the same for all layers of a kind.
        self._kinds = list({tuple(map(type, layer.modules())): layer for layer in layers}.values())
        self._patched = [each for layer in self._kinds for each in layer.modules() if PLAN in vars(each)]
        self._forwards = self._chosen_forwards()
        self._code: list[Assumptions] = []  # of each kind, from the first replay on
        self._verdicts: dict[Any, Verdict] = {}

    def _chosen_forwards(self) -> list[Any]:
        return [PLAN in vars(each) and vars(each)[PLAN].choose(each) for each in self._patched]

    def require_same_code(self) -> None:
        """A probe would pass one of torch's functions in the place of another, but the graphs hold the first."""
        if self._chosen_forwards() != self._forwards or any([code.broken(None) for code in self._code]):
            raise Refused("another library has replaced a function that its layers call")

    def keep_code(self) -> None:
        """Once a probe has passed."""
        self._code = self._code or list(map(known_modules.known_code, self._kinds))

    def verdict_of(self, backbone: Any, forward: Any, form: Form) -> Verdict:
        """The padding probe's, with no walk over the layers."""
        outside = known_modules.outline(backbone, leaving_out=calls.layers_of(backbone))
        key = forward, form, outside, repr(vars(backbone.config))  # a presumed state does not vouch for the config
        if (verdict := self._verdicts.get(key)) is None or verdict.code.broken(backbone):
            presumption.confirm()
            verdict = self._verdicts[key] = verdict_of(backbone, forward, form)
        return verdict


# By the backbone's plan, so that a new patch or an unpatch gives the graphs' memory back.
_kept: weakref.WeakKeyDictionary[Plan, _Kept] = weakref.WeakKeyDictionary()


def _kept_for(backbone: Any, plan: Plan, forced: bool) -> _Kept:
    if (kept := _kept.get(plan)) is None:
        work = estimate.work_of(calls.layers_of(backbone)[0], getattr(backbone.config, "num_experts_per_tok", None))
        kept = _kept[plan] = _Kept(weakref.ref(backbone), Stacks(forced), work, (estimate.Trend(), estimate.Trend()))
    if kept.backbone() is not backbone:
        raise Refused("it is a replica that shares its patch with others")
    kept.stacks.release_after_shortage()
    kept.stacks.release_after_fp8_changes()
    return kept


def _host_share(backbone: Any, work: estimate.Work, tokens: Tensor, mask: Any) -> float:
    batch, length = tokens.shape[:2]
    longest = rows.shape[1] if isinstance(rows := rows_of(mask), Packing) else length
    attended = versions.query_width(backbone.config) * min(longest, length) // 2
    return estimate.host_share(next(iter(calls.layers_of(backbone))), work, tokens.device, batch * length, attended)


def _require_plain_call(backbone: Any, given: dict[str, Any], tokens: Tensor, known: Known) -> None:
    if reason := ambient.obstacle(tokens.device):
        raise Refused(reason)
    if has_global_hooks():
        raise Refused("all modules have a hook")
    calls.require_our_masks(known)
    calls.require_plain_arguments(backbone, given)
    if any(calls.setting(backbone, given, name) for name in versions.COLLECTED_OUTPUTS):
        raise Refused("its layers' hidden states or router logits are asked for")
    if calls.setting(backbone, given, "return_dict") is False:
        raise Refused("it returns a tuple")
    if (mask := given.get("attention_mask")) is not None:
        if type(mask) is not Tensor or mask.shape != tokens.shape[:2] or mask.device != tokens.device:
            raise Refused("its attention_mask is no [B, S] padding mask")


def _findings(backbone: Any, state: State) -> _Findings:
    if state.findings is None and state.refusal is None:
        try:
            state.findings = _Findings(calls.layers_of(backbone))
        except Refused as refusal:
            state.refusal = str(refusal)
    if state.refusal:
        raise Refused(state.refusal)
    state.findings.require_same_code()
    return state.findings


def _require_probe(backbone: Any, forward: Any, given: dict[str, Any], tokens: Tensor, findings: _Findings) -> None:
    if isinstance(rows_of(given.get("attention_mask")), Packing):
        return  # which has just passed it
    if refusal := findings.verdict_of(backbone, forward, form_of(given, tokens.shape[:2], tokens.device)).refusal:
        raise Refused(refusal)


def steady_state(backbone: Any) -> State | None:
    """The one to presume for this call."""
    kept = _kept.get(backbone.__dict__[PLAN]) if torch.is_grad_enabled() and PLAN in backbone.__dict__ else None
    return kept.stacks.steady() if kept is not None and kept.backbone() is backbone else None


def decide(backbone: Any, forward: Any, given: dict[str, Any], known: Known) -> Decision:
    """Raises `Refused` with a reason for the report. Where nobody would miss the graphs, it gives none."""
    plan = backbone.__dict__[PLAN]
    forced = option(plan.skip, PART)
    tokens = versions.tokens_in(given)
    if forced is False or modes.state.observer or type(tokens) is not Tensor or tokens.ndim < 2 or not tokens.numel():
        return Decision()
    if not capture.serves(tokens.device):
        if forced:
            raise Refused("graphs need an NVIDIA GPU of sm_80 or later")
        return Decision()
    _, stacks, work, trends = _kept_for(backbone, plan, bool(forced))
    if any([given.get(name) is not None for name in versions.CACHE_VARIABLES]):
        return Decision()
    share = _host_share(backbone, work, tokens, given.get("attention_mask"))
    if not forced and not trends[torch.is_grad_enabled()].pays(share):
        return Decision()
    _require_plain_call(backbone, given, tokens, known)
    state = stacks.state([calls.layers_of(backbone), backbone.config], tokens.device)
    findings, (batch, length) = _findings(backbone, state), tokens.shape[:2]
    mask = given.get("attention_mask")
    layout = isinstance(rows_of(mask), Packing), mask is None, given.get("position_ids") is None
    lengths = state.lengths[ambient.settings(tokens.device), batch, layout]
    chosen = lengths.choose(extension.graph_length(backbone.config, given, batch, length), _CAPTURE_SHARE * share)
    state.calls += 1
    if chosen > length or state.calls > 1:
        _require_probe(backbone, forward, given, tokens, findings)
    if state.calls == 1:  # a state that does not last is not worth a capture, and a first step has kernels to compile
        return Decision(chosen - length)
    copies.review(tokens.device, for_graphs=True)
    if stacks.release_after_fp8_changes():
        return Decision(chosen - length)
    findings.keep_code()
    return Decision(chosen - length, Replay(stacks, state, lengths, chosen))
