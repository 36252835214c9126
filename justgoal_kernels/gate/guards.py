"""Runs a plan in hostile memory: outputs, scratch and free memory hold NaN, and every buffer has guard bands."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from cuda.bindings import driver as cu
from torch import Tensor

from ..runtime.plans.driver import Executable, checked
from ..runtime.plans.plan import Plan, View, launches, span
from ..runtime.specs.definition import Spec
from . import Rejection
from .updates import joined

BAND = 2**16
POISON = 0xFF  # NaN in every floating type, -1 in integers


class _Guarded:
    def __init__(self, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> None:
        self.bytes = torch.full(
            (2 * BAND + span(shape, stride) * dtype.itemsize,), POISON, dtype=torch.uint8, device="cuda"
        )
        self.tensor = self.bytes[BAND:-BAND].view(dtype).as_strided(tuple(shape), tuple(stride))

    @classmethod
    def holding(cls, tensor: Tensor) -> "_Guarded":
        guarded = cls(tensor.shape, tensor.stride(), tensor.dtype)
        once = tuple(slice(1 if step == 0 else None) for step in tensor.stride())
        guarded.tensor[once] = tensor[once]
        return guarded

    def bands_intact(self) -> Tensor:
        bands = self.bytes.as_strided((2, BAND), (len(self.bytes) - BAND, 1))
        return (bands == POISON).all()


def poison_free_memory() -> None:
    """In the order of the current stream. No other may have work in flight."""
    stream = torch.cuda.current_stream().cuda_stream
    for segment in torch.cuda.memory_snapshot():
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                checked(cu.cuMemsetD8Async(block["address"], POISON, block["size"], stream))


class GuardedRun:
    """The buffers of one plan on one set of inputs."""

    def __init__(self, plan: Plan, spec: Spec, args: Any) -> None:
        self._plan, self._executable = plan, Executable(plan, torch.cuda.current_device())
        self._spec, self._numbers = spec, spec.numbers(args)
        self._names = [*spec.tensor_names(args), *spec.outputs, *["scratch"] * len(plan["buffers"])]
        tensors = [
            tensor.contiguous() if index in plan["copies"] else tensor
            for index, tensor in enumerate(spec.split(args)[0])
        ]
        self._inputs = [None if tensor is None else _Guarded.holding(tensor) for tensor in tensors]
        self._before = [guarded.bytes.clone() if guarded else None for guarded in self._inputs]
        views = [view and View(*view) for view in plan["buffers"]]
        self._fresh = [view and _Guarded(view.shape, view.stride, getattr(torch, view.dtype)) for view in views]
        self._buffers: list[Any] = [guarded and guarded.tensor for guarded in (*self._inputs, *self._fresh)]
        self._outputs: list[Tensor | None] = self._buffers[plan["inputs"] :][: plan["outputs"]]
        self.scratch_bytes = sum(each.tensor.nbytes for each in self._fresh[plan["outputs"] :] if each)

    @property
    def outputs(self) -> list[Tensor | None]:
        return [*self._outputs, *joined(self._spec, self._names, self._buffers)]

    @property
    def result_bytes(self) -> list[Tensor]:
        """The memory of the outputs and of the updated inputs, in which a NaN equals itself."""
        updated = [each for name, each in zip(self._names, self._inputs, strict=False) if name in self._spec.updates]
        return [each.bytes for each in (*self._fresh[: self._plan["outputs"]], *updated) if each]

    def reset(self) -> None:
        """Poisons the outputs and scratch, and restores the inputs that a launch updates."""
        for guarded in filter(None, self._fresh):
            guarded.bytes[BAND:-BAND] = POISON
        for name, held, before in zip(self._names, self._inputs, self._before, strict=False):
            if held and before is not None and name in self._spec.updates:
                held.bytes[BAND:-BAND] = before[BAND:-BAND]

    def launch(self) -> None:
        self._executable.launch(self._buffers, self._numbers)

    def own_launches(self) -> Callable[[], None] | None:
        """Runs the plan without its cuBLAS steps, on what the buffers hold. None for a plan that has none."""
        steps = launches(self._plan)
        if len(steps) == len(self._plan["steps"]):
            return None
        executable = Executable(Plan(**{**self._plan, "steps": list(steps)}), torch.cuda.current_device())
        return lambda: executable.launch(self._buffers, self._numbers)

    def check_memory(self) -> None:
        checks = []
        for name, guarded, before in zip(self._names, self._inputs, self._before, strict=False):
            if guarded is not None and before is not None:
                intact = guarded.bands_intact() if name in self._spec.updates else (guarded.bytes == before).all()
                checks.append((intact, f"the input {name}, or memory beside it, was changed"))
        for name, guarded in zip(self._names[len(self._inputs) :], self._fresh, strict=False):
            if guarded:
                checks.append((guarded.bands_intact(), f"memory outside {name} was written"))
        flags, reasons = zip(*checks, strict=True)
        if not all(passed := torch.stack(flags).tolist()):
            raise Rejection(reasons[passed.index(False)])

    def take_outputs(self) -> list[Tensor | None]:
        """One checked run. The other buffers are freed."""
        poison_free_memory()
        self.launch()
        self.check_memory()
        self._inputs, self._before = [], []
        outputs, self._buffers = self.outputs, []
        return outputs
