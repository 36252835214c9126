"""Keeps quantised copies of weights from call to call, where memory is to spare. Results are the same without them.

A write through `.data`, a kept address or a replayed CUDA graph leaves no trace on the host. So every use of the copies
starts with `refresh_fp8`, which looks at the weight on the device. This file decides only which copies exist.
"""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .... import _compat
from ....ops.fp8.refresh import Copies, refresh_fp8
from ....ops.fp8.weights import Weight
from ..autocast import dtype_for
from ..guards import PLAN
from . import room, support

PART = "fp8_copies"
# Tokens times a weight's elements. Below it the GEMMs take under half a millisecond, and the host may be the limit.
MIN_WORK = 2**36
_TOO_SMALL = "its calls are so small that the host's time to check them would outweigh the gain"
_NO_ROOM = "too little of the GPU's memory is to spare"


class _Counts:
    def __init__(self) -> None:
        self.backwards = 0  # it grows with each that a new weight is waiting for
        self.reviews: Counter[torch.device] = Counter()
        self.changes = 0  # reviews that made or dropped copies


class _Capturing(threading.local):
    used: list["_Held"] | None = None


class _Held:
    """Autograd saves aliases with versions of their own, since a forward may come between another and its backward."""

    def __init__(self, shape: torch.Size, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.copies = Copies.empty(shape, device)
            self.aliases = [each.data for each in self.copies[:3]]

    def refreshed(self, weight: Tensor) -> Weight:
        data, scale, transposed = self.aliases
        if weight.is_contiguous():
            refresh_fp8(weight, self.copies)
            return Weight(weight, data, scale, transposed)
        refresh_fp8(weight.mT, self.copies)
        return Weight(weight, transposed, scale.mT, data)


class _Entry:
    """A weight that has been used in training. It does not keep that weight alive."""

    def __init__(self, weight: Tensor) -> None:
        self.shape, self.device = (weight if weight.is_contiguous() else weight.mT).shape, weight.device
        self.trained, self._backwards = weight.requires_grad, _counts.backwards
        self.wanted = self.lacks_room = False
        self.held: _Held | None = None
        self._reviews = -1  # as counted at its latest use

    @property
    def is_new(self) -> bool:
        """Whether no backward has shown yet how much memory its steps need."""
        return self._backwards == _counts.backwards

    def note_use(self, x: Tensor) -> None:
        """A second use since the latest review stands for the start of another step."""
        if self.is_new and x.grad_fn is not None:
            x.grad_fn.register_prehook(_count_backward)
        if self._reviews == _counts.reviews[self.device]:
            review(self.device)
        self._reviews = _counts.reviews[self.device]


_counts, _capturing, _lock = _Counts(), _Capturing(), threading.Lock()
_entries: weakref.WeakSet[_Entry] = weakref.WeakSet()
# By a checkpoint's frame: which weights had copies. Its recomputation must save as many tensors, come what may.
_in_checkpoints: weakref.WeakKeyDictionary[Any, dict[Hashable, bool]] = weakref.WeakKeyDictionary()


def _on_default_stream(device: torch.device) -> bool:
    """Which orders all uses of the copies, and is never captured."""
    return device.type != "cuda" or not _compat.current_raw_stream(device.index)


def changes() -> int:
    """How often copies have been made or dropped."""
    return _counts.changes


def review(device: torch.device, for_graphs: bool = False) -> None:
    """Between steps, makes the copies that there is room for, or drops all. In graphs, calls of any size gain."""
    if _entries and _compat.graph_task_id() < 0 and not _compat.modes_active() and _on_default_stream(device):
        with _lock:
            _counts.reviews[device] += 1
            entries = [each for each in _entries if each.device == device and not each.is_new]
            for entry in entries:
                entry.wanted |= for_graphs
            if any([each.wanted for each in entries]):
                _counts.changes += _adjust(entries, room.usage(device))


def _adjust(entries: list[_Entry], now: room.Usage) -> bool:
    if room.is_short(now) and any([each.held for each in entries]):
        for entry in entries:
            entry.held, entry.lacks_room = None, entry.wanted
        return True
    lacking = [each for each in entries if each.wanted and each.held is None]
    for entry in lacking:
        entry.lacks_room = True
    trained = sum([each.shape.numel() for each in entries if each.trained])
    if not lacking or not room.fits(now, 2 * sum([each.shape.numel() for each in lacking]), trained):
        return False
    with contextlib.suppress(torch.OutOfMemoryError):  # another process took the room, as the next review will see
        for entry in lacking:
            entry.held, entry.lacks_room = _Held(entry.shape, entry.device), False
    return True


@contextlib.contextmanager
def capturing() -> Iterator[list[_Held]]:
    """Around the rehearsal or the capture of graphs for the default stream. They must keep the list alive."""
    used: list[_Held] = []
    _capturing.used = used
    try:
        yield used
    finally:
        _capturing.used = None


def _count_backward(*_: Any) -> None:
    _counts.backwards += 1


def _obstacle(owner: nn.Module, weight: Tensor, x: Tensor) -> str | None:
    if _compat.is_managed_by_fsdp(owner):
        return "FSDP gathers its weight at each step"
    if type(weight) is not nn.Parameter and type(_compat.base_of(weight)) is not nn.Parameter:
        return "its weight is no parameter"
    if not (weight.is_contiguous() or weight.mT.is_contiguous()):
        return "its weight is not contiguous"
    if weight.dtype not in (dtype_for(x) or x.dtype, torch.float32):
        return "autocast rounds its weight first"
    if _compat.saved_tensors_hooks(True) and _compat.current_checkpoint() is None:
        return "saved-tensor hooks or a selective checkpoint would get the copies too"
    if _capturing.used is None and not _on_default_stream(weight.device):
        return "it runs on another stream than the default one, or in your own CUDA graph"
    return None


class Kept:
    """Those of one plan. They go with the plan, or with a weight's memory.

    Other memory has other copies, so that a new weight cannot overwrite what a pending backward has of the old one.
    """

    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[Any, dict[Hashable, _Entry]] = weakref.WeakKeyDictionary()
        self._refusal: str | None = None  # of the latest call
        self._is_known = False  # to reviews, so that a small call has nothing to do here

    def _entry(self, weight: Tensor) -> _Entry | None:
        storage, layout = weight.untyped_storage(), (weight.storage_offset(), weight.shape, weight.stride())
        if (entry := self._by_storage.get(storage, {}).get(layout)) is None and torch.is_grad_enabled():
            self._refusal = support.kernel_obstacle(support.REFRESH, weight.device, weight.dtype, (weight.shape,))
            if self._refusal is None:
                entry = self._by_storage.setdefault(storage, {})[layout] = _Entry(weight)
                with _lock:
                    _entries.add(entry)
        return entry

    def find(self, owner: nn.Module, weight: Tensor, x: Tensor) -> _Held | None:
        pays = _capturing.used is not None or x.shape[:-1].numel() * weight.numel() >= MIN_WORK
        if not pays and self._is_known and self._by_storage:
            return None
        self._refusal = _obstacle(owner, weight, x)
        if self._refusal or (entry := self._entry(weight)) is None:
            return None
        self._is_known = not entry.is_new
        if _capturing.used is None:
            entry.note_use(x)
        if not pays:
            return None
        entry.wanted = True
        if (checkpoint := _compat.current_checkpoint()) is None:
            return entry.held
        had = _in_checkpoints.setdefault(checkpoint.frame, {}).setdefault((self, weight.shape), entry.held is not None)
        return (entry.held or _Held(entry.shape, entry.device)) if had else None

    def status(self) -> list[tuple[str, str, str | None]]:
        """For the report, once there is something to say."""
        entries = [each for layouts in self._by_storage.values() for each in layouts.values() if not each.is_new]
        reasons = [_NO_ROOM if each.lacks_room else None if each.wanted else _TOO_SMALL for each in entries]
        reason = self._refusal or next(filter(None, reasons), None)
        return [(PART, PART, reason)] if reason or any([each.held for each in entries]) else []


def with_copies(owner: Any, weight: Any, x: Tensor) -> Any:
    """For a weight that is about to multiply x in FP8: a `Weight` with fresh copies if it has some, and else itself."""
    if torch.compiler.is_compiling() or not isinstance(weight, Tensor) or not room.is_measured(weight.device):
        return weight
    if (kept := owner.__dict__[PLAN].fp8_copies) is None or (held := kept.find(owner, weight, x)) is None:
        return weight
    if _capturing.used is not None:
        _capturing.used.append(held)
    return held.refreshed(weight)
