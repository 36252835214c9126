"""Puts independent kernels side by side in a graph that we are capturing, where one alone would not fill the GPU.

Anywhere else, and wherever autograd records, the same calls run one after the other.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

_Result = TypeVar("_Result")


class _Branching(threading.local):
    stream: Any = None


_branching = _Branching()


@contextlib.contextmanager
def allowed(stream: Any) -> Iterator[None]:
    """Around a capture. Branches run on this stream, which nothing else may use."""
    _branching.stream = stream
    try:
        yield
    finally:
        _branching.stream = None


def are_allowed() -> bool:
    return not torch.compiler.is_compiling() and _branching.stream is not None and not torch.is_grad_enabled()


class Branch:
    """What it runs starts after all earlier work, and ends with the `with` block.

    So memory that either stream frees is safe to reuse, except that of the arguments, which it holds until then.
    """

    def __enter__(self) -> "Branch":
        self._held: list[Any] = []
        return self

    def run(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """The rest of the block must not write what it reads, nor touch what it writes."""
        if not are_allowed():
            return function(*args)
        _branching.stream.wait_stream(torch.cuda.current_stream())
        self._held.append(args)
        with torch.cuda.stream(_branching.stream):
            return function(*args)

    def __exit__(self, *_: object) -> None:
        if self._held:
            torch.cuda.current_stream().wait_stream(_branching.stream)
            self._held.clear()


def side_by_side(function: Callable[[Any], _Result], operands: Sequence[Any]) -> list[_Result]:
    """`function` of each. The first runs beside the others."""
    if not are_allowed():
        return [function(each) for each in operands]
    with Branch() as branch:
        others = [branch.run(function, each) for each in operands[1:]]
        return [function(operands[0]), *others]
