"""One call of a backbone whose layers are replayed. Each is one autograd node, with ordinary tensors around it."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import _compat
from ...runtime.errors import lacks_memory
from ..patch.probe import Refused, refusing
from . import ambient, capture, layer, presumption, rehearsal
from .arguments import Arguments
from .layer import Caller, Layer, LayerGraphs
from .stacks import OUT_OF_MEMORY, Stack, Stacks, State

_STEP = "_jg_step"


class _Replay(torch.autograd.Function):
    """Takes the step's handle, the layer's index, its hidden states, and the parameters that it trains."""

    @staticmethod
    def forward(ctx: Any, handle: Tensor, index: int, x: Tensor, *trained: Tensor) -> Tensor:
        ctx.index = index
        ctx.save_for_backward(handle, x, *trained)  # so autograd notices their changes, and frees the step
        return getattr(handle, _STEP).forward(index, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        handle, x, *trained = ctx.saved_tensors
        return None, None, *getattr(handle, _STEP).backward(ctx.index, x, trained, grad)


_apply = _compat.bare_apply(_Replay)


class _Pass:
    """All that a step's backward needs. `tensors` are those of the watch, and `context` the further arguments'."""

    def __init__(self, number: int, state: State, stack: Stack, tensors: list[Tensor], context: list[Tensor]) -> None:
        self.number, self.watch, self.stack, self.tensors, self.context = number, state.watch, stack, tensors, context
        device = stack.arena.pool.device.type
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self._checked: int | None = None  # the backward pass in which the tensors were found in place

    def forward(self, index: int, x: Tensor) -> Tensor:
        self.stack.arena.forward(self.number, index)
        return self.stack.layers[index].forward(x)

    def backward(self, index: int, x: Tensor, trained: Sequence[Tensor], grad: Tensor) -> Sequence[Any]:
        graphs, task = self.stack.layers[index], _compat.graph_task_id()
        if self._checked != task and self.watch.is_in_place():
            self._checked = task
        with capture.LOCK:
            unusual = _compat.modes_active() or _compat.functorch_active() or not _compat.has_storage(grad)
            if self._checked != task or torch.is_grad_enabled() or unusual:
                return self._without_graphs(graphs, x, trained, grad)
            self.stack.load(self.number, self.context)
            return graphs.backward(x, grad, not self.stack.arena.backward(self.number, index))

    def _without_graphs(self, graphs: LayerGraphs, x: Tensor, trained: Sequence[Tensor], grad: Tensor) -> Sequence[Any]:
        """For a second derivative, a batch of gradients, or weights that have moved: the layer runs again."""
        with torch.enable_grad():
            x, aliases = x.view_as(x), {n: each.view_as(each) for n, each in zip(graphs.trained, trained, strict=True)}
        with self.watch.with_its_settings(), graphs.layer.using(aliases):
            with torch.enable_grad(), torch.autocast(*self._autocast):
                output = graphs.layer.run(x, graphs.signature, self.context)
            return layer.gradients(output, grad, [x, *aliases.values()])


class Step:
    """`call` stands for each layer's call, and `finish` follows the last. The caller holds `capture.LOCK` throughout.

    From the first layer that cannot be replayed, the rest run as they are, and `refusal` says why. Nothing is captured
    unless this thread is `alone` in the backbone, since a capture puts aliases in the place of the parameters.
    """

    def __init__(self, stacks: Stacks, state: State, caller: Caller, alone: bool) -> None:
        self.refusal: str | None = None
        self._stacks, self._state, self._caller, self._alone = stacks, state, caller, alone
        self._arguments, self._settings = Arguments(state.device), ambient.settings(state.device)
        self._index = 0
        self._key: Hashable = None
        self._pass: _Pass | None = None
        self._held: dict[Hashable, Any] | None = None  # while a new stack is captured
        self._handle = torch.empty(0, device="cpu")

    def call(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.refusal is None:
            try:
                running, graphs = self._next(module, args, kwargs)
            except Refused as refusal:
                self.refusal = str(refusal)
            else:
                index, self._index = self._index, self._index + 1
                if graphs.has_backward:
                    return _apply(self._handle, index, args[0], *[running.tensors[n] for n in graphs.trained])
                with torch.no_grad():
                    return running.forward(index, args[0])
        presumption.confirm()
        return module(*args, **kwargs)

    def finish(self) -> None:
        presumption.confirm()
        if self.refusal is None and self._pass is None:
            self.refusal = self._state.refusal = "no loop over its layers was found"
        if self.refusal is None and self._held is not None and self._pass is not None:
            self._state.keep(self._key, self._pass.stack)

    def _next(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Pass, LayerGraphs]:
        try:
            if not args or type(x := args[0]) is not Tensor or not x.is_floating_point():
                raise Refused("its layers do not take the hidden states first")
            layout, signature = layer.layout_of(x), self._arguments.signature(args[1:], kwargs)
        except Refused as refusal:  # or each step would extend its rows, and capture the layers before, in vain
            presumption.confirm()
            self._state.refusal = str(refusal)
            raise
        running = self._pass or self._start(x, (self._settings, layout, signature))
        layers = running.stack.layers
        if self._held is not None:
            running.stack.load(running.number, running.context)
            layers.append(self._capture(running, module, x, signature, self._held))
        graphs = layers[self._index] if self._index < len(layers) else None
        if graphs is None or (graphs.layer.module, graphs.layout, graphs.signature) != (module, layout, signature):
            raise Refused("its layers are called in another way than they were captured")
        running.stack.load(running.number, running.context)
        return running, graphs

    def _start(self, x: Tensor, key: Hashable) -> _Pass:
        if (stack := self._state.stacks.get(key)) is None:
            presumption.confirm()
            if not self._alone:
                raise Refused("another thread is running it, which a capture would disturb")
            stack, self._key, self._held = self._stacks.new_stack(self._state, x), key, {}
        number, tensors = next(self._stacks.steps), self._state.watch.tensors()
        self._pass = _Pass(number, self._state, stack, tensors, self._arguments.tensors)
        setattr(self._handle, _STEP, self._pass)
        return self._pass

    def _capture(self, running: _Pass, module: nn.Module, x: Tensor, signature: Hashable, held: Any) -> LayerGraphs:
        """An error of the model's own is raised again when the layer then runs as it is."""
        state, stack = self._state, running.stack
        try:
            with refusing("its capture"):
                if id(module) not in state.layers:
                    if not state.watch.has(module):
                        raise Refused("its loop calls a module that is not in its list of layers")
                    state.layers[id(module)] = Layer(module, running.tensors, self._caller)
                own = state.layers[id(module)]
                self._rehearse(own, x, signature, running, held)
                stack.arena.after_rehearsal()
                return LayerGraphs(stack.arena.pool, own, x, signature, stack.context, running.tensors, held)
        except Refused as refusal:
            held.clear()
            self._stacks.drop(stack.arena)
            state.refusal = OUT_OF_MEMORY if lacks_memory(refusal) else str(refusal)
        if state.refusal == OUT_OF_MEMORY:
            self._stacks.note_shortage()
        raise Refused(state.refusal)

    def _rehearse(self, own: Layer, x: Tensor, signature: Hashable, running: _Pass, held: Any) -> None:
        """Each kind of layer at each size, since its kernels may be new. The first time, each of its ops is watched."""
        if (at_this_size := (own.kind, x.dtype, signature)) in held:
            return
        run = functools.partial(layer.rehearse, own, x, signature, running.context, running.tensors)
        if (kind := (own.kind, self._settings)) in self._state.rehearsed:
            run()
        else:
            rehearsal.watched(run, x.device)
            self._state.rehearsed.add(kind)
        if not self._state.watch.has_its_settings():  # what it stored in a capture would lie in the pool
            raise Refused("its layers change their own attributes")
        held[at_this_size] = None
