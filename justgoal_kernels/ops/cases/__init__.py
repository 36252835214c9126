"""Each op's cases, in a module of its name. A model that writes kernels gets the library without this folder."""

import importlib
from collections.abc import Callable, Sequence

from ...runtime.specs.cases import Case


def cases_in(module: str) -> Callable[[], Sequence[Case]]:
    """For `Op.load_cases`. The module is imported at first use, so it may import its op's constants."""
    return lambda: importlib.import_module(f"{__name__}.{module}").cases()
