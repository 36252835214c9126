"""Limits on tokens, turns and time. Each goal keeps what it has spent in its own folder, so any worker can add up."""

import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from justgoal_kernels.runtime.stored import records
from justgoal_kernels.runtime.stored.files import write_record

FORMAT = 1
_NAME = "spent.json"


class Amount(NamedTuple):
    tokens: float = 0  # all that requests read and wrote, cached or not
    turns: float = 0
    seconds: float = 0

    def __str__(self) -> str:
        return f"{self.turns:.0f} turns, {self.tokens:,.0f} tokens, {self.seconds / 60:.1f} min"


class Limits(NamedTuple):
    goal: Amount
    run: Amount = Amount(math.inf, math.inf, math.inf)
    began: float = 0.0  # by the wall clock, which workers share; the run's time counts from here


def spent_on(folder: Path) -> Amount:
    if not (path := folder / _NAME).exists():
        return Amount()
    return records.read(path, Amount, FORMAT)


def total(goals: Iterable[Path]) -> Amount:
    return Amount(*map(sum, zip(*map(spent_on, goals), strict=True)))


class Budget:
    """One goal's account. The other goals of its run lie beside `folder`."""

    def __init__(self, folder: Path, limits: Limits) -> None:
        self._folder, self._limits = folder, limits
        self._saved, self._saved_at = spent_on(folder), time.monotonic()

    @property
    def spent(self) -> Amount:
        return self._saved._replace(seconds=self._saved.seconds + time.monotonic() - self._saved_at)

    def charge(self, tokens: int = 0, turns: int = 0) -> None:
        spent = self.spent
        self._saved, self._saved_at = (
            Amount(spent.tokens + tokens, spent.turns + turns, spent.seconds),
            time.monotonic(),
        )
        write_record(self._folder / _NAME, {"format": FORMAT, **self._saved._asdict()})

    def tick(self) -> None:
        """Saves the time now and then, so that a kill forgets little of it."""
        if time.monotonic() - self._saved_at > 10:
            self.charge()

    def _left(self) -> dict[str, Amount]:
        run = total(self._folder.parent.glob("*"))._replace(seconds=time.time() - self._limits.began)
        accounts = {"run": (self._limits.run, run), "goal": (self._limits.goal, self.spent)}
        return {name: Amount(*(a - b for a, b in zip(*pair, strict=True))) for name, pair in accounts.items()}

    def left(self) -> Amount:
        return Amount(*map(min, *self._left().values()))

    def reached(self) -> str | None:
        """The option whose limit has been reached, if any."""
        for scope, left in self._left().items():
            for unit, amount in zip(("tokens", "turns", "minutes"), left, strict=True):
                if amount <= 0:
                    return f"--{scope}-{unit}"
        return None
