"""Experts that all run on every token, on an input that is scaled by a score which is zero unless they were chosen.

Llama 4's do. A gated MLP with no bias and its derivative are both zero at zero, so only the chosen ones need to run.
"""

import ast
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat import all_hooks, any_autocast, has_hooks
from ...ops.mlp.glu import ACTIVATIONS
from ...runtime.dispatch.memo import PLAIN
from ..patch import assumptions, probe, subclass, syntax
from ..patch.fastpath import Callee, Guarded, Known, SitePath, child_guard, children, note
from ..patch.fastpaths import activations
from ..patch.fastpaths.experts import moe
from ..patch.fp8 import experts as fp8
from ..patch.guards import HOOKED, PLAN, Guard, all_of, base_class, forward_obstacle, parameter
from ..patch.probe import Refused, noise, twin
from . import versions

_STACKS = versions.EXPERT_STACKS  # [E, H, 2I] and [E, I, H]


def _chosen_only(activation: str, experts: Any, choices: int, x: Tensor, scores: Tensor, owner: Any = None) -> Tensor:
    """The sum over the experts, for [T, H] tokens and [T, E] scores with at most `choices` nonzeros in a row."""
    chosen = scores.detach().abs().topk(choices, sorted=False).indices
    rows = x[:, None] * scores.gather(1, chosen)[..., None]
    precision, (gate_up, down) = fp8.prepared(owner, rows, [parameter(experts, name).mT for name in _STACKS])
    gate = {"activation": activation, "interleaved": False, "alpha": 1.0, "limit": 1.0}
    routing = chosen[..., None], scores.new_ones(*chosen.shape, 1)
    results = moe(rows, gate_up, down, *routing, gate_up_bias=None, down_bias=None, precision=precision, **gate)
    return results.squeeze(1) if choices == 1 else results.sum(1)


def _on_all(experts: Any, x: Any, count: Any, scores: Any) -> Any:
    return experts(x.repeat(count, 1) * scores.transpose(0, 1).reshape(-1, 1))


class _Summed(NamedTuple):
    """Stands for the results of all experts, of which the forward reads only the width and the sum."""

    total: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.total.shape


def run_experts(owner: Any, activation: str, experts: Any, router: Any, x: Any, count: Any, scores: Any) -> Any:
    """The experts on `count` copies of x, each scaled by its expert's scores, which come from the router."""
    if not (isinstance(x, Tensor) and isinstance(scores, Tensor)):
        return _on_all(experts, x, count, scores)
    gate_up, down = [parameter(experts, name) for name in _STACKS]
    fits = x.ndim == 2 and scores.shape == (len(x), len(gate_up)) and x.shape[1] == gate_up.shape[1]
    alike = x.dtype == scores.dtype == gate_up.dtype == down.dtype or any_autocast()
    takes = fits and alike and all([type(each) in PLAIN for each in (x, scores, gate_up, down)])
    note(owner, "moe", None if takes else "its tokens, scores and weights are no plain tensors like those of the probe")
    if not takes:
        return _on_all(experts, x, count, scores)
    return _Summed(_chosen_only(activation, experts, getattr(router, versions.ROUTER_CHOICES), x, scores, owner))


def summed(results: Any, *shape: Any) -> Any:
    return results.total if isinstance(results, _Summed) else results.reshape(*shape).sum(dim=0)


def _confirm_experts(module: Any) -> str:
    """With few experts and narrow tokens, whose inputs reach far enough for a clamp."""
    copy, inner = twin(module), module.down_proj.shape[1]
    vars(copy).update(versions.EXPERTS_SIZES)
    copy._modules.update({name: twin(child) for name, child in module.named_children()})
    count, width = copy.num_experts, copy.hidden_size
    for name, shape in zip(_STACKS, ((count, width, 2 * inner), (count, inner, width)), strict=True):
        copy._parameters[name] = noise(*shape)
    x = noise(30, width) * torch.logspace(-2, 3, 30, dtype=torch.float64)[:, None]
    scores = torch.zeros(30, count, dtype=x.dtype).scatter(1, torch.rand(30, count).topk(2).indices, noise(30, 2))

    def theirs(x: Tensor, scores: Tensor) -> Tensor:
        return summed(_on_all(copy.forward, x, count, scores), count, -1, width)

    def trials(activation: str) -> Iterator[str | None]:
        yield probe.difference(functools.partial(_chosen_only, activation, copy, 2), theirs, [x, scores])

    return probe.first_match(ACTIVATIONS, trials, "experts with a SiLU or GELU gate")


def _confirm_router(module: Any) -> None:
    for training in (False, True):
        x = noise(12, module.in_features) * torch.logspace(-4, 1, 12, dtype=torch.float64)[:, None]
        scores, *_ = twin(module, training).forward(x)
        if scores.count_nonzero(-1).max() > getattr(module, versions.ROUTER_CHOICES):
            raise Refused(f"its router gives a token more than {versions.ROUTER_CHOICES} scores that are not zero")


def _same_class(cls: type, module: Any) -> str | None:
    return None if base_class(module) is cls else "it is another module now"


def _experts(module: Any) -> tuple[str, Guard]:
    assumed = assumptions.of_forward(module)
    gates = {name: activations.recognise(child) for name, child in module.named_children()}
    key = ("dense experts", assumed, *(kind for kind, _ in gates.values()), probe.parameter_shapes(module))
    guards = (child_guard(name, guard) for name, (_, guard) in gates.items())
    guard = all_of(functools.partial(_same_class, base_class(module)), assumed.broken, *guards)
    return probe.remembered(key, lambda: _confirm_experts(module)), guard


def _router_guard(name: str, module: Any) -> Guard:
    """Its own forward runs. Hooks that only collect its logits do no harm."""
    assumed = assumptions.of_forward(module)
    probe.remembered(("router", assumed, probe.parameter_shapes(module)), lambda: _confirm_router(module))
    guard = all_of(functools.partial(_same_class, base_class(module)), forward_obstacle, assumed.broken)

    def check(owner: Any) -> str | None:
        router = owner._modules.get(name)
        hooked = has_hooks(router) and not all(map(versions.is_output_collector, all_hooks(router)))
        reason = HOOKED if hooked else guard(router)
        return reason and f"{name}: {reason}"

    return check


def _has_dense_experts(module: nn.Module) -> bool:
    if tuple(module._parameters) != _STACKS or module._buffers:
        return False
    return len(inspect.signature(subclass.original_forward(module)).parameters) == 2


def _callees(module: nn.Module, forward: FunctionType) -> Guarded:
    named = children(module, forward)
    if not (experts := {name: child for name, child in named.items() if _has_dense_experts(child)}):
        return
    for name, child in experts.items():
        activation, guard = _experts(child)
        yield Callee(f"self.{name}", "dense experts", activation, pure=False), child_guard(name, guard)
    for name, child in named.items():
        if isinstance(child, nn.Linear) and hasattr(child, versions.ROUTER_CHOICES):
            yield Callee(f"self.{name}", "router", pure=False), _router_guard(name, child)


def _sites(tree: ast.FunctionDef, known: Known) -> Iterator[syntax.Edit]:
    """The copies are read only by the experts, and their results only by the sum."""
    experts, routers = known.of("dense experts"), known.of("router")
    for block in syntax.blocks(tree) if experts and routers else ():
        for route, copy, scale, run in zip(block, block[1:], block[2:], block[3:], strict=False):
            if not (match := versions.SCALES_COPIES.fullmatch("\n".join(map(ast.unparse, (route, copy, scale, run))))):
                continue
            text = versions.SUMS_RESULTS.format(**match.groupdict())
            sums = [node for node in syntax.nodes(tree) if isinstance(node, ast.Call) and ast.unparse(node) == text]
            uses = [len(syntax.mentions(tree, match[name])) for name in ("copies", "results", "scores")]
            if len(sums) == 1 and uses == [4, 3, 4] and match["router"] in routers and match["experts"] in experts:
                modules = ast.Constant(experts[match["experts"]]), run.value.func, route.value.func
                operands = copy.value.func.value, copy.value.args[0], syntax.name(match["scores"])
                reshape: Any = vars(sums[0].func)["value"]
                edit = {
                    copy: [],
                    scale: [],
                    run.value: syntax.call(run_experts, syntax.name("self"), *modules, *operands),
                }
                yield edit | {sums[0]: syntax.call(summed, reshape.func.value, *reshape.args)}


def _unmatched(module: Any, known: Known, running: set[str]) -> str | None:
    return "the way that it routes tokens to its experts was not recognised" if known.of("dense experts") else None


def _status(module: Any) -> Iterator[tuple[str, str | None]]:
    if PATH in getattr(module.__dict__.get(PLAN), "paths", ()):
        for experts in filter(_has_dense_experts, module.children()):
            yield from fp8.status(module, experts, transposed=True)


PATH = SitePath("experts", ("moe",), _callees, _sites, _unmatched, status=_status)
