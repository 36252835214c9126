"""How an op's contenders are declared."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from justgoal_kernels.gate.baselines import torch_functions
from justgoal_kernels.runtime.specs.definition import OPS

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


@functools.cache
def mend_quack() -> None:
    from quack.gemm_runtime import identity

    exact = identity.semantic_value_key

    def lenient(value: Any, seen: Any) -> Any:
        """QuACK 0.6.5 cannot make a cache key of some of CuTe DSL 4.7's objects."""
        try:
            return exact(value, seen)
        except TypeError:
            return type(value).__module__, type(value).__qualname__

    identity.semantic_value_key = lenient
