"""On an architecture or a Triton that its evidence does not cover, a kernel is checked once before its first use.

This module says when, keeps the check apart from the caller's state, and remembers the verdict. The check itself is
the gate's, in `gate/spot_check.py`.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from typing_extensions import TypedDict

from ..._compat import same_minor
from ..compilers import cache
from ..errors import Postponed, UsageError
from ..plans.target import Target, is_capturing, triton_version
from ..specs.definition import Op
from ..stored import records
from ..stored.files import cache_dir, write_record
from ..stored.tree import Kernel

FORMAT = 1
# (op, kernel, shape class, device, target) -> what is wrong, or None. It raises if it cannot tell.
Check = Callable[[Op, Kernel, str, torch.device, Target], str | None]


class Verdict(TypedDict):
    failure: str | None


_check: Check
_verdicts: dict[tuple[Kernel, str, Target], Verdict | None] = {}


def use(check: Check) -> None:
    """The gate builds on the runtime, so the package hands its check in."""
    global _check
    _check = check


def forget() -> None:
    _verdicts.clear()


def has_evidence(kernel: Kernel, target: Target) -> bool:
    machine = kernel.evidence["machine"]
    return target.interpreted or (
        machine["capability"] == target.capability and same_minor(machine.get("triton"), triton_version())
    )


def _path(kernel: Kernel, shape_class: str, target: Target) -> Path:
    """One file for each verdict, so that ranks need no lock, which one could hold while it waits for another."""
    compilers = triton_version(), torch.version.cuda
    key = cache.key_of(kernel.key, kernel.evidence["hashes"], shape_class, target.arch, target.name, compilers)
    return cache_dir() / "self-checks" / f"{key}.json"


def _stored(path: Path) -> Verdict | None:
    try:
        return records.read(path, Verdict, FORMAT)
    except UsageError:  # absent or damaged, so the kernel is checked again
        return None


def verdict(kernel: Kernel, shape_class: str, target: Target) -> Verdict | None:
    """What an earlier check found, in this process or in another."""
    if (key := (kernel, shape_class, target)) not in _verdicts:
        _verdicts[key] = _stored(_path(*key))
        _warn_of_failure(*key)
    return _verdicts[key]


def _warn_of_failure(kernel: Kernel, shape_class: str, target: Target) -> None:
    if (found := _verdicts[kernel, shape_class, target]) and found["failure"]:
        warnings.warn(
            f"{kernel.label} failed its self-check for the class {shape_class} on {target.name} with Triton "
            f"{triton_version()} ({found['failure']}); using the next best kernel, or torch",
            stacklevel=2,
        )


def run(op: Op, kernel: Kernel, shape_class: str, device: torch.device, target: Target) -> None:
    """Gives the kernel a verdict. A check that cannot finish, as for lack of memory, raises and leaves none."""
    key = kernel, shape_class, target
    if (found := _stored(path := _path(*key))) is None:
        if is_capturing(device):
            raise Postponed(
                f"{kernel.label} must check itself before its first use, which it cannot do while a CUDA graph is "
                "being captured; run the call once before the capture"
            )
        found = Verdict(failure=_isolated(functools.partial(_check, op, kernel, shape_class, device, target), device))
        if found["failure"] or (earlier := _stored(path)) is None:
            with contextlib.suppress(OSError):  # with a read-only cache, each process checks for itself
                write_record(path, {"format": FORMAT, "kernel": kernel.label, "class": shape_class, **found})
        else:
            found = earlier  # another rank was faster, and its failure would stand
    _verdicts[key] = found
    _warn_of_failure(*key)


def _isolated(check: Callable[[], str | None], device: torch.device) -> str | None:
    """Runs it on a new thread, which has none of the caller's autocast, grad mode, hooks, modes or compiler."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def work() -> str | None:
        # The caller may be autograd's own thread for this device, so a reference's backward must not be sent there.
        with torch.autograd.set_multithreading_enabled(False), _on(stream):
            return check()

    with _allowing_nondeterminism(), ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@contextlib.contextmanager
def _on(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """The caller's stream, whose cached memory the caller can use again. The check may synchronise with it."""
    if stream is None:
        yield
        return
    mode = torch.cuda.get_sync_debug_mode()
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        try:
            if mode:
                torch.cuda.set_sync_debug_mode(0)
            stream.synchronize()  # an error of the caller's earlier work is raised here, and not blamed on the kernel
            yield
        finally:
            if mode:
                torch.cuda.set_sync_debug_mode(mode)


@contextlib.contextmanager
def _allowing_nondeterminism() -> Iterator[None]:
    """References use ops that have no deterministic form."""
    forbidden = (
        torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    try:
        if forbidden:
            torch.use_deterministic_algorithms(True, warn_only=True)
        yield
    finally:
        if forbidden:
            torch.use_deterministic_algorithms(True)
