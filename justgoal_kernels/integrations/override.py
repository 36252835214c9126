"""`override`: sends torch's own calls to our kernels, through its dispatcher."""

import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._config_module import _UNSET_SENTINEL

from ..runtime.modes import disabled_ops
from ..runtime.routing import refuse
from ..runtime.target import INTERPRETING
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

    # After a graph break, Dynamo would compile this frame too. `torch.compiler.disable` would cost time in every call.
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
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

    for replacement in REPLACEMENTS.values():
        getattr(torch.ops.aten, replacement.aten).default._dispatch_cache.clear()
    # Assigning the tag would reach only this thread in newer torch, and would hide the user's own.
    config: Any = torch.compiler.config
    setting = config._config["cache_key_tag"]
    setting.env_value_force = _UNSET_SENTINEL
    if _libraries:
        ops = " ".join(sorted(set(_libraries) - disabled_ops()))
        setting.env_value_force = f"{config.cache_key_tag}[justgoal {__version__} {ops}]"
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()


def _reconcile() -> None:
    if changed := {name for name, count in _holders.items() if count} ^ set(_libraries):
        for name in changed:
            if name in _libraries:
                _libraries.pop(name)._destroy()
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
    return Override(tuple(dict.fromkeys(map(_name_of, ops))) or tuple(REPLACEMENTS))
