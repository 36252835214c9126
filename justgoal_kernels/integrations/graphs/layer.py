"""One layer's forward and backward at one size, as two graphs."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from ... import _compat
from ..patch.fp8 import copies
from ..patch.probe import Refused
from . import arguments, capture

# Calls a layer on its hidden states and further arguments, in a way that a capture allows.
Caller = Callable[[nn.Module, Tensor, tuple[Any, ...], dict[str, Any]], Any]


class Layer:
    """A module, and where it keeps the parameters that it trains. `tensors` are those of a `Watch` on it."""

    def __init__(self, module: nn.Module, tensors: Sequence[Tensor], caller: Caller) -> None:
        self.module, self._caller = module, caller
        numbers = {id(each): number for number, each in enumerate(tensors)}
        found = [(each._parameters, name, p) for each in module.modules() for name, p in each._parameters.items()]
        self.kind: Hashable = (*map(type, module.modules()), *(p is not None and p.shape for _, _, p in found))
        self._places: list[tuple[Any, str, int]] = [
            (table, name, numbers[id(p)]) for table, name, p in found if p is not None and p.requires_grad
        ]
        self.trained = list(dict.fromkeys(number for _, _, number in self._places))  # their numbers in `tensors`

    @contextlib.contextmanager
    def using(self, stand_ins: dict[int, Tensor]) -> Iterator[None]:
        """Puts aliases in the place of those parameters, so that their own hooks and accumulators see nothing."""
        before = [(table, name, table[name]) for table, name, _ in self._places]
        try:
            for table, name, number in self._places:
                table[name] = stand_ins.get(number, table[name])
            yield
        finally:
            for table, name, parameter in before:
                table[name] = parameter

    def aliases(self, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
        """New leaves on the trained parameters' memory. None is needed where no gradient is."""
        return {n: nn.Parameter(tensors[n].detach()) for n in self.trained} if torch.is_grad_enabled() else {}

    def run(self, x: Tensor, signature: Hashable, context: Sequence[Tensor]) -> Tensor:
        """Autocast keeps no cast, which would outlive the graph's hold on its memory."""
        device = x.device.type
        with torch.autocast(device, enabled=torch.is_autocast_enabled(device), cache_enabled=False):
            output = self._caller(self.module, x, *arguments.rebuilt(signature, context))
        if type(output) is not Tensor:
            raise Refused(f"its layers return a {type(output).__name__}, not a tensor")
        return output


def gradients(output: Tensor, grad: Tensor, inputs: Sequence[Tensor | GradientEdge]) -> list[Tensor | None]:
    """For each input, on this thread. The autograd graph stays, and with it the tensors that the forward saved."""
    needs = [isinstance(each, GradientEdge) or each.requires_grad for each in inputs]
    wanted: Any = list(itertools.compress(inputs, needs))
    with torch.autograd.set_multithreading_enabled(False), torch.autocast(grad.device.type, enabled=False):
        second = torch.is_grad_enabled()
        found = iter(torch.autograd.grad(output, wanted, grad, True, create_graph=second, allow_unused=True))
    return [next(found) if need else None for need in needs]


def _leaves(output: Tensor) -> dict[int, list[Any]]:
    """By each leaf's id, the nodes that use it."""
    nodes, seen, users = [output.grad_fn], set(), defaultdict(list)
    for node in nodes:
        if node is not None and node not in seen:
            seen.add(node)
            for following, _ in node.next_functions:
                nodes.append(following)
                if following is not None and hasattr(following, "variable"):
                    users[id(following.variable)].append(node)
    return users


def _before_casts(output: Tensor, parameters: Sequence[Tensor]) -> list[Tensor | GradientEdge]:
    """Where a parameter is only cast, as under autocast, its gradient is cast back on its way out of the pool."""
    leaves = _leaves(output)
    return [
        GradientEdge(users[0], 0) if [type(node).__name__ for node in users] == ["ToCopyBackward0"] else parameter
        for parameter, users in ((each, leaves.get(id(each), [])) for each in parameters)
    ]


def rehearse(
    layer: Layer, x: Tensor, signature: Hashable, context: Sequence[Tensor], tensors: Sequence[Tensor]
) -> None:
    """Runs both directions on aliases, and keeps nothing."""
    x, aliases = x.detach().clone().requires_grad_(layout_of(x)[2]), layer.aliases(tensors)
    with layer.using(aliases), copies.capturing():
        if (output := layer.run(x, signature, context)).requires_grad:
            if _leaves(output).keys() - set(map(id, (x, *aliases.values()))):
                raise Refused("a layer trains a tensor that is not among its parameters")
            with torch.no_grad():
                gradients(output, torch.zeros_like(output), [x, *aliases.values()])


def layout_of(x: Tensor) -> tuple[torch.Size, torch.dtype, bool]:
    return x.shape, x.dtype, x.requires_grad and torch.is_grad_enabled()


class Backward(NamedTuple):
    replay: Callable[[], None]
    grad: Tensor  # of the output
    results: list[Tensor]  # the hidden states' gradient if they need one, and then those of `LayerGraphs.trained`
    casts: dict[int, torch.dtype]  # by place among the latter, where a parameter has another dtype


class LayerGraphs:
    """What the forward saves stays in the pool. Inputs are copied into it, and results out of it.

    `held` keeps later captures off that memory, and gets the hidden states' buffer, which all layers of a size share.
    """

    def __init__(
        self,
        pool: capture.Pool,
        layer: Layer,
        like: Tensor,
        signature: Hashable,
        context: Sequence[Tensor],
        tensors: Sequence[Tensor],
        held: dict[Hashable, Any],
    ) -> None:
        self.layer, self.signature, self._pool, aliases = layer, signature, pool, layer.aliases(tensors)
        self.layout = layout_of(like)
        self.trained: list[int] = []  # the numbers of the parameters that get a gradient
        self._backward: Backward | None = None

        def forward() -> tuple[Tensor, Tensor]:
            if (key := (like.shape, like.dtype)) not in held:
                held[key] = torch.empty_like(like, memory_format=torch.contiguous_format)
            x = held[key].detach().requires_grad_(self.layout[2])
            return x, layer.run(x, signature, context)

        def backward() -> tuple[Tensor, list[Tensor | None]]:
            grad = torch.empty_like(output, memory_format=torch.contiguous_format)
            return grad, gradients(output, grad, [x, *_before_casts(output, list(aliases.values()))])

        with layer.using(aliases), copies.capturing() as self._fp8_copies:
            self._forward, (x, output) = pool.capture(forward)
            self._input, self._output = pool.borrow(x), pool.borrow(output)
            if output.requires_grad:
                with torch.no_grad():
                    replay, (grad, found) = pool.capture(backward)
                if x.requires_grad and found[0] is None:
                    raise Refused("a layer's result does not depend on its hidden states")
                self.trained = [number for number, each in zip(aliases, found[1:], strict=True) if each is not None]
                results = [pool.borrow(each) for each in found if each is not None]
                pairs = zip(self.trained, results[x.requires_grad :], strict=True)
                casts = {i: aliases[n].dtype for i, (n, each) in enumerate(pairs) if each.dtype != aliases[n].dtype}
                self._backward, held[self] = Backward(replay, pool.borrow(grad), results, casts), output.grad_fn

    @property
    def has_backward(self) -> bool:
        return self._backward is not None

    def forward(self, x: Tensor) -> Tensor:
        """Outside grad mode, as `backward` is."""
        self._input.copy_(x)
        self._forward()
        return self._output.clone()

    def backward(self, x: Tensor, grad: Tensor, repeat_forward: bool) -> Sequence[Tensor | None]:
        assert self._backward is not None
        self._input.copy_(x)
        if repeat_forward:
            self._forward()
        self._backward.grad.copy_(grad)
        self._backward.replay()
        results, casts = self._backward.results, self._backward.casts
        if len(results) == len(self.trained):
            return [None, *_copies(results, casts)]
        return [results[0].clone(), *_copies(results[1:], casts)]


def _copies(tensors: Sequence[Tensor], casts: dict[int, torch.dtype]) -> Sequence[Tensor]:
    """With one launch for those that are cast, and one for the others."""
    if not casts:
        return _compat.foreach_mul(tensors, 1) if tensors else ()
    cast = {place: torch.empty_like(tensors[place], dtype=dtype) for place, dtype in casts.items()}
    _compat.foreach_copy(list(cast.values()), [tensors[place] for place in cast])
    others = iter(_copies([each for place, each in enumerate(tensors) if place not in cast], {}))
    return [cast[place] if place in cast else next(others) for place in range(len(tensors))]
