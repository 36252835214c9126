"""`compare`: whether the patch makes a model faster, whether its gradients stay the same, and what reached a kernel."""

import contextlib
import functools
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..console import table
from ..ops.attention import dropout
from ..runtime.dispatch.explain import Explanation, explain_inputs
from ..runtime.dispatch.modes import observed
from .graphs import capture
from .patch import Report, patch, require_module, subclass, unpatch
from .patch.guards import PLAN

Step = Callable[[], Tensor]


class Run(NamedTuple):
    milliseconds: float  # the median of the timed steps
    peak_bytes: int | None  # on a GPU
    loss: float


class Difference(NamedTuple):
    """The gradient that is furthest from the unpatched model's, in relative L2 norm."""

    parameter: str
    error: float


def _drops_other_weights(calls: Mapping[Explanation, int]) -> bool:
    return any(call.op == dropout.NAME for call in calls)


@dataclass(frozen=True, repr=False)
class Comparison:
    unpatched: Run
    patched: Run
    difference: Difference  # of the patched model
    rounding: Difference  # of the unpatched one, if each layer's result is rounded another way
    calls: Mapping[Explanation, int]  # in one step
    report: Report

    @property
    def speedup(self) -> float:
        return self.unpatched.milliseconds / self.patched.milliseconds

    def __repr__(self) -> str:
        runs, reached = (self.unpatched, self.patched), any(call.forward for call in self.calls)
        speed = f"{self.speedup:.2f}x" if reached else "no kernel ran"
        rows = [["forward + backward, ms", *(f"{run.milliseconds:.1f}" for run in runs), speed]]
        if self.patched.peak_bytes is not None:
            rows.append(["peak memory, GiB", *(f"{(run.peak_bytes or 0) / 2**30:.2f}" for run in runs), ""])
        rows.append(["loss", *(f"{run.loss:.6f}" for run in runs), ""])
        errors = f"{self.rounding.error:.1e} from rounding", f"{self.difference.error:.1e}"
        rows.append(["worst gradient's difference", *errors, self.difference.parameter])
        calls = [f"  {count} x {call}" for call, count in self.calls.items()]
        parts = [table(["", "unpatched", "patched", ""], rows), "\n".join(["Calls:", *calls]), repr(self.report)]
        if _drops_other_weights(self.calls):
            parts.insert(1, "For the loss and the gradients, torch ran the attention, so that its dropout is the same.")
        return "\n\n".join(parts)


@contextlib.contextmanager
def _left_as_it_was(model: nn.Module) -> Iterator[None]:
    """Its gradients, buffers, modes and patch."""
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    modules = [(module, module.training, vars(module).get(PLAN)) for module in model.modules()]
    buffers = [(module, name, each) for module in model.modules() for name, each in module.named_buffers(recurse=False)]
    try:
        for module, name, buffer in buffers:
            setattr(module, name, buffer.clone())
        yield
    finally:
        for module, training, plan in modules:
            module.training = training
            subclass.restore(module)
            if plan is not None:
                subclass.swap(module, plan)
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        for parameter, gradient in gradients:
            parameter.grad = gradient


def _step(model: nn.Module, batch: Mapping[str, Any], loss: Callable[[Any], Tensor] | None, gpus: list[int]) -> Tensor:
    """Every step draws the same dropout."""
    model.zero_grad()
    with torch.random.fork_rng(gpus), torch.enable_grad():
        output = model(**batch)
        value = loss(output) if loss else output if isinstance(output, Tensor) else getattr(output, "loss", None)
        del output  # as a trainer does
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ValueError("the model returned no loss: put labels in batch, or pass loss=, a function of its output")
        if not value.requires_grad:
            raise ValueError("the loss needs no gradient, so there is nothing to compare: every parameter is frozen")
        value.backward()
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    return value.detach()


def _timed(step: Step, loss: Tensor, steps: int, gpus: list[int]) -> Run:
    for gpu in gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    peak = sum(map(torch.cuda.max_memory_allocated, gpus)) + capture.pooled_bytes() if gpus else None
    return Run(1e3 * statistics.median(seconds), peak, loss.item())


def _gradients(model: nn.Module) -> dict[str, Tensor]:
    """On the CPU, so that they take none of the memory that is measured."""
    return {name: p.grad.to("cpu", copy=True) for name, p in model.named_parameters() if p.grad is not None}


def _worst(found: Mapping[str, Tensor], truth: Mapping[str, Tensor]) -> Difference:
    """Some gradients are zero but for rounding, such as that of a bias on the keys, so each norm has a floor."""
    zero = torch.zeros(())
    norms = {name: float(gradient.float().norm()) for name, gradient in truth.items()}
    floor = 1e-3 * statistics.median(filter(None, norms.values())) if any(norms.values()) else 1.0
    differences = []
    for name in {**truth, **found}:
        distance = float((found.get(name, zero).float() - truth.get(name, zero)).norm())
        differences.append(Difference(name, distance / (norms.get(name, 0.0) + floor)))
    return max(differences, key=lambda each: math.inf if math.isnan(each.error) else each.error)


def _rounded_otherwise(module: nn.Module, args: Any, output: Any) -> Any:
    if not (isinstance(output, Tensor) and output.is_floating_point()):
        return output
    # A function of the value, so that it repeats under checkpointing and leaves the model's random numbers alone.
    wide = output.to(torch.promote_types(output.dtype, torch.float32))
    noise = (1e4 * wide.detach()).nan_to_num(0, 0, 0).sin()
    return (wide * (1 + torch.finfo(output.dtype).eps / 2 * noise)).to(output.dtype)


def compare(
    model: nn.Module,
    batch: Mapping[str, Any],
    *,
    loss: Callable[[Any], Tensor] | None = None,
    steps: int = 5,
    **patch_options: Any,
) -> Comparison:
    """Runs training steps on `batch`, the model's keyword arguments, with and without the patch. Print the result.

    `loss` takes the model's output, if that has no `loss` of its own. No optimizer runs, and the model is left as it
    was, patched or not.
    """
    require_module(model)
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch must map the model's argument names to their values, not be a {type(batch).__name__}")
    if not isinstance(steps, int) or steps < 1:
        raise ValueError(f"steps must be a positive whole number, not {steps!r}")
    gpus = sorted({parameter.get_device() for parameter in model.parameters() if parameter.is_cuda})
    step, calls = functools.partial(_step, model, batch, loss, gpus), Counter[Explanation]()
    with _left_as_it_was(model):
        report = patch(model.train(), **patch_options)
        with observed(lambda op, args: calls.update([explain_inputs(op, args)])):
            step()
        step()  # the layers' graphs are captured in the step after this one
        value, found = step(), _gradients(model)
        patched, report = _timed(step, value, steps, gpus), report.frozen()
        if _drops_other_weights(calls):
            with dropout.left_to_torch():
                patched, found = patched._replace(loss=step().item()), _gradients(model)
        unpatch(model)
        value, truth = step(), _gradients(model)
        unpatched = _timed(step, value, steps, gpus)
        with contextlib.ExitStack() as hooks:
            for leaf in (module for module in model.modules() if not list(module.children())):
                hooks.enter_context(leaf.register_forward_hook(_rounded_otherwise))
            step()
        return Comparison(unpatched, patched, _worst(found, truth), _worst(_gradients(model), truth), calls, report)
