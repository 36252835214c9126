"""Whether a class of PEFT's or bitsandbytes' is one that versions.py describes, and still runs its own code."""

import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from ..patch import probe
from ..patch.assumptions import Assumptions
from ..patch.probe import Refused
from . import versions

_recognised: dict[type, Assumptions] = {}


def _own_code(cls: Any, known: versions.Known) -> Assumptions:
    """Raises `Refused` unless each function that a call reaches comes from the class's own package."""
    package, bindings = cls.__module__.partition(".")[0], []
    methods = [name for name in ("forward", *known.methods) if hasattr(cls, name)]
    for owner, name in [*((cls, name) for name in methods), *((sys.modules[m], n) for m, n in known.functions)]:
        value = getattr(owner, name)
        function = value.fget if isinstance(value, property) else value
        if not isinstance(function, FunctionType) or function.__globals__["__name__"].partition(".")[0] != package:
            raise Refused(f"another library has replaced its {name}")
        bindings.append((owner, name, value))
    if unknown := sorted(set(inspect.unwrap(cls.forward).__code__.co_names) - known.names):
        raise Refused(f"in this version of {package} its forward uses {unknown[0]}, which is not known")
    if cls.__call__ is not nn.Module.__call__:
        raise Refused("its class has a __call__ of its own")
    unshadowed = [(name, None) for name in methods if not isinstance(getattr(cls, name), property)]
    return Assumptions((*bindings, (cls, "__call__", cls.__call__)), tuple(unshadowed))


def code_obstacle(layer: Any, confirm: Callable[[type], None] | None = None) -> str | None:
    """For a layer of a class in `versions.KNOWN`. `confirm` probes that class, and raises `Refused`."""
    cls = type(layer)
    if cls in _recognised and _recognised[cls].broken(layer) is None:
        return None
    try:
        assumed = _own_code(cls, versions.KNOWN[versions.key(layer)])
        if confirm is not None:
            with probe.probing():
                probe.remembered(("peft", assumed), lambda: confirm(cls))
    except Refused as refusal:
        return str(refusal)
    _recognised[cls] = assumed
    return assumed.broken(layer)
