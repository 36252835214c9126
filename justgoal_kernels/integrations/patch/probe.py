"""Runs a model's own code on small random CPU tensors, to see what it computes. The model itself is not touched."""

import contextlib
import textwrap
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..._compat import without_modes
from ...runtime.dispatch import memo
from ...runtime.dispatch.modes import state

MAX_ELEMENTS = 2**20
_BOUNDS = {"results": (1e-5, 0.0), "gradients": (1e-3, 1e-6)}  # a gradient may be a difference of large terms
_Result = TypeVar("_Result")
_verdicts = memo.table()


class Refused(Exception):
    """Says why a fast path cannot stand for a model's code."""


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Sets aside the caller's random state, default device, autocast, modes, saved-tensor hooks and `strict()`."""
    switches, state.strict, state.observer = (state.strict, state.observer), False, None
    try:
        with (
            without_modes(),
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            yield
    finally:
        state.strict, state.observer = switches


@contextlib.contextmanager
def refusing(trial: str = "a probe", *others: type[Exception]) -> Iterator[None]:
    """A model's code may refuse a probe in any way. The report then quotes the error, unless it is of `others`."""
    unquoted: tuple[type[Exception], ...] = (Refused, *others)
    try:
        yield
    except unquoted:
        raise
    except Exception as error:
        raise Refused(f"{trial} raised {type(error).__name__}: {textwrap.shorten(str(error), 160)}") from None


def remembered(key: Hashable, probe: Callable[[], _Result]) -> _Result:
    """A model has many layers of each kind. The key must hold all that the probe depends on."""
    if key not in _verdicts:
        try:
            with refusing():
                memo.put(_verdicts, key, probe())
        except Refused as refusal:
            memo.put(_verdicts, key, refusal.with_traceback(None))
    if isinstance(verdict := _verdicts[key], Refused):
        raise Refused(str(verdict))
    return verdict


def forget_refusals() -> None:
    """One may have come from a replaced function of torch's that only our side of the probe calls."""
    for key in [key for key, verdict in _verdicts.items() if isinstance(verdict, Refused)]:
        del _verdicts[key]


def whole_shape(parameter: Tensor) -> torch.Size:
    """DeepSpeed's ZeRO-3 leaves a parameter empty except while its module runs."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def parameter_shapes(module: nn.Module) -> Hashable:
    return tuple((name, whole_shape(tensor)) for name, tensor in module.named_parameters())


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def accepts(function: Callable[..., Any], *inputs: Any) -> bool:
    try:
        function(*(each.clone() if isinstance(each, Tensor) else each for each in inputs))
    except Exception:
        return False
    return True


def agree(found: Any, expected: Any, tolerance: float, floor: float) -> bool:
    """Row by row, so that a row of small values counts. Errors below `floor` of the largest row do not."""
    if not (isinstance(found, Tensor) and isinstance(expected, Tensor)) or found.shape != expected.shape:
        return False
    sizes = expected.norm(dim=-1)
    return bool(((found - expected).norm(dim=-1) <= tolerance * sizes + floor * sizes.max() + 1e-12).all())


def _behaviour(function: Callable[..., Any], inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> tuple[Any, Any]:
    """The results, and the gradients of a fixed weighted sum of them."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    given = [leaf.clone() for leaf in leaves]
    results = function(*given)
    if not all(map(torch.equal, given, leaves)):
        raise Refused("it changes its input in place")
    results = results if isinstance(results, tuple) else (results,)
    total: Any = sum((each * torch.arange(each.numel()).view(each.shape).cos()).sum() for each in results)
    return results, torch.autograd.grad(total, [*leaves, *weights], materialize_grads=True)


def difference(
    ours: Callable[..., Any], theirs: Callable[..., Any], inputs: Sequence[Tensor], weights: Iterable[Tensor] = ()
) -> str | None:
    """Where the functions differ: in "results" or "gradients". Models compute in float32, whatever their input."""
    weights = list(weights)
    expected, found = (_behaviour(function, inputs, weights) for function in (theirs, ours))
    for (what, bounds), mine, truth in zip(_BOUNDS.items(), found, expected, strict=True):
        if len(mine) != len(truth) or not all(agree(a, b, *bounds) for a, b in zip(mine, truth, strict=True)):
            return what
    return None


def first_match(candidates: Iterable[_Result], trials: Callable[[_Result], Iterable[str | None]], what: str) -> _Result:
    """The first candidate that shows no `difference` in any of its trials."""
    differences = set()
    for candidate in candidates:
        if (found := next(filter(None, trials(candidate)), None)) is None:
            return candidate
        differences.add(found)
    if "gradients" in differences:
        raise Refused(f"a probe found the results of {what}, but other gradients")
    raise Refused(f"a probe found other results than those of {what}")


def bare_twin(module: nn.Module, training: bool) -> Any:
    """A copy with the module's settings, and no parameters, buffers, children or hooks."""
    copy: Any = object.__new__(type(module))
    copy.__dict__.update({k: v for k, v in vars(module).items() if k not in ("forward", "_compiled_call_impl")})
    nn.Module.__init__(copy)
    copy.training = training
    return copy


def twin(module: nn.Module, training: bool = False) -> Any:
    """A copy on the CPU with the module's settings and no children. Its small parameters are random, in float64."""
    copy = bare_twin(module, training)
    for name, tensor in module._parameters.items():
        if tensor is None or whole_shape(tensor).numel() <= MAX_ELEMENTS:
            copy._parameters[name] = None if tensor is None else noise(*whole_shape(tensor)).requires_grad_()
    return copy
