"""Connects an op's two specs to autograd, by the names of the backward's inputs and outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._compat import bare_apply, functorch_active, modes_active
from ..plans.plan import picker
from ..specs.definition import Op, Spec, Tensors
from .memo import guard

Run = Callable[[Tensors, tuple[Any, ...], bool], Tensors]  # (tensors, scalars, strict) -> outputs


def torch_gradients(function: Callable[[Tensors], Tensors], inputs: Tensors, grads: Tensors) -> list[Tensor | None]:
    """The vector-Jacobian product of `function`, itself differentiable while grad mode is on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases, since one input may have been computed from another and only direct uses count.
        aliases = [t.view_as(t) if t is not None and t.requires_grad else t for t in inputs]
        outputs = function(aliases)
    wanted = {index: t for index, t in enumerate(aliases) if t is not None and t.requires_grad}
    used = [(y, g) for y, g in zip(outputs, grads, strict=True) if y is not None and g is not None and y.requires_grad]
    if not used:
        return [None] * len(inputs)
    ys, gs = zip(*used, strict=True)
    found = torch.autograd.grad(ys, list(wanted.values()), gs, create_graph=create_graph, allow_unused=True)
    by_index = dict(zip(wanted, found, strict=True))
    return [by_index.get(index) for index in range(len(inputs))]


def refuse_second_derivative(spec: Spec, args: Any) -> None:
    """For a backward in grad mode. What it has saved in FP8 has no derivative, so terms would be silently lost."""
    if spec.operands(args).itemsize == 1:
        raise RuntimeError("products in FP8 have no second derivative, so their backward refuses create_graph=True")


class _Twice(torch.autograd.Function):
    """The backward kernel as a differentiable function: its own derivative comes from the reference."""

    @staticmethod
    def forward(ctx: Any, spec: Spec, run: Run, scalars: tuple[Any, ...], strict: bool, *tensors: Any) -> Any:
        ctx.reference = lambda inputs: spec.reference(spec.inputs(*inputs, *scalars))
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(run(tensors, scalars, strict))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, None, None, None, *torch_gradients(ctx.reference, ctx.saved_tensors, grads)


class IndexMap:
    """Index tables that carry values from a forward call to its backward. `run` runs the backward spec."""

    def __init__(self, op: Op, run: Run) -> None:
        forward, backward = op.specs.values()
        incoming = [f"grad_{name}" for name in forward.outputs[: op.results]]
        assert list(backward.tensors[: op.results]) == incoming, "a backward's inputs start with the gradients"
        assert not forward.updates, "an op that updates its inputs has no backward"
        self.results, self._forward, self._spec, self._run = op.results, forward, backward, run
        self.saved = picker(
            [(forward.tensors + forward.outputs).index(name) for name in backward.tensors[op.results :]]
        )
        known = [*forward.scalars, *forward.varying, *(f"need_{name}" for name in forward.tensors)]
        self.scalars = picker([known.index(name) for name in (*backward.scalars, *backward.varying)])
        produced = {name: index for index, name in enumerate(backward.outputs)}
        self._own = picker([produced.get(f"grad_{name}", -1) for name in forward.tensors])
        self._aliases = [
            (forward.tensors.index(name), produced[f"grad_{alias}"]) for name, alias in op.gradient_aliases.items()
        ]
        self.by_input = self._by_input_with_aliases if op.gradient_aliases else self._own
        self._summands = [name in op.summands for name in forward.tensors]
        # A gradient that the backward cannot do without is zeros when its result goes unused.
        self._required = [
            (index, backward.tensors.index(name.removeprefix("grad_")))
            for index, name in enumerate(incoming)
            if op.results > 1 and backward.types[name] is Tensor
        ]

    def _by_input_with_aliases(self, outputs: Sequence[Any]) -> Sequence[Any]:
        gradients = list(self._own(outputs))
        for place, alias in self._aliases:
            if gradients[place] is None:
                gradients[place] = outputs[alias]
        return gradients

    def _arguments(
        self, grads: Tensors, saved: Tensors, scalars: Sequence[Any], needs: Sequence[bool]
    ) -> tuple[list[Any], tuple[Any, ...]]:
        tensors: list[Any] = [*grads, *saved]
        for gradient, result in self._required:
            if tensors[gradient] is None:
                tensors[gradient] = torch.zeros_like(tensors[result])
        return tensors, self.scalars((*scalars, *needs))

    def inputs(self, args: Any, outputs: Tensors, grads: Tensors, needs: Sequence[bool] | None = None) -> Any:
        """The backward's inputs after a forward call. By default every floating input needs its gradient."""
        tensors, scalars = self._forward.split(args)[0], self._forward.options(args)
        needs = needs or [tensor is not None and tensor.is_floating_point() for tensor in tensors]
        tensors_after, scalars_after = self._arguments(grads, self.saved((*tensors, *outputs)), scalars, needs)
        return self._spec.inputs(*tensors_after, *scalars_after)

    def of_sum_alone(self, grads: Tensors) -> Tensors | None:
        """The inputs' gradients, if only a result that is their sum has one. No saved tensor is read for that."""
        if grads[0] is not None or not any(self._summands):
            return None
        return [grads[1] if is_summand else None for is_summand in self._summands]

    def gradients(
        self, grads: Tensors, saved: Tensors, scalars: Sequence[Any], needs: Sequence[bool], strict: bool
    ) -> Tensors:
        """One gradient, or None, for each tensor input of the forward."""
        if all(grad is None for grad in grads):
            return [None] * len(self._forward.tensors)
        tensors, scalars = self._arguments(grads, saved, scalars, needs)
        if torch.is_grad_enabled() and not functorch_active():
            refuse_second_derivative(self._spec, self._spec.inputs(*tensors, *scalars))
            outputs = _Twice.apply(self._spec, self._run, scalars, strict, *tensors)
        else:
            outputs = self._run(tensors, scalars, strict)
        return self.by_input((*outputs, None))


class Route:
    """How the eager calls of one signature run. `loaded(tensors, scalars, strict)` finds a backward that has run."""

    __slots__ = ("backward", "forward", "index_map", "loaded", "scalars", "strict")

    def __init__(self, forward: Any, index_map: Any, loaded: Any, scalars: tuple[Any, ...], strict: bool) -> None:
        self.forward, self.index_map, self.loaded, self.scalars, self.strict = (
            forward,
            index_map,
            loaded,
            scalars,
            strict,
        )
        self.backward: dict[Any, Any] = {}  # a guard and a runner, by the gradients that are wanted and given


class Direct(torch.autograd.Function):
    """The eager path: loaded kernels, with no trip through torch's dispatcher."""

    @staticmethod
    def forward(ctx: Any, route: Route, *tensors: Any) -> Any:
        ctx.route, index_map, outputs = route, route.index_map, route.forward(tensors)
        ctx.save_for_backward(*index_map.saved(tensors + outputs))
        if index_map.results == 1:
            return outputs[:1]
        ctx.set_materialize_grads(False)
        return outputs[: index_map.results]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if grads[0] is None and (passed_on := ctx.route.index_map.of_sum_alone(grads)):
            return None, *passed_on
        route, saved, needs = ctx.route, ctx.saved_tensors, ctx.needs_input_grad
        index_map = route.index_map
        if is_dynamo_compiling() or torch.is_grad_enabled() or modes_active():
            return None, *index_map.gradients(grads, saved, route.scalars, needs[1:], route.strict)
        tensors, key = grads + saved, (needs, *map(type, grads))
        if known := route.backward.get(key):
            check, present, runner = known
            if check(*present(tensors)):
                return None, *index_map.by_input((*runner(tensors), None))
        gradients = index_map.gradients(grads, saved, route.scalars, needs[1:], route.strict)
        if runner := route.loaded(tensors, index_map.scalars((*route.scalars, *needs[1:])), route.strict):
            route.backward[key] = (*guard(tensors), runner)
        return None, *gradients


apply_direct = bare_apply(Direct)  # torch.func never reaches this path
