"""Live progress: one line for each step, under the name of its goal."""

import sys

WIDTH = 200


def emit(text: str) -> None:
    """A character that the terminal's encoding lacks must not end a run."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def one_line(text: str) -> str:
    """Models write some of this text, so nothing in it may drive the terminal."""
    return "".join(filter(str.isprintable, " ".join(text.split())))


def show(label: str, text: str, width: int | None = WIDTH) -> None:
    line = one_line(text)
    emit(f"[{label}] {line if width is None or len(line) <= width else line[: width - 3] + '...'}")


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
