"""Compares a model's modules only after its graphs have been launched, so that the GPU does not wait for that.

A replay runs none of the layers' Python, and its result can be dropped. All else that rests on their state has to
`confirm` it first.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .stacks import State


class Outdated(Exception):
    """The modules are not as presumed. The call has to start again."""


class _Presumed(threading.local):
    state: "State | None" = None


_presumed = _Presumed()


@contextlib.contextmanager
def presuming(state: "State") -> Iterator[None]:
    """Around one call of a backbone, which must `confirm` the state before it returns."""
    _presumed.state = state
    try:
        yield
    finally:
        _presumed.state = None


def unconfirmed() -> "State | None":
    """The state that is only presumed so far, or None."""
    return _presumed.state


def confirm() -> None:
    """Raises `Outdated`."""
    state, _presumed.state = _presumed.state, None
    if state is not None and not state.watch.holds():
        state.streak = 0
        raise Outdated
