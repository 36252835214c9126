"""Pickles and copies of patched modules. They hold the patch's options alone, and are patched again as they load."""

import functools
from typing import Any

from .guards import PLAN
from .install import install
from .probe import probing

FORMAT_1_PLAN = "_jg_plan"  # an attribute in the pickles of version 0.1.0


def reduced(module: Any, base: type) -> Any:
    state = {name: value for name, value in module.__getstate__().items() if name != PLAN}
    return loading, (base, module.__dict__[PLAN].skip), state


@functools.cache
def _loading_class(base: Any, skip: tuple[str, ...]) -> type:
    def set_state(self: Any, state: dict[str, Any]) -> None:
        """Its children have loaded by now."""
        self.__class__ = base
        self.__setstate__({name: value for name, value in state.items() if name != FORMAT_1_PLAN})
        with probing():
            install(self, skip)

    return type(base.__name__, (base,), {"__setstate__": set_state})


def loading(base: type, skip: tuple[str, ...]) -> Any:
    """Pickles name this function."""
    return object.__new__(_loading_class(base, skip))
