"""What a GPU worker does for the mutation test. Whether results change is decided on bits, with no tolerance."""

import time
from typing import Any

import torch
from torch import Tensor

from justgoal_kernels.gate import Rejection
from justgoal_kernels.gate.device import share_memory
from justgoal_kernels.gate.guards import GuardedRun
from justgoal_kernels.gate.samples import DISTRIBUTIONS, Sample
from justgoal_kernels.runtime.plans.plan import Plan

WHOLLY = 1e9  # in ulp: the change of a result that is NaN, or of a kernel that writes elsewhere or never ends
_prepared: list[tuple[Any, Any]] = []  # inputs and the original's outputs, for each distribution


def free_bytes() -> int:
    return torch.cuda.mem_get_info()[0]


def change(value: Tensor, before: Tensor) -> float | None:
    """The largest difference, in ulp of the largest element; None if all elements are equal."""
    same = (value == before) | (value.isnan() & before.isnan())
    if same.all():
        return None
    if not value.is_floating_point():
        return WHOLLY
    ulp = before.double().nan_to_num(0.0, 0.0, 0.0).abs().max() * torch.finfo(value.dtype).eps
    return float(((value.double() - before.double())[~same].abs().max() / ulp).nan_to_num(WHOLLY).clamp(max=WHOLLY))


def _outputs(plan: Plan, sample: Sample, args: Any) -> list[Tensor | None]:
    run = GuardedRun(plan, sample.definition[1], args)
    run.launch()
    run.check_memory()
    return run.outputs


def prepare(original: Plan, sample: Sample) -> float:
    """Runs the original. Returns the seconds that it took, from which a hang of the mutant can be told."""
    began = time.monotonic()
    _prepared.clear()
    for distribution in DISTRIBUTIONS:
        args = sample._replace(distribution=distribution).inputs("cuda")
        _prepared.append((args, _outputs(original, sample, args)))
    return time.monotonic() - began


def compare(mutant: Plan, sample: Sample) -> float | None:
    """The mutant's largest change to any output, on the prepared inputs."""
    changes = []
    while _prepared:
        args, before = _prepared.pop()
        try:
            pairs = zip(_outputs(mutant, sample, args), before, strict=True)
        except Rejection:
            _prepared.clear()
            return WHOLLY
        changes += [change(ours, theirs) for ours, theirs in pairs if ours is not None]
    share_memory()
    return max((each for each in changes if each is not None), default=None)
