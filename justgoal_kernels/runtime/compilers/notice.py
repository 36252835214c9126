"""Says once why a program pauses, when a call of an op first finds a kernel missing from the compile cache.

The commands and the gate compile on purpose, and show their own progress.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator

from ...console import log
from ..stored.files import cache_dir

_caller_waits = contextvars.ContextVar("caller_waits", default=False)


@contextlib.contextmanager
def caller_waiting() -> Iterator[None]:
    """Around the compilation that a call of an op causes."""
    token = _caller_waits.set(True)
    try:
        yield
    finally:
        _caller_waits.reset(token)


def report_miss() -> None:
    if _caller_waits.get():
        _announce()


@functools.cache
def _announce() -> None:
    # Python shows nothing below a warning in a program that has not set up logging.
    log.warning(
        "justgoal_kernels is compiling its kernels, which takes seconds at the first use of each. "
        "They are kept in %s for later runs; `jg precompile` fills that cache ahead of time.",
        cache_dir(),
    )
