"""What the commands show. Results go to standard output, and progress is logged to standard error."""

import contextlib
import io
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

log = logging.getLogger("justgoal_kernels")
_MAX_CELL = 400  # characters


def one_line(text: str) -> str:
    """Models and users write some of this text, so nothing in it may drive the terminal."""
    return "".join(filter(str.isprintable, " ".join(text.split())))


class _OneLineFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return one_line(super().format(record))


@contextlib.contextmanager
def showing_progress(form: str = "%(asctime)s %(message)s") -> Iterator[None]:
    """For the length of a command, or of a job in another process."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a character that the terminal lacks must not end a run
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLineFormatter(form, "%H:%M:%S"))
    before = log.handlers, log.level, log.propagate
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.handlers, level, log.propagate = before
        log.setLevel(level)


@contextlib.contextmanager
def progress_bar(title: str, total: int, unit: str, done: int = 0) -> Iterator[Any]:
    """A `tqdm` bar, with the log above it. Into a file or a pipe it is drawn seldom."""
    from tqdm.contrib.logging import tqdm_logging_redirect  # the gate runs on nodes that have only torch

    seconds = 0.1 if sys.stderr.isatty() else 30
    options = {"desc": title, "total": total, "unit": unit, "initial": done, "mininterval": seconds, "maxinterval": 60}
    with tqdm_logging_redirect(**options, loggers=[log]) as bar:
        yield bar


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown that also reads well in a terminal."""
    lines = [header, ["---"] * len(header), *rows]
    cells = [[one_line(text)[:_MAX_CELL].replace("|", "\\|") for text in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    widths[-1] = 0  # the last column may be long
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)
