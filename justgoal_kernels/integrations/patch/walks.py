"""Quicker forms of the methods of nn.Module that visit every module.

A trainer calls them five times in each step, while the GPU waits, and LoRA brings thousands of modules.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .assumptions import is_library_code

_TORCHS_TRAIN, _TORCHS_WALK = (
    method if is_library_code(method) else None for method in (nn.Module.train, nn.Module.named_modules)
)


def train(self: nn.Module, mode: bool = True) -> nn.Module:
    """torch's sets an attribute of each module, even if all are in that mode already."""
    modules: list[Any] = [self]
    for module in modules:
        if module is not None:
            state = module.__dict__
            if state.get("training") is not mode or "train" in state or type(module).train not in _PLAIN:
                return nn.Module.train(self, mode)
            modules += state["_modules"].values()
    return self if nn.Module.train is _TORCHS_TRAIN else nn.Module.train(self, mode)


def named_modules(
    self: nn.Module, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
) -> Iterator[tuple[str, nn.Module]]:
    """torch's starts a generator for each module, and passes each result up through those of all its parents."""
    if torch.compiler.is_compiling() or nn.Module.named_modules is not _TORCHS_WALK:
        return nn.Module.named_modules(self, memo, prefix, remove_duplicate)
    return _walk(self, set() if memo is None else memo, prefix, remove_duplicate)


def _walk(root: nn.Module, memo: set[nn.Module], prefix: str, remove_duplicate: bool) -> Iterator[tuple[str, Any]]:
    """Like torch's, it reads a module's children after yielding it, so a caller may replace them on the way."""
    levels: list[tuple[str, Iterator[tuple[str, Any]]]] = [("", iter([(prefix, root)]))]
    while levels:
        start, children = levels[-1]
        for name, module in children:
            if module is None:
                continue
            path, state = start + name, module.__dict__
            if module is not root and (type(module).named_modules not in _PLAIN or "named_modules" in state):
                yield from module.named_modules(memo, path, remove_duplicate)
            elif module not in memo:
                if remove_duplicate:
                    memo.add(module)
                yield path, module
                if inner := state["_modules"]:
                    levels.append((path and path + ".", iter(inner.items())))
                    break
        else:
            levels.pop()


_PLAIN = (_TORCHS_WALK, _TORCHS_TRAIN, named_modules, train)


def methods_for(base: type) -> dict[str, Any]:
    """Those that the class leaves to torch."""
    return {each.__name__: each for each in (train, named_modules) if getattr(base, each.__name__) in _PLAIN}
