"""The one interface: models that are fitted, calibrated and kept in a folder, and defer where they know nothing."""

import contextlib
import functools
import math
import os
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Protocol, TypedDict

from justgoal_kernels.console import log
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.stored import records
from justgoal_kernels.runtime.stored.files import locked, write_record

from ..authoring import model
from . import data
from .bins import Forecast, blend
from .data import Measurement
from .question import Question

FORMAT = 1
NAME, DATA = "forecaster.json", "measurements.json.gz"
KINDS = {"trees": ("trees",), "local": ("local",), "blend": ("trees", "local"), "hosted": ("hosted",)}
LOCAL_MODEL = "Qwen/Qwen2.5-Coder-1.5B"
MIN_ROWS, MIN_FAMILIES = 200, 4  # on one GPU
CALIBRATION = 400  # questions
GROWTH = 1.1  # of the data, for a refit


class Model(Protocol):
    def fit(self, rows: Sequence[Measurement]) -> None: ...
    def predict(self, questions: Sequence[Question]) -> list[Forecast]: ...
    def save(self, folder: Path) -> None: ...
    def load(self, folder: Path, rows: Sequence[Measurement]) -> None: ...


class Recipe(NamedTuple):
    kind: str = "trees"
    model: str | None = None
    base_url: str | None = None
    context: int = 1024  # tokens that a local model reads
    steps: int = 500  # of a local model, before its calibration and again after it


class _Stored(TypedDict):
    kind: Annotated[str, records.among(KINDS)]
    model: str | None
    base_url: str | None
    context: Annotated[int, records.POSITIVE]
    steps: Annotated[int, records.POSITIVE]
    temperatures: dict[str, records.Positive]


@contextlib.contextmanager
def needs_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(f"this needs {error.name}; run `pip install '.[forecast]'` in a checkout") from None


@needs_extra()
def _build(kind: str, recipe: Recipe) -> Model:
    if kind == "trees":
        from .trees import Trees

        return Trees()
    if kind == "local":
        from .local import Local

        return Local(recipe.model or LOCAL_MODEL, recipe.context, recipe.steps)
    from .hosted import Hosted

    return Hosted(recipe.model or model.DEFAULT, recipe.base_url)


def best_temperature(forecasts: Sequence[Forecast], labels: Sequence[int]) -> float:
    """By the log score."""
    pairs = [pair for pair in zip(forecasts, labels, strict=True) if pair[0].probabilities]

    def loss(temperature: float) -> float:
        return -sum(math.log(each.tempered(temperature).probabilities[label] + 1e-12) for each, label in pairs)

    return min((2 ** (step / 4) for step in sorted(range(-4, 13), key=abs)), key=loss)


class Forecaster:
    def __init__(self, recipe: Recipe, rows: Sequence[Measurement]) -> None:
        self.recipe, self.rows = recipe, rows
        self.temperatures = dict.fromkeys(KINDS[recipe.kind], 1.0)
        paired = [row for group in data.grouped(rows, lambda row: row.setting).values() for row in group[1:]]
        self.gpus = Counter(  # those that it knows well enough
            {
                gpu: len(group)
                for gpu, group in data.grouped(paired, lambda row: row.setting[:2]).items()
                if len(group) >= MIN_ROWS and len({row.family for row in group}) >= MIN_FAMILIES
            }
        )

    @functools.cached_property
    def models(self) -> dict[str, Model]:
        return {kind: _build(kind, self.recipe) for kind in KINDS[self.recipe.kind]} if self.gpus else {}

    @classmethod
    def train(cls, recipe: Recipe, rows: Sequence[Measurement]) -> "Forecaster":
        """Calibrates on a quarter of the families, as yet unseen, and then learns from those too."""
        self, families = cls(recipe, rows), sorted({row.family for row in rows})
        random.Random(0).shuffle(families)
        unseen = set(families[::4])
        seen = [row for row in rows if row.family not in unseen]
        checks = data.examples([row for row in rows if row.family in unseen], 2)[:CALIBRATION]
        for kind, each in self.models.items():
            if kind != "hosted" and checks and data.examples(seen, 1):  # hosted answers would have to be paid for
                each.fit(seen)
                questions, labels = zip(*checks, strict=True)
                self.temperatures[kind] = best_temperature(each.predict(questions), labels)
            each.fit(rows)
        return self

    def _obstacle(self, question: Question) -> str | None:
        gpu = question.setting[:2]
        if gpu in self.gpus:
            return None
        if self.gpus and not any(row.setting[:2] == gpu for row in self.rows):
            return f"it has not seen the {gpu[0]}"
        return f"too little data: it needs {MIN_ROWS} measurements from {MIN_FAMILIES} families on the {gpu[0]}"

    def forecast(self, questions: Sequence[Question]) -> list[Forecast]:
        obstacles = list(map(self._obstacle, questions))
        asked = [question for question, obstacle in zip(questions, obstacles, strict=True) if not obstacle]
        opinions = [
            [forecast.tempered(self.temperatures[kind]) for forecast in each.predict(asked)]
            for kind, each in (self.models.items() if asked else ())
        ]
        answers = map(blend, zip(*opinions, strict=True))
        return [Forecast(deferral=obstacle) if obstacle else next(answers) for obstacle in obstacles]

    def save(self, folder: Path) -> None:
        with locked(folder / NAME):
            data.write(folder / DATA, self.rows)
            for each in self.models.values():
                each.save(folder)
            write_record(folder / NAME, {"format": FORMAT, **self.recipe._asdict(), "temperatures": self.temperatures})

    @classmethod
    def load(cls, folder: Path, fresh: Sequence[Measurement] = ()) -> "Forecaster":
        """If the `fresh` measurements add enough to what it knows, it is trained and saved again."""
        recipe, temperatures = read_recipe(folder)
        with contextlib.ExitStack() as stack:
            if os.access(folder, os.W_OK):  # a read-only forecaster can be used, and takes no lock
                stack.enter_context(locked(folder / NAME))
            self = cls(recipe, data.read([folder / DATA]))
            self.temperatures = temperatures
            rows = data.distinct([*self.rows, *fresh])
            if len(rows) <= GROWTH * len(self.rows) and cls(recipe, rows).gpus.keys() == self.gpus.keys():
                for each in self.models.values():
                    each.load(folder, self.rows)
                return self
        log.info("refitting the forecaster on %s", data.census(rows))
        (self := cls.train(recipe, rows)).save(folder)
        return self


def read_recipe(folder: Path) -> tuple[Recipe, dict[str, float]]:
    """With the temperatures."""
    if not (path := folder / NAME).is_file():
        raise UsageError(f"{folder} holds no forecaster; make one with `jg-agent forecast train --out {folder}`")
    record: Any = records.read(path, _Stored, FORMAT)
    recipe, temperatures = Recipe._make(record[name] for name in Recipe._fields), record["temperatures"]
    if set(temperatures) != set(KINDS[recipe.kind]):
        raise UsageError(f"{path}: temperatures should have the keys {', '.join(KINDS[recipe.kind])}")
    return recipe, temperatures
