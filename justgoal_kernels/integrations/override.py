"""`override`: sends torch's own calls to our kernels, through its dispatcher."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat import CAN_OVERRIDE, destroy_library, hide_from_dynamo, invalidate_compiled
from ..runtime.dispatch.modes import disabled_ops
from ..runtime.dispatch.routing import refuse
from ..runtime.plans.target import INTERPRETING
from .aten import REPLACEMENTS, is_strict

# Autograd's key serves training and the compilers' traces, and the device's key serves inference_mode. Kernels for the
# ops that these decompose into would miss Inductor, which has its own rules for those.
_KEYS = ("AutogradCPU", "CPU") if INTERPRETING else ("AutogradCUDA", "CUDA")

_lock = threading.Lock()
_holders: Counter[str] = Counter()
_libraries: dict[str, torch.library.Library] = {}


def _kernel(name: str, original: Any) -> Callable[..., Tensor]:
    replacement = REPLACEMENTS[name].function

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Tensor:
        # An exported program should load where this library is not installed.
        result = "torch.export is at work" if torch.compiler.is_exporting() else replacement(*args, **kwargs)
        if not isinstance(result, str):
            return result
        output = original.call_boxed(keys, *args, **kwargs)  # first, so that an invalid call gets torch's error
        refuse(name, result, is_strict(args[0]))
        return output

    hide_from_dynamo(kernel.__code__)  # after a graph break, it would compile this frame too
    return kernel


def _install(name: str) -> torch.library.Library:
    aten, library = REPLACEMENTS[name].aten, torch.library.Library("aten", "IMPL")
    # Both are saved first: a kernel for the device changes what autograd's key resolves to.
    originals = [torch.library.get_kernel(f"aten::{aten}", key) for key in _KEYS]
    for key, original in zip(_KEYS, originals, strict=True):
        library.impl(aten, _kernel(name, original), key, with_keyset=True, allow_override=True)
    return library


def _tell_compiler() -> None:
    """Its graphs name only torch's ops, so none of its caches would notice the change."""
    from .. import __version__

    overloads = [getattr(torch.ops.aten, replacement.aten).default for replacement in REPLACEMENTS.values()]
    ops = " ".join(sorted(set(_libraries) - disabled_ops())) if _libraries else None
    invalidate_compiled(overloads, None if ops is None else f"justgoal {__version__} {ops}")


def _reconcile() -> None:
    if changed := {name for name, count in _holders.items() if count} ^ set(_libraries):
        for name in changed:
            if name in _libraries:
                destroy_library(_libraries.pop(name))
            else:
                _libraries[name] = _install(name)
        _tell_compiler()


class Override:
    """A hold on the overrides of `ops`. An op goes back to torch when the last hold on it is removed."""

    def __init__(self, ops: tuple[str, ...]) -> None:
        self.ops, self._held = ops, True
        with _lock:
            _holders.update(ops)
            _reconcile()

    def remove(self) -> None:
        with _lock:
            if self._held:
                self._held = False
                _holders.subtract(self.ops)
                _reconcile()

    def __enter__(self) -> "Override":
        if not self._held:
            raise RuntimeError("this override has been removed; call jg.override() again")
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<override of {', '.join(self.ops)}{'' if self._held else ', removed'}>"


def _name_of(op: Any) -> str:
    given = op if isinstance(op, str) else getattr(op, "__name__", None)
    for name, replacement in REPLACEMENTS.items():
        if given in (name, replacement.aten):
            return name
    raise ValueError(f"cannot override {given or op!r}; the ops are {', '.join(REPLACEMENTS)}")


def override(*ops: str | Callable[..., Any]) -> Override:
    """Sends `F.rms_norm`, `F.layer_norm`, `F.cross_entropy` and `F.scaled_dot_product_attention` to our kernels.

    `ops` narrows that to some of them, by name or by function. It holds from now on, in every thread, until the handle
    is removed or its `with` block ends. Calls that no kernel covers, or that torch runs faster, stay with torch.
    """
    disabled_ops()  # a wrong JG_DISABLE is reported before anything changes
    names = tuple(dict.fromkeys(map(_name_of, ops))) or tuple(REPLACEMENTS)
    if not CAN_OVERRIDE:
        warnings.warn(f"torch {torch.__version__} lacks what overrides need, so its ops stay its own", stacklevel=2)
    return Override(names if CAN_OVERRIDE else ())
