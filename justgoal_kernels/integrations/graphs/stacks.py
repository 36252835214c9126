"""The graphs that a backbone keeps: for each state of its modules and each size, those of all its layers in order."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..patch.fp8 import copies
from ..patch.probe import Refused
from . import ambient, capture, presumption, threads
from .layer import Layer, LayerGraphs
from .sizes import Lengths
from .watch import Watch

MAX_STATES = 4  # such as training and evaluation, each with adapters and without
MAX_LAYERS = 1024  # in all stacks of one state. The driver keeps some kilobytes for each of their launches.
OUT_OF_MEMORY = "the GPU's memory has run out"
_PATIENCE = 8
_STEADY = 4  # training steps in a row, after which their state is presumed. A wrong guess costs one forward.
_HEAVY = 0.25  # a pool's share of the reserved memory, from which it is not left to grow
_HEADROOM = 1.3  # of a pool's first block, for the longer batches to come


class Arena:
    """A pool that stacks take turns in. What a step's layers saved there lasts until another step's layer runs."""

    def __init__(self, device: torch.device) -> None:
        self.pool, self.largest = capture.Pool(device), 0
        self._reserved: int | None = torch.cuda.memory_reserved()  # until the first capture
        self._step: int | None = None
        self._depth = 0  # the layers of that step, from the first, whose saved tensors are there

    def after_rehearsal(self) -> None:
        """The memory that the first rehearsal took is about what a layer needs, and moves to the pool."""
        if self._reserved is not None:
            taken, self._reserved = torch.cuda.memory_reserved() - self._reserved, None
            torch.cuda.empty_cache()
            self.pool.reserve(int(_HEADROOM * max(taken, 0)))

    def forward(self, step: int, index: int) -> None:
        self._step = step if index == 0 or (self._step == step and self._depth == index) else None
        self._depth = index + 1

    def backward(self, step: int, index: int) -> bool:
        """Whether the layer's saved tensors are there. It overwrites them, and those of the layers after it."""
        saved = self._step == step and self._depth > index
        self._step, self._depth = step if saved else None, index
        return saved


class Stack:
    """`context` has the buffers from which its graphs read the layers' further arguments."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.layers: list[LayerGraphs] = []
        self.context: list[Tensor] = []
        self._loaded = (-1, 0)

    def load(self, step: int, tensors: list[Tensor]) -> None:
        """Fills those buffers, unless they hold this step's tensors already."""
        if self._loaded != (step, len(tensors)):
            start = self._loaded[1] if self._loaded[0] == step else 0
            self.context += [torch.empty_like(each) for each in tensors[len(self.context) :]]
            for buffer, tensor in zip(self.context[start:], tensors[start:], strict=False):
                buffer.copy_(tensor)
            self._loaded = step, len(tensors)


class State:
    """A backbone's modules as they are now, or as they may be again."""

    def __init__(self, roots: list[Any], watch: Watch, device: torch.device) -> None:
        self.roots, self.watch, self.device, self.calls = roots, watch, device, 0
        self.streak = 0  # the latest calls in grad mode that found it
        self.refusal: str | None = None
        self.stacks: dict[Hashable, Stack] = {}
        self.lengths: dict[Hashable, Lengths] = defaultdict(Lengths)  # by the kind of batch
        self.layers: dict[int, Layer] = {}  # by the module's id
        self.rehearsed: set[Hashable] = set()
        self.findings: Any = None  # the caller's own, about these modules

    def keep(self, key: Hashable, stack: Stack) -> None:
        """Once all its layers are captured."""
        self.stacks[key] = stack

    def is_now(self, roots: list[Any]) -> bool:
        if list(map(id, roots)) != list(map(id, self.roots)):
            return False
        return self.watch.is_in_place() if self is presumption.unconfirmed() else self.watch.holds()


class Stacks:
    """Of one backbone. Only `forced` ones are captured again after a lack of memory."""

    def __init__(self, forced: bool) -> None:
        self.forced, self.steps = forced, itertools.count()
        self._states: list[State] = []
        self._arenas: dict[bool, Arena] = {}  # by grad mode, so that a reference pass overwrites no saved tensor
        self._shortages: int | None = None  # as counted at the first capture
        self._fp8_changes = 0
        self._refusal: str | None = None
        self._misses = 0  # calls in a row that found the modules in no known state
        self._unwatchable: str | None = None

    def release(self) -> None:
        """A backward that is still to come keeps the graphs that it needs."""
        self._states, self._arenas, self._shortages = [], {}, None

    def note_shortage(self) -> None:
        self.release()
        self._refusal = None if self.forced else OUT_OF_MEMORY
        torch.cuda.empty_cache()

    def release_after_shortage(self) -> None:
        """Wherever in the process it was, the pools may have caused it."""
        if self._shortages is not None and self._shortages != ambient.shortages():
            self.note_shortage()

    def release_after_fp8_changes(self) -> bool:
        """Whether it did. A replay would neither use new copies of the weights, nor give up those that were dropped."""
        before, self._fp8_changes = self._fp8_changes, copies.changes()
        if outdated := before != self._fp8_changes and bool(self._arenas):
            self.release()
        return outdated

    def steady(self) -> State | None:
        """The state that a call in grad mode is likely to find, if it has graphs."""
        return next((each for each in self._states if each.streak >= _STEADY and each.stacks), None)

    def state(self, roots: list[Any], device: torch.device) -> State:
        """Raises `Refused`."""
        if self._refusal:
            raise Refused(self._refusal)
        if (state := next((each for each in self._states if each.is_now(roots)), None)) is None:
            presumption.confirm()
            state = self._new_state(roots, device)
        else:
            self._misses = 0
        for each in self._states if torch.is_grad_enabled() else ():
            each.streak = each.streak + 1 if each is state else 0
        self._states = [state, *(each for each in self._states if each is not state)]
        return state

    def _new_state(self, roots: list[Any], device: torch.device) -> State:
        """A new watch takes as long as a step, so a model that keeps changing gets one only now and then."""
        self._states = [each for each in self._states if each.watch.is_in_place()][: MAX_STATES - 1]
        self._misses += 1
        if self._misses > _PATIENCE and self._misses % _PATIENCE**2:
            raise Refused(self._unwatchable or "its modules change from step to step")
        try:
            self._unwatchable = None
            return State(roots, Watch(roots, device, _releasing(self)), device)
        except Refused as refusal:
            self._unwatchable = str(refusal)
            raise

    def drop(self, arena: Arena) -> None:
        self._arenas = {mode: each for mode, each in self._arenas.items() if each is not arena}
        for state in self._states:
            state.stacks = {key: stack for key, stack in state.stacks.items() if stack.arena is not arena}
            for lengths in state.lengths.values():
                lengths.captured.clear()

    def new_stack(self, state: State, x: Tensor) -> Stack:
        """Raises `Refused`."""
        if sum(len(stack.layers) for stack in state.stacks.values()) >= MAX_LAYERS:
            raise Refused(f"it has graphs for {len(state.stacks)} other sizes and settings")
        if not self.forced and threads.others_use_torch():
            raise Refused(threads.DISTURBED)
        mode, device = torch.is_grad_enabled(), x.device
        if mode not in self._arenas or self._arenas[mode].largest < x.numel():
            if not self.forced and capture.spare_bytes(device) < 0:
                raise Refused("too little of the GPU's memory is free")
            if mode in self._arenas and self._arenas[mode].pool.bytes > _HEAVY * torch.cuda.memory_reserved():
                self.drop(self._arenas[mode])  # its blocks are too small, and would stay beside the new ones
        if mode not in self._arenas:
            torch.cuda.empty_cache()  # of the blocks that the layers have used so far
            self._arenas[mode], self._shortages = Arena(device), ambient.shortages()
        arena = self._arenas[mode]
        arena.largest = max(arena.largest, x.numel())
        return Stack(arena)


def _releasing(stacks: Stacks) -> Any:
    """A callback that does not keep them alive."""
    method = weakref.WeakMethod(stacks.release)
    return lambda _: (release := method()) and release()
