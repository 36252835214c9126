"""Gradient-boosted trees on the compile report and the constants. They read no code."""

import math
from collections.abc import Sequence
from pathlib import Path

from sklearn.ensemble import HistGradientBoostingClassifier

from .bins import BINS, Forecast
from .data import Measurement, examples
from .question import Question

INCUMBENTS = 4  # for each measurement
FLOOR = 1e-3  # for every bin, also one that the data never showed


def _features(question: Question) -> dict[str, float]:
    setting, candidate, incumbent = question
    ours, theirs = ({k: math.log2(v) for k, v in e.code.numbers.items() if v > 0} for e in (candidate, incumbent))
    changes = {f"{name} change": ours[name] - theirs[name] for name in ours if name in theirs}
    found = {
        "capability": setting.capability,
        "width": setting.width,
        "bytes": setting.bytes,
        "intensity": setting.flops / max(setting.bytes, 1),
        "bandwidth": setting.bytes / incumbent.us if incumbent.us else 0,
        "CUDA": candidate.language == "CUDA",
        "same source": candidate.code.structure == incumbent.code.structure,
        "more functions": len(candidate.functions) - len(incumbent.functions),
        "distance": sum(map(abs, changes.values())),
    }
    for name, new, old in zip(
        ("registers", "spilled", "shared"), candidate.resources, incumbent.resources, strict=True
    ):
        found |= {name: new, f"incumbent {name}": old, f"{name} ratio": (new + 1) / (old + 1)}
    return found | ours | changes


class Trees:
    def _table(self, features: Sequence[dict[str, float]]) -> list[list[float]]:
        return [[each.get(name, math.nan) for name in self._names] for each in features]

    def fit(self, rows: Sequence[Measurement]) -> None:
        drawn = examples(rows, INCUMBENTS)
        features = [_features(each.question) for each in drawn]
        self._names: list[str] = sorted({name for each in features for name in each})
        self._trees = HistGradientBoostingClassifier(
            max_iter=60, max_depth=4, min_samples_leaf=40, l2_regularization=5, early_stopping=False, random_state=0
        )
        self._trees.fit(self._table(features), [each.label for each in drawn])

    def predict(self, questions: Sequence[Question]) -> list[Forecast]:
        shares = self._trees.predict_proba(self._table(list(map(_features, questions))))
        by_bin = [dict(zip(self._trees.classes_, row, strict=False)) for row in shares]
        return [Forecast.of([row.get(index, 0) + FLOOR for index in range(len(BINS))]) for row in by_bin]

    def save(self, folder: Path) -> None:
        """Fitting again takes seconds, and a pickle would neither be safe to share nor outlast an upgrade."""

    def load(self, folder: Path, rows: Sequence[Measurement]) -> None:
        self.fit(rows)
