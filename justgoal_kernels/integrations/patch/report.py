"""What `patch` did and did not do. A report follows its model, so it also shows what has been bypassed since."""

import copy
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from . import subclass
from .guards import PLAN, REPLACED_FORWARD, forward_obstacle
from .plans import Plan, Status


class Entry(NamedTuple):
    what: str  # an op, or for something that does not run its part
    name: str  # as in `named_modules`
    cls: str
    reason: str | None  # why it does not run
    bypassed: bool = False  # it did when the model was patched


class _Patched:
    def __init__(self, name: str, module: nn.Module) -> None:
        self.name, self.cls, self.module = name, type(module).__name__, weakref.ref(module)
        self.at_first = self.latest = self._status(module)

    @staticmethod
    def _status(module: nn.Module) -> list[Status]:
        plan: Plan = module.__dict__[PLAN]
        reason = subclass.detour(module)
        if forward_obstacle(module) and id(module.__dict__["forward"]) != plan.reached_through:
            reason = reason or f"{REPLACED_FORWARD}, and has not called ours"
        found = [*plan.status(module), *(plan.adopted.status() if plan.adopted else ())]
        found += map(Status._make, plan.fp8_copies.status() if plan.fp8_copies else ())
        return [status._replace(reason=reason or status.reason) for status in found]

    def entries(self) -> Iterator[Entry]:
        """Those of a module that is gone are the last that were seen."""
        if (module := self.module()) is not None and PLAN in module.__dict__:
            self.latest = self._status(module)
        elif module is not None:
            self.latest = [status._replace(reason="it has been unpatched") for status in self.latest]
        ran = {status.op for status in self.at_first if status.reason is None}
        for part, op, reason in self.latest:
            yield Entry(part if reason else op, self.name, self.cls, reason, bool(reason) and op in ran)


class Report:
    def __init__(self) -> None:
        self._patched: list[_Patched] = []
        self._left: list[Entry] = []

    def watch(self, name: str, module: nn.Module) -> None:
        self._patched.append(_Patched(name, module))

    def leave(self, part: str, name: str, module: nn.Module, reason: str) -> None:
        self._left.append(Entry(part, name, type(module).__name__, reason))

    @property
    def entries(self) -> list[Entry]:
        return list(dict.fromkeys([*(entry for each in self._patched for entry in each.entries()), *self._left]))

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
        """All that runs the model's own code, whether from the start or since."""
        return [entry for entry in self.entries if entry.reason is not None]

    @property
    def bypassed(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.bypassed]

    def __repr__(self) -> str:
        sections: dict[str, list[str]] = {"Swapped": [], "Left alone": [], "Bypassed since": []}
        for entry, count in Counter(entry._replace(name="") for entry in self.entries).items():
            title = "Bypassed since" if entry.bypassed else "Left alone" if entry.reason else "Swapped"
            line = f"  {entry.what:21} {count} x {entry.cls}"
            sections[title].append(f"{line}: {entry.reason}" if entry.reason else line)
        text = ["\n".join([f"{title}:", *lines]) for title, lines in sections.items() if lines]
        return "\n".join(text if sections["Swapped"] else ["Swapped: nothing", *text])

    def frozen(self) -> "Report":
        """As it reads now."""
        return copy.copy(self)

    def __getstate__(self) -> dict[str, list[Entry]]:
        """A copy no longer follows the model."""
        return {"_patched": [], "_left": self.entries}
