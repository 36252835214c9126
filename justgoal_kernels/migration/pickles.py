"""A pickle names a function by its module. This finds the public functions where those of release 0.1.0 name them."""

import sys
from types import ModuleType

from .. import ops
from ..runtime.specs.definition import OPS

_MOVED = ("glu", "gated_mlp", "grouped_mm", "moe")  # each op had a module of its name


def register_old_modules() -> None:
    for name in _MOVED:
        module = ModuleType(f"{ops.__name__}.{name}")
        vars(module).update(OPS[name].functions)
        sys.modules[module.__name__] = module
