"""What `patch` did and did not do."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn


class Entry(NamedTuple):
    what: str  # an op, or for a part that was left alone its kind
    name: str  # as in `named_modules`
    cls: str
    reason: str | None  # why it was left alone


@dataclass(repr=False)
class Report:
    entries: list[Entry] = field(default_factory=list)

    def add(self, what: str, name: str, module: nn.Module, reason: str | None = None) -> None:
        self.entries.append(Entry(what, name, type(module).__name__, reason))

    @property
    def swapped(self) -> dict[str, list[str]]:
        """The names of the modules, by the op that they now run."""
        found: dict[str, list[str]] = {}
        for entry in self.entries:
            if entry.reason is None:
                found.setdefault(entry.what, []).append(entry.name)
        return found

    @property
    def left(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.reason is not None]

    def __repr__(self) -> str:
        counts = Counter((entry.what, entry.cls, entry.reason) for entry in self.entries)
        swapped = [f"  {what:21} {n} x {cls}" for (what, cls, reason), n in counts.items() if reason is None]
        left = [f"  {what:21} {n} x {cls}: {reason}" for (what, cls, reason), n in counts.items() if reason]
        return "\n".join(
            ["Swapped:" if swapped else "Swapped: nothing", *swapped, *["Left alone:"] * bool(left), *left]
        )
