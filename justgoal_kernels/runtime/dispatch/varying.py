"""Remembers calls apart from their `Varying` numbers, so that a new number makes no new plan."""

from collections.abc import Callable, Sequence
from typing import Any

from ..specs.definition import Spec
from .memo import Memo

# (what was remembered, this call's tensors, its scalars and numbers) -> what serves this call
Bind = Callable[[Any, Sequence[Any], tuple[Any, ...]], Any]


class _VaryingMemo(Memo):
    """Its options are `(strict, scalars)`, where the scalars end in the varying numbers."""

    def __init__(self, spec: Spec, bind: Bind) -> None:
        super().__init__()
        self._fixed, self._bind = len(spec.scalars), bind

    def recent(self, options: Any, tensors: Sequence[Any]) -> Any:
        strict, scalars = options
        found = super().recent((strict, scalars[: self._fixed]), tensors)
        return found and self._bind(found, tensors, scalars)

    def get(self, options: Any, tensors: Sequence[Any], make: Callable[[], Any]) -> Any:
        strict, scalars = options
        found = super().get((strict, scalars[: self._fixed]), tensors, make)
        return found and self._bind(found, tensors, scalars)


def memo_for(spec: Spec, bind: Bind) -> Memo:
    return _VaryingMemo(spec, bind) if spec.varying else Memo()


def with_numbers(spec: Spec, runner: Callable[..., Any], scalars: tuple[Any, ...]) -> Callable[..., Any]:
    numbers = scalars[len(spec.scalars) :]
    return lambda tensors: runner(tensors, numbers)
