"""A goal's progress in the log: one line for each step, under the goal's name."""

from justgoal_kernels.console import log, one_line

WIDTH = 200


def show(label: str, text: str, width: int | None = WIDTH) -> None:
    line = one_line(text)
    log.info("[%s] %s", label, line if width is None or len(line) <= width else line[: width - 3] + "...")


class Echo:
    """Shows a program's output as it comes, up to a number of lines."""

    def __init__(self, label: str, lines: int = 2000) -> None:
        self._label, self._left, self._pending = label, lines, b""

    def __call__(self, chunk: bytes) -> None:
        *lines, rest = (self._pending + chunk).split(b"\n")
        self._pending = rest[: 4 * WIDTH]
        for line in list(filter(bytes.strip, lines))[: self._left]:
            self._left -= 1
            show(self._label, line.decode(errors="replace"))
