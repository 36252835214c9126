"""Replays the one-token steps of `generate`, whose loop stays transformers' own. A graph lasts for one such call."""

import contextlib
import functools
import textwrap
import threading
import weakref
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat import any_autocast
from ..graphs import ambient, capture, threads
from ..patch.fastpath import Callee, Guarded, Known, SitePath, note
from ..patch.guards import PLAN, no_guard
from ..patch.options import option
from ..patch.probe import Refused
from . import calls, decode_graph, masks, versions
from .decode_cache import LayerMask, Mask, length_of
from .decode_graph import Call, StepGraph

PART = "decoding"
# What a capture costs beyond the step that it serves, and a model's first one with its rehearsal, in ordinary steps.
CAPTURE_STEPS, FIRST_CAPTURE_STEPS = 3, 8
_BEAM_BYTES = 2**30  # beam search copies the whole cache beside the buffers
_RECAST_PER_LAYER = 2**26  # parameters, whose casts take the GPU about half as long as the layer takes the host


class _Generation:
    """One call of `generate`."""

    def __init__(self) -> None:
        self.decoders: weakref.WeakKeyDictionary[Any, _Decoder] = weakref.WeakKeyDictionary()  # by cache
        self.devices: set[torch.device] = set()
        self.limits = versions.Limits()
        self.keeps_casts = any_autocast() and torch.is_autocast_cache_enabled()

    def end(self) -> None:
        for decoder in list(self.decoders.values()):
            with contextlib.suppress(torch.OutOfMemoryError):  # which leaves the cache its views
                decoder.drop(compact=True)
        for device in self.devices:
            decode_graph.shared_pool(device).trim()


class _Current(threading.local):
    generation: _Generation | None = None


_current = _Current()
_latest_steps: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()  # of a backbone's generation


def _recasts_too_much(backbone: Any) -> bool:
    cast = sum(each.numel() for each in backbone.parameters() if each.dtype is torch.float32 and each.requires_grad)
    return cast > _RECAST_PER_LAYER * backbone.config.num_hidden_layers


class _Decoder:
    """Decides, for the steps on one cache, when to capture."""

    def __init__(self, backbone: nn.Module) -> None:
        self.graph: StepGraph | None = None
        self._steps_before = _latest_steps.get(backbone, 0)
        self._steps = self._replays = self._failures = self._retry_at = 0

    def drop(self, compact: bool = False) -> None:
        if self.graph is not None:
            buffers, self.graph = self.graph.buffers, None
            buffers.release(compact)

    def fail(self) -> None:
        """Each time it waits twice as long, so that a model which keeps changing is not captured at every step."""
        self.drop()
        self._failures += 1
        self._retry_at = self._steps + 2 ** (self._failures + 1)

    def is_due(self) -> bool:
        """Counts a step."""
        self._steps += 1
        return self._steps >= self._retry_at

    def step(self, call: Call, generation: _Generation, forced: bool) -> Any:
        """The output, or None for the model's own step. Raises `Refused`."""
        left, _latest_steps[call.backbone] = generation.limits.most - self._steps + 1, self._steps
        try:
            self._provide_graph(call, generation, left, forced)
        except torch.OutOfMemoryError:  # not so in a replay, which may have changed recurrent states
            raise Refused("memory ran out") from None
        if self.graph is None:
            return None
        if (output := self.graph.replay(call)) is None:
            raise Refused("its modules changed during the generation")
        self._replays += 1
        note(call.backbone, PART, None)
        return output

    def _provide_graph(self, call: Call, generation: _Generation, left: int, forced: bool) -> None:
        if self.graph is not None:
            if not self.graph.serves(call):
                raise Refused("its weights, its arguments or torch's settings changed during the generation")
            if self.graph.buffers.hold(call.cache) or self.graph.buffers.reload(call.cache, left):
                return
            self.drop()
        if not forced and (reason := self._reason_to_wait(call, generation, left)):
            note(call.backbone, PART, None if self._replays else reason)
        else:
            self._capture(call, generation, left, forced)

    def _reason_to_wait(self, call: Call, generation: _Generation, left: int) -> str | None:
        """Unless more tokens are sure to come, it first spends on ordinary steps what a capture would cost.

        After a generation that was too short to pay, it waits until this one has outlasted it.
        """
        if threads.others_use_torch():
            return threads.DISTURBED
        cost = CAPTURE_STEPS if decode_graph.was_rehearsed(call.backbone) else FIRST_CAPTURE_STEPS
        wait = cost + (self._steps_before if self._steps_before <= 3 * cost else 0)
        if left < 2 * cost or (self._steps <= wait and generation.limits.least - self._steps < 2 * cost):
            return "too few tokens were generated to pay for a capture"
        return None

    def _capture(self, call: Call, generation: _Generation, left: int, forced: bool) -> None:
        graph = StepGraph(call, left)
        if not forced and generation.limits.beams and graph.buffers.bytes > _BEAM_BYTES:
            raise Refused("beam search would hold its large cache twice")
        if not forced and generation.keeps_casts and _recasts_too_much(call.backbone):
            raise Refused("a graph would cast its large float32 weights at each step, and autocast does so only once")
        self.graph = graph
        generation.devices.add(call.device)
        try:
            graph.capture(call)
        except (Refused, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise Refused(f"its capture failed: {textwrap.shorten(str(error), 160)}") from None


def _one_token(given: dict[str, Any]) -> Tensor | None:
    tokens = versions.tokens_in(given)
    return tokens if type(tokens) is Tensor and tokens.ndim > 1 and tokens.shape[1] == 1 else None


def _mask(given: Any, backbone: Any, shape: tuple[int, int]) -> Mask:
    if given is None or (type(given) is Tensor and given.shape == shape):
        return given
    if type(given) is dict and given.keys() <= versions.LAYER_TYPE_SLIDES.keys():
        windows = {name: versions.mask_window(backbone.config, versions.LAYER_TYPE_SLIDES[name]) for name in given}
        plain = all([each is None or (type(each) is Tensor and each.dtype is torch.bool) for each in given.values()])
        if plain and len(set(windows.values())) == len(given):
            return {name: LayerMask(windows[name], each) for name, each in given.items()}
    raise Refused("its attention_mask is neither a padding mask of all tokens, nor sdpa's for each type of layer")


def _call(forward: Any, backbone: Any, given: dict[str, Any], cache_name: str, tokens: Tensor) -> Call:
    """Raises `Refused` for a call that no graph can serve."""
    tensors, options, cache = {}, {}, given[cache_name]
    for name, value in given.items():
        if name in versions.STEP_TENSORS and type(value) is Tensor:
            tensors[name] = value
        elif name not in (cache_name, "attention_mask"):
            if value is not None and (name not in versions.STEP_OPTIONS or isinstance(value, Tensor)):
                raise Refused(f"it was given {name}")
            options[name] = value
    if options.get("output_attentions") or versions.collects_outputs():
        raise Refused("attention weights are asked for, or its caller collects its layers' outputs")
    if torch.is_grad_enabled():
        raise Refused("gradients are enabled")
    mask = _mask(given.get("attention_mask"), backbone, (len(tokens), length_of(cache) + 1))
    if any([each.device != tokens.device for each in tensors.values()]):
        raise Refused("its arguments are on several devices")
    if reason := ambient.obstacle(tokens.device):
        raise Refused(reason)
    return Call(forward, backbone, cache_name, cache, mask, tensors, options, tokens.device)


def _replayed(forward: Any, backbone: Any, given: dict[str, Any], generation: _Generation, known: Known) -> Any:
    """The output of a step, or None if the forward must run."""
    name = next((name for name in versions.CACHE_VARIABLES if isinstance(given.get(name), versions.Cache)), None)
    graphs = option(backbone.__dict__[PLAN].skip, "graphs")
    if name is None or graphs is False:
        return None
    cache, tokens = given[name], _one_token(given)
    if type(cache) is not versions.DynamicCache:  # and so it may have no hash
        if tokens is not None and capture.serves(tokens.device):
            note(backbone, PART, f"its cache is a {type(cache).__name__}")
        return None
    decoder = generation.decoders.get(cache)
    if tokens is None:
        if decoder is not None and decoder.graph is not None:
            decoder.fail()
        return None
    if decoder is None:
        if not capture.serves(tokens.device):
            return None
        decoder = generation.decoders[cache] = _Decoder(backbone)
    if not decoder.is_due():
        return None
    try:
        calls.require_our_masks(known)
        return decoder.step(_call(forward, backbone, given, name, tokens), generation, bool(graphs))
    except Refused as refusal:
        note(backbone, PART, str(refusal))
        decoder.fail()
        return None


def _around(forward: Any, known: Known) -> Any:
    names = calls.parameters(known) or []
    if set(versions.CACHE_VARIABLES).isdisjoint(names):
        return None

    def replaying(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (generation := _current.generation) is not None:
            if (given := calls.arguments(names, args, kwargs)) is not None:
                if (output := _replayed(forward, self, given, generation, known)) is not None:
                    return output
        return forward(self, *args, **kwargs)

    return replaying


STEP = SitePath(PART, (), masks.makers, also=("attention", "masks", "graphs"), around=_around)


def _methods(base: Any) -> dict[str, Any]:
    """They only look on, and call whatever the class has at the time."""

    @functools.wraps(base.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return base.generate(self, *args, **kwargs)
        outer, generation = _current.generation, _Generation()
        with capture.LOCK:  # a thread that wakes up during another's capture waits for its end
            _current.generation = generation
        try:
            return base.generate(self, *args, **kwargs)
        finally:
            _current.generation = outer
            generation.end()

    def check_lengths(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and _current.generation is not None:
            _current.generation.limits = versions.limits(*args)
        return getattr(base, versions.CHECKS_LENGTHS)(self, *args, **kwargs)

    return {"generate": generate} | (
        {versions.CHECKS_LENGTHS: check_lengths} if hasattr(base, versions.CHECKS_LENGTHS) else {}
    )


def _backbones(module: nn.Module, forward: FunctionType) -> Guarded:
    if isinstance(module, versions.GenerationMixin):
        if any(STEP in getattr(each.__dict__.get(PLAN), "paths", ()) for each in module.modules()):
            yield Callee("", "backbone", pure=False), no_guard


def _generates(forward: Any, known: Known) -> Any:
    return forward if known.of("backbone") else None


GENERATE = SitePath(PART, (), _backbones, around=_generates, methods=_methods)
