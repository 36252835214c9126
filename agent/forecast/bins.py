"""What a forecast is. The one table of speed-up bins serves prompts and labels alike."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple


class Bin(NamedTuple):
    low: float
    typical: float
    name: str


# A speed-up is the incumbent's time over the candidate's. Searches are decided near 1, so the bins are narrow there.
BINS = (
    Bin(0.0, 0.3, "far_slower"),
    Bin(0.5, 0.63, "much_slower"),
    Bin(0.75, 0.83, "slower"),
    Bin(0.9, 0.93, "somewhat_slower"),
    Bin(0.96, 0.975, "barely_slower"),
    Bin(0.99, 1.0, "level"),
    Bin(1.02, 1.05, "faster"),
    Bin(1.1, 1.25, "much_faster"),
)
UNSURE = 0.2  # a forecast whose likeliest bin has less is deferred


def bin_of(speedup: float) -> int:
    return bisect.bisect_right(BINS, speedup, key=lambda each: each.low) - 1


def legend() -> str:
    highs = [f"to under {each.low:g}" for each in BINS[1:]] + ["up"]
    return "\n".join(f"{each.name}: from {each.low:g} {high}" for each, high in zip(BINS, highs, strict=True))


class Forecast(NamedTuple):
    probabilities: tuple[float, ...] = ()  # by bin; none if there is no forecast at all
    deferral: str | None = None  # why the GPU should decide

    @classmethod
    def of(cls, weights: Sequence[float]) -> "Forecast":
        total = sum(weights)
        if not 0 < total < math.inf:
            return cls(deferral="the model gave no probabilities")
        probabilities = tuple(float(each / total) for each in weights)
        return cls(probabilities, "the forecast is unsure" if max(probabilities) < UNSURE else None)

    @property
    def speedup(self) -> float:
        """The expected one."""
        return sum(share * each.typical for share, each in zip(self.probabilities, BINS, strict=True))

    def tempered(self, temperature: float) -> "Forecast":
        return self if temperature == 1 else Forecast.of([each ** (1 / temperature) for each in self.probabilities])


def blend(forecasts: Sequence[Forecast]) -> Forecast:
    if len(forecasts) == 1 or not all(each.probabilities for each in forecasts):
        return min(forecasts, key=lambda each: len(each.probabilities))
    return Forecast.of(list(map(sum, zip(*(each.probabilities for each in forecasts), strict=True))))
