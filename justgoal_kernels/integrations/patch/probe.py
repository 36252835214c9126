"""Runs a model's own code on small random CPU tensors, to see what it computes. The model itself is not touched."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.modes import state

MAX_ELEMENTS = 2**20


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Sets aside the caller's random state, default device, autocast and `strict()`."""
    strict, state.strict = state.strict, False
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.inference_mode(False),
            torch.no_grad(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            yield
    finally:
        state.strict = strict


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def attempt(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The result, or None. A model's code may refuse a probe in any way."""
    try:
        return function(*args, **kwargs)
    except Exception:
        return None


def agree(found: Any, expected: Any, tolerance: float = 1e-5) -> bool:
    """Row by row, so that a row of small values counts. Models compute parts in float32, whatever their input."""
    if not (isinstance(found, Tensor) and isinstance(expected, Tensor)) or found.shape != expected.shape:
        return False
    return bool(((found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1) + 1e-12).all())


class _Projection(nn.Module):
    """Stands for a linear layer, whose weight may be huge, sharded, quantised or absent."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = noise(4, width)

    def forward(self, x: Tensor) -> Tensor:
        return x[..., :4] @ self.weight


def twin(module: nn.Module, training: bool = False) -> Any:
    """A copy on the CPU, with random float64 parameters and no hooks."""
    if isinstance(width := getattr(module, "out_features", None) or getattr(module, "nf", None), int):
        return _Projection(width)
    copy = object.__new__(type(module))
    copy.__dict__.update({k: v for k, v in vars(module).items() if k not in ("forward", "_compiled_call_impl")})
    nn.Module.__init__(copy)
    copy.training = training
    for kind in ("_parameters", "_buffers"):
        for name, tensor in getattr(module, kind).items():
            if tensor is not None and tensor.numel() > MAX_ELEMENTS:
                raise ValueError(f"{name} is too large to probe")
            getattr(copy, kind)[name] = None if tensor is None else noise(*tensor.shape)
    copy._modules.update({name: None if m is None else twin(m, training) for name, m in module._modules.items()})
    return copy
