"""Stage 2: traces and compiles a kernel with no GPU. Only the processes that run this ever import a candidate."""

import random
import re
import subprocess
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton

from .._compat import TorchDispatchMode
from ..runtime.compilers import cache
from ..runtime.errors import KernelError
from ..runtime.plans.growing import Family, plan_for, ranges_around
from ..runtime.plans.plan import Step, launches
from ..runtime.plans.target import Target
from ..runtime.plans.trace import Trace, meta_inputs
from ..runtime.stored.sources import import_kernel
from . import Rejection
from .samples import Sample

MAX_GLOBAL_BYTES = 512  # compilers leave a few constants there, such as the text of an assertion
PROBED_LENGTHS = 16


class _ViewsOnly(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func is not torch.ops.aten.empty.memory_format:
            raise Rejection(f"the kernel calls torch ({func}); only views are allowed")
        return func(*args, **(kwargs or {}))


def traced(kernel: ModuleType, sample: Sample, target: Target) -> Trace:
    trace = Trace(*sample.definition, meta_inputs(sample.inputs("meta")), target)
    with _ViewsOnly():
        if reason := trace.refusal(kernel):
            raise Rejection(f"supports() refuses a case of its class: {reason}")
        trace.record(kernel)
    if not trace.programs:
        raise Rejection("launch() launches nothing")
    return trace


def _resources(step: Step, target: Target) -> dict[str, int]:
    binary = cache.load(step["binary"])
    assert binary is not None
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if (state := re.search(r"GLOBAL:(\d+)", report)) and int(state[1]) > MAX_GLOBAL_BYTES:
        raise Rejection(f"the kernel has {state[1]} bytes of global variables, which could keep results between calls")
    found = re.search(rf"Function {re.escape(step['name'])}:\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", report)
    if not found:
        raise Rejection(f'there is no extern "C" kernel named {step["name"]}')
    registers, stack, static = map(int, found.groups())
    # From sm_90 on, the figure includes the KiB that the system reserves beyond a block's limit.
    shared = step["shared"] + max(static - 1024 * (target.capability >= 90), 0)
    if shared > target.shared_memory:
        raise Rejection(f"{step['name']} needs {shared} bytes of shared memory, above {target.shared_memory}")
    return {"registers": registers, "spilled": stack, "shared": shared}


def check_growth(kernel: ModuleType, sample: Sample, target: Target) -> None:
    """The runtime predicts a range's plans from its ends. They must be the kernel's own, here and at random lengths."""
    op = sample.definition[0]
    if not op.growing_axes or sample.spec != "forward" or sample.case.shape:
        return
    if length := op.growing_length(args := sample.inputs("meta")):
        family = Family(op, args, length)
        for lengths in ranges_around(length):
            if shared := family.shared_plan(kernel, target, lengths):
                for each in (length, *random.Random(sample.seed).sample(lengths, PROBED_LENGTHS)):
                    if plan_for(shared, each) != family.plan(kernel, target, each):
                        raise Rejection(
                            f"launch() is linear in the cache's length at {lengths[0]} and {lengths[-1]}, "
                            f"but not at {each}, so the plan that those lengths share would be wrong"
                        )
                return


def compile_sample(path: Path, sample: Sample, target: Target) -> dict[str, Any]:
    """The plan, and the resources of each GPU function in it."""
    try:
        kernel = import_kernel(path)
        plan = traced(kernel, sample, target).compile()
        # A training process keeps the module, and traces it again for each new call signature.
        try:
            repeats = traced(kernel, sample, target).compile() == plan
        except Rejection:
            repeats = False
        if not repeats:
            raise Rejection("launch() keeps state: a second call with the same arguments launches something else")
        check_growth(kernel, sample, target)
    except KernelError as error:
        raise Rejection(str(error)[:1500]) from error
    steps = {(step["binary"], step["name"]): step for step in launches(plan)}.values()
    return {"plan": plan, "resources": [{"name": step["name"], **_resources(step, target)} for step in steps]}
