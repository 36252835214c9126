"""The switches that change where calls go: `strict()` and JG_DISABLE."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import UsageError
from ..specs.definition import OPS, Op, find_op


class _State(threading.local):
    def __init__(self) -> None:
        self.strict = False
        self.observer: Callable[[Op, Any], None] | None = None


state = _State()


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Runs generated kernels even where torch is faster, and raises `FallbackError` instead of falling back.

    It applies to calls on this thread, and to their backward passes wherever and whenever those run.
    """
    before, state.strict = state.strict, True
    try:
        yield
    finally:
        state.strict = before


@contextlib.contextmanager
def observed(observer: Callable[[Op, Any], None]) -> Iterator[None]:
    """Shows each eager call on this thread to `observer(op, the forward's inputs)` before it runs."""
    before, state.observer = state.observer, observer
    try:
        yield
    finally:
        state.observer = before


def disabled_ops() -> set[str]:
    setting = os.environ.get("JG_DISABLE", "").strip().lower()
    if setting in ("", "0", "false", "no", "off"):
        return set()
    if setting in ("1", "true", "yes", "on", "all"):
        return set(OPS)
    try:
        named = {find_op(name).name for name in setting.replace(",", " ").split()}
    except UsageError as error:
        raise UsageError(f"JG_DISABLE should be 1 or a list of ops: {error}") from None
    return named | {"dropout_attention"} if "attention" in named else named
