"""Captures CUDA graphs into a pool of memory that they share.

The driver captures them, since torch's own capture takes over the random generator, which other threads may be using,
and does not recover from a failure. A graph that draws random numbers is therefore an error.
"""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from ... import _compat
from ...runtime import branches
from ...runtime.plans.target import missing_compilers, target_of

# Around each capture, and each replay with the copies into and out of its memory. All graphs share cuBLAS's workspace.
LOCK = threading.RLock()

_Result = TypeVar("_Result")
_pools: weakref.WeakSet["Pool"] = weakref.WeakSet()


def serves(device: torch.device) -> bool:
    return _compat.CAN_CAPTURE and device.type == "cuda" and target_of(device) is not None and not missing_compilers()


def pooled_bytes() -> int:
    """Of all pools. torch counts them as reserved, but not as allocated."""
    return sum(pool.bytes for pool in _pools)


def spare_bytes(device: torch.device) -> int:
    """What would still be free on the device if all that torch keeps for reuse were needed twice."""
    return torch.cuda.mem_get_info(device)[0] - torch.cuda.memory_reserved(device) + torch.cuda.memory_allocated(device)


@contextlib.contextmanager
def _allocating_from(device: torch.device, handle: Any) -> Iterator[None]:
    """On this thread. Each use counts as one hold on the pool, until `release_pool`."""
    _compat.begin_allocating_to_pool(device.index, handle)
    try:
        yield
    finally:
        _compat.end_allocating_to_pool(device.index, handle)


class CaptureStream:
    """A stream that nothing else uses, with a cuBLAS workspace that stays ours even after torch has dropped it."""

    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver as cu

        from ...runtime.plans.driver import checked

        self._cu, self._checked, self._workspaces = cu, checked, torch.cuda.graph_pool_handle()
        self._operand = torch.zeros(16, 16, dtype=torch.bfloat16, device=device)
        self._handle = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.stream = torch.cuda.ExternalStream(int(self._handle))

    def provide_workspace(self) -> None:
        """torch allocates one at a stream's first GEMM on each thread, and again after anyone has had it drop them."""
        square, uncast = self._operand, torch.autocast("cuda", enabled=False)
        with torch.cuda.stream(self.stream), _allocating_from(square.device, self._workspaces), uncast:
            torch.addmm(square[0], square, square).mm(square)

    def capture(self, function: Callable[[], _Result]) -> tuple[Callable[[], None], _Result]:
        cu, checked, device = self._cu, self._checked, self._operand.device.index
        checked(cu.cuStreamBeginCapture(self._handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            result = function()
        except BaseException:
            if not (ended := cu.cuStreamEndCapture(self._handle))[0]:
                cu.cuGraphDestroy(ended[1])
            raise
        graph = checked(cu.cuStreamEndCapture(self._handle))
        try:
            executable = checked(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)

        def replay() -> None:
            checked(cu.cuGraphLaunch(executable, _compat.current_raw_stream(device)))

        weakref.finalize(replay, cu.cuGraphExecDestroy, executable).atexit = False
        return replay, result


_capture_stream, _branch_stream = functools.cache(CaptureStream), functools.cache(CaptureStream)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A finaliser that waits for the GPU would spoil the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Pool:
    """A replay may overwrite all of its memory, except that of tensors which were alive throughout its capture.

    Keep it for as long as its graphs and what was borrowed from it. Then `torch.cuda.empty_cache()` frees its memory,
    as torch does itself before it runs out.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._handle = device, torch.cuda.graph_pool_handle()
        with _allocating_from(device, self._handle):
            weakref.finalize(self, _compat.release_pool, device.index, self._handle).atexit = False
        _pools.add(self)

    @contextlib.contextmanager
    def _allocating_on(self, side: CaptureStream) -> Iterator[None]:
        with torch.cuda.stream(side.stream), _allocating_from(self.device, self._handle):
            _compat.release_pool(self.device.index, self._handle)  # the first hold is enough
            yield

    def capture(self, function: Callable[[], _Result]) -> tuple[Callable[[], None], _Result]:
        """A function that replays the work of this one, which does not run now; and its result, yet to be filled.

        Rehearse it first.
        """
        with LOCK, _no_collection(), torch.cuda.device(self.device):
            side, branch = _capture_stream(self.device), _branch_stream(self.device)
            side.provide_workspace()
            branch.provide_workspace()
            with self._allocating_on(side), branches.allowed(branch.stream):
                return side.capture(function)

    def reserve(self, nbytes: int) -> None:
        """Adds one free block. Captures of every size can split it, where blocks of their own would suit one size."""
        with LOCK, torch.cuda.device(self.device), self._allocating_on(_capture_stream(self.device)):
            torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    @property
    def bytes(self) -> int:
        """Reading it takes milliseconds."""
        return sum(segment["total_size"] for segment in torch.cuda.memory_snapshot(self._handle, False))

    def borrow(self, tensor: Tensor) -> Tensor:
        """For use between replays, a tensor on the memory of one that a capture made. It keeps no later capture out."""
        storage = tensor.untyped_storage()
        unowned = _compat.storage_at(storage.data_ptr(), self.device, storage.nbytes())
        with torch.inference_mode(False):
            empty = torch.empty(0, dtype=tensor.dtype, device=self.device)
            return empty.set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())
