"""How an op's contenders are declared."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from justgoal_kernels.gate.baselines import torch_functions
from justgoal_kernels.runtime.definition import OPS

Function = Callable[[Any], Any]  # the forward's inputs -> a result, or a sequence of them
Peer = Callable[[Any], Function | None]  # given a case's inputs; None if it has no such form


class Contest(NamedTuple):
    peers: dict[str, Peer]  # "jg" comes first, and runs under jg.strict()
    tiny: dict[str, Any]  # for host cost: a call so small that the GPU is never the limit
    tokens: str | None  # the size that grows, to see how time and memory follow
    eager: Peer | None = None  # torch's eager expression, unless that is the peer "torch"


def always(function: Function) -> Peer:
    return lambda _: function


def compiled(op: str) -> Peer:
    return lambda _: torch_functions(OPS[op])["compile"]


def imported(module: str, call: Callable[[Any, Any], Any]) -> Peer:
    """`call(the module, the inputs)`."""

    def peer(_: Any) -> Function:
        library = importlib.import_module(module)
        return lambda a: call(library, a)

    return peer


def liger(call: Callable[[Any, Any], Any]) -> Peer:
    return imported("liger_kernel.transformers.functional", call)
