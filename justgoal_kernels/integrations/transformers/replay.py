"""Replays a backbone's layers from CUDA graphs, on rows that are extended to one of a few lengths."""

import ast
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..graphs import PART, capture, presumption
from ..graphs.step import Step
from ..patch import syntax
from ..patch.fastpath import Known, SitePath, note
from ..patch.guards import PLAN
from ..patch.probe import Refused
from . import calls, extension, masks, versions
from .replay_guards import Decision, Replay, decide, steady_state

# A layer that draws no random numbers recomputes the same in every mode, and a capture can neither read the
# generator's state nor ask a reentrant checkpoint for its gradients.
_CHECKPOINT = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class _Running(threading.local):
    step: Step | None = None


_running = _Running()
_unlocked: list[int] = []  # the ids of the backbones that threads are running outside `capture.LOCK`


def is_running() -> bool:
    """Whether this thread is in a step that is replayed."""
    return _running.step is not None


def replaying(layer: Any) -> Any:
    """The layer, or in a step that is replayed what stands for it."""
    if torch.compiler.is_compiling() or _running.step is None or not isinstance(layer, nn.Module):
        return layer
    return functools.partial(_running.step.call, layer)


def _sites(tree: ast.FunctionDef, known: Known) -> Iterator[syntax.Edit]:
    """The one call of a loop's own variable."""
    found = [
        node
        for loop in tree.body
        if isinstance(loop, ast.For)
        for node in ast.walk(loop)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and syntax.mentions(loop.target, node.func.id)
    ]
    if len(found) == 1 and known.of("mask maker") and calls.parameters(known):
        yield {found[0].func: syntax.wrapped(replaying, found[0].func)}


def _call(layer: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not versions.is_checkpointed(layer):
        return layer(x, *args, **kwargs)
    if (options := versions.checkpoint_options(layer)) is None:
        raise Refused("its layers are checkpointed in a way of their own")
    if options.get("use_reentrant") is not False and torch.is_grad_enabled() and not x.requires_grad:
        raise Refused("its reentrant checkpoints get no input that needs a gradient")
    state = vars(layer)
    own, state[versions.CHECKPOINT_FUNCTION] = state[versions.CHECKPOINT_FUNCTION], _CHECKPOINT
    try:
        return layer(x, *args, **kwargs)
    finally:
        state[versions.CHECKPOINT_FUNCTION] = own


def _extended(backbone: Any, forward: Any, given: dict[str, Any], extra: int) -> Any:
    given = {name: value for name, value in given.items() if name not in versions.LOSS_ARGUMENTS}
    return extension.shortened(forward(backbone, **extension.extended(backbone.config, given, extra)), extra)


def _replayed(backbone: Any, forward: Any, given: dict[str, Any], extra: int, replay: Replay) -> Any:
    outer, step = _running.step, Step(replay.stacks, replay.state, _call, alone=id(backbone) not in _unlocked)
    try:
        _running.step = step
        output = _extended(backbone, forward, given, extra)
    finally:
        _running.step = outer
    step.finish()
    if step.refusal is None:
        replay.lengths.captured.add(replay.length)
    note(backbone, PART, step.refusal)
    return output


def _decision(backbone: Any, forward: Any, given: dict[str, Any], known: Known) -> Decision:
    try:
        return decide(backbone, forward, given, known)
    except Refused as refusal:
        note(backbone, PART, str(refusal))
        return Decision()


def _around(forward: Any, known: Known) -> Any:
    if (names := calls.parameters(known)) is None:
        return None

    def replayed(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or PLAN not in self.__dict__:
            return forward(self, *args, **kwargs)
        if (given := calls.arguments(names, args, kwargs)) is None:
            return forward(self, *args, **kwargs)
        with capture.LOCK:  # a thread that comes during another's capture waits for its end
            extra, replay = _decision(self, forward, given, known)
            if replay is not None:
                return _replayed(self, forward, given, extra, replay)
            presumption.confirm()
            _unlocked.append(id(self))
        try:
            return _extended(self, forward, given, extra) if extra else forward(self, *args, **kwargs)
        finally:
            _unlocked.remove(id(self))

    return replayed


def _around_padding(forward: Any, known: Known) -> Any:
    """A call that starts again must also decide anew whether it may lose its padding."""

    def presuming(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(self, *args, **kwargs)
        presumption.confirm()  # that of a backbone around this one
        if (state := steady_state(self)) is not None:
            with contextlib.suppress(presumption.Outdated), presumption.presuming(state):
                return forward(self, *args, **kwargs)
        return forward(self, *args, **kwargs)

    return presuming if calls.parameters(known) else None


PATH = SitePath(PART, (), masks.makers, _sites, also=("attention", "masks"), around=_around)
PRESUMING = SitePath(PART, (), masks.makers, also=PATH.also, around=_around_padding)
