"""A backbone's one-token step on one cache, as a CUDA graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat import has_global_hooks
from ..graphs import ambient, capture, rehearsal
from ..graphs.undoing import undone
from ..graphs.watch import Watch
from ..patch.assumptions import Assumptions
from ..patch.probe import Refused, refusing
from . import known_modules, versions
from .decode_cache import Buffers, Mask
from .decode_step import StepCache
from .verdicts import Verdicts

_KEPT_POOL_BYTES = 2**26


class Call(NamedTuple):
    """A call of the backbone with one token in each row."""

    forward: Callable[..., Any]
    backbone: nn.Module
    cache_name: str
    cache: Any
    mask: Mask
    tensors: dict[str, Tensor]
    options: dict[str, Any]
    device: torch.device

    def kind(self) -> tuple[Any, ...]:
        """All that decides which code runs, apart from the modules."""
        tensors = tuple([(name, each.ndim, each.dtype) for name, each in self.tensors.items()])
        mask = tuple([(name, each.window) for name, each in self.mask.items()]) if type(self.mask) is dict else None
        return (
            self.forward,
            mask or type(self.mask),
            tensors,
            repr(self.options),
            self.device,
            ambient.settings(self.device, masked=True),
        )

    def signature(self) -> tuple[Any, ...]:
        return id(self.backbone), self.kind(), [each.shape for each in self.tensors.values()]


class Verdict:
    """What is known of a backbone's step, for as long as its modules, code and config stay the same."""

    def __init__(self, code: Assumptions) -> None:
        self.code, self.rehearsed = code, False
        self.refusal: str | None = None


_verdicts = Verdicts[Verdict]()


def was_rehearsed(backbone: nn.Module) -> bool:
    return any(each.rehearsed for each in _verdicts.of(backbone))


def _verdict(call: Call) -> Verdict:
    backbone: Any = call.backbone
    outline = known_modules.outline(backbone)
    if known_modules.is_sharded(outline):
        raise Refused("FSDP gathers its weights at each step")
    known_modules.require_known_attributes(backbone)
    key = call.kind(), outline, repr(vars(backbone.config)), tuple(map(type, call.cache.layers))
    if (verdict := _verdicts.get(backbone, key, Verdict)).refusal:
        raise Refused(verdict.refusal)
    return verdict


class _SharedPool:
    """One for all steps on a device, since torch would keep a new one's memory after each generation."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._bytes, self._pool = device, 0, capture.Pool(device)

    def capture(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], None], Any]:
        """The pool, which the caller must keep; the replay; and the output that it fills."""
        with capture.LOCK:
            before = self._reserved()
            try:
                replay, output = self._pool.capture(function)
            finally:
                self._bytes += max(self._reserved() - before, 0)
            return self._pool, replay, _rebuilt(output, self._pool.borrow, StepCache([], None))

    def _reserved(self) -> int:
        return torch.cuda.memory_reserved(self._device) if self._device.type == "cuda" else 0

    def trim(self) -> None:
        """Only a small one stays."""
        if self._bytes > _KEPT_POOL_BYTES:
            with capture.LOCK:
                self._pool, self._bytes = capture.Pool(self._device), 0
                torch.cuda.empty_cache()


shared_pool = functools.cache(_SharedPool)


@contextlib.contextmanager
def _no_cached_casts() -> Iterator[None]:
    """Autocast frees its copies of the weights when it likes, so a graph makes its own."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _rebuilt(output: Any, convert: Callable[[Tensor], Tensor], cache: Any) -> Any:
    """A step's output, with other tensors and another cache."""
    if type(output) is Tensor:
        return convert(output)
    if output is None or isinstance(output, StepCache):
        return None if output is None else cache
    if isinstance(output, versions.ModelOutput):
        return type(output)(**{name: _rebuilt(value, convert, cache) for name, value in output.items()})
    if type(output) is tuple:
        return tuple([_rebuilt(each, convert, cache) for each in output])
    raise Refused(f"it returns a {type(output).__name__}")


class StepGraph:
    """It keeps neither the cache nor the weights alive. Making one raises `Refused`, and changes nothing."""

    def __init__(self, call: Call, steps_left: int) -> None:
        self.buffers = Buffers(call.cache, call.device, steps_left)
        self._verdict, self._signature = _verdict(call), call.signature()
        self._watch = Watch([call.backbone], call.device)
        self._inputs = {name: each.clone() for name, each in call.tensors.items()}

    def capture(self, call: Call) -> None:
        """Moves the cache's tensors into the buffers. Whatever it raises, they keep their values."""
        self.buffers.load()
        self.buffers.prepare(call.mask)
        with _no_cached_casts():
            if not self._verdict.rehearsed:
                self._rehearse(call)
            step = functools.partial(self._step, call)
            self._pool, self._replay, self._output = shared_pool(call.device).capture(step)

    def _step(self, call: Call) -> Any:
        cache = self.buffers.step_cache(call.mask)
        given = {call.cache_name: cache, "attention_mask": cache.padding}
        output = call.forward(call.backbone, **self._inputs, **given, **call.options)
        self.buffers.confirm(cache)
        return output

    def _rehearse(self, call: Call) -> None:
        try:
            with undone(call.backbone, self.buffers.states()), refusing("a rehearsal", torch.OutOfMemoryError):
                _rebuilt(rehearsal.watched(functools.partial(self._step, call), call.device), Tensor.detach, None)
                if not self._watch.holds():
                    raise Refused("a step changes the attributes of its modules")
        except Refused as refusal:
            self._verdict.refusal = str(refusal)
            raise
        self._verdict.rehearsed = True

    def serves(self, call: Call) -> bool:
        """Whether a replay may start. It can still turn out to be of no use."""
        return call.signature() == self._signature and self._watch.is_in_place()

    def _is_current(self, call: Call) -> bool:
        return self._watch.holds() and not (has_global_hooks() or self._verdict.code.broken(call.backbone))

    def replay(self, call: Call) -> Any:
        """The backbone's output, or None if its modules have changed. The cache is then as before.

        They are compared while the GPU works, unless the step overwrites recurrent states.
        """
        if (overwrites := self.buffers.has_states) and not self._is_current(call):
            return None
        for name, tensor in call.tensors.items():
            self._inputs[name].copy_(tensor)
        self.buffers.prepare(call.mask)
        with capture.LOCK:
            self._replay()
            output = _rebuilt(self._output, Tensor.clone, call.cache)  # the next replay overwrites it
        if not (overwrites or self._is_current(call)):
            return None
        self.buffers.advance()
        return output
