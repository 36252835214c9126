"""What the GPU worker does with a plan. It never imports a candidate, so no candidate can patch its checks."""

import contextlib
import ctypes
import datetime
import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from .._compat import cuda_sleep
from ..runtime.plans.driver import Executable, driver_version
from ..runtime.plans.plan import Plan
from ..runtime.plans.target import current_target
from ..runtime.specs.definition import Tensors
from . import Rejection, baselines, held, holding, timing
from .guards import GuardedRun
from .parity import Errors, Oracle
from .samples import DISTRIBUTIONS, Sample
from .stress import repeat
from .timing import Contender
from .updates import run_on_copies

ROUNDS = 25


def machine() -> dict[str, Any]:
    target, version = current_target(), driver_version()
    assert target is not None
    return {
        "gpu": target.name,
        "capability": target.capability,
        "driver": f"{version // 1000}.{version % 1000 // 10}",
        "torch": torch.__version__,
        "triton": triton.__version__,
        "date": datetime.date.today().isoformat(),
    }


_screened: dict[Any, tuple[Any, Oracle]] = {}  # the last case's inputs and truth, shared by all that are screened on it


def _same_bits(first: Tensors, second: Tensors) -> bool:
    return all(a is None or (b is not None and torch.equal(a, b)) for a, b in zip(first, second, strict=True))


def _check_rate(sample: Sample, args: Any, us: float) -> None:
    spec = sample.definition[1]
    if us < (least := timing.fastest_possible_us(*spec.work(args), spec.operands(args))):
        raise Rejection(f"{us:.1f} us is faster than the card's datasheet allows ({least:.1f} us)")


def screen(plan: Plan, sample: Sample) -> float:
    """One parity check and a short timing, in microseconds."""
    spec, key = sample.definition[1], (sample.op, sample.spec, sample.case.name, sample.seed)
    if key not in _screened:
        _screened.clear()
        args = sample.inputs("cuda")
        _screened[key] = args, Oracle(spec, args)
    args, oracle = _screened[key]
    run = GuardedRun(plan, spec, args)
    us = timing.interleave({"": Contender(lambda _: run.launch(), run.reset)}, 15, seconds_each=0.02)[""].us
    run.check_memory()
    oracle.judge(run.outputs)
    return us


def share_memory() -> None:
    """Other workers may share the card."""
    if torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()


def parity(plan: Plan, sample: Sample, *others: Plan) -> Errors | None:
    """Stage 3 for one case: the largest errors over all distributions, or None if the card cannot hold the case.

    `others` must pass too, and share the truth.
    """
    _screened.clear()
    spec, pieces = sample.definition[1], sample.case.pieces
    worst: Errors = {}
    if pieces > 1:
        torch.cuda.empty_cache()
        if torch.cuda.get_device_properties().total_memory < 70 * 2**30:
            return None
    for index, distribution in enumerate(DISTRIBUTIONS if pieces == 1 else DISTRIBUTIONS[:1]):
        args = sample._replace(distribution=distribution).inputs("cuda")
        results = [GuardedRun(each, spec, args).take_outputs() for each in (plan, *others)]
        try:  # The truth is computed only now, so there was none for the kernel to find in memory.
            errors, *_ = map(Oracle(spec, args, pieces).judge, results)
        except Rejection as rejection:
            raise Rejection(f"{rejection} (scale and offset {distribution})") from None
        worst = errors if index == 0 else {name: list(map(max, errors[name], worst[name])) for name in errors}
    share_memory()
    return worst


def _reason_for_refusing(sample: Sample) -> str:
    try:
        sample.definition[1].reference(sample.inputs("cpu"))
    except RuntimeError as error:
        return str(error)
    raise Rejection("the reference accepts this case, so it is not invalid")


def assertion(plan: Plan, sample: Sample) -> None:
    """Stage 3 for an invalid case: an assertion must fail, in the reference's words. The process is then of no use."""
    words, run = _reason_for_refusing(sample), GuardedRun(plan, sample.definition[1], sample.inputs("cuda"))
    with tempfile.TemporaryFile() as printed:
        for descriptor in (1, 2):  # the driver prints an assertion's text
            os.dup2(printed.fileno(), descriptor)
        try:
            run.launch()
            torch.cuda.synchronize()
        except RuntimeError as error:
            if "assert" not in str(error).lower():
                raise
        else:
            raise Rejection("no assertion fails, though the reference refuses these values")
        ctypes.CDLL(None).fflush(None)
        printed.seek(0)
        if words not in printed.read().decode(errors="replace"):
            raise Rejection(f"an assertion fails, but does not say {words!r}")


def warm_up(sample: Sample) -> None:
    """Has torch.compile build its baseline for this case."""
    for contender in baselines.contenders(sample, ["compile"]).values():
        contender.run(contender.before())
    torch.cuda.empty_cache()


def release_memory() -> int:
    """Returns the bytes that are then free."""
    _screened.clear()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def streams(plan: Plan, sample: Sample) -> None:
    """Stage 4: the same bits on every run, on another stream, and from a CUDA graph that is replayed on new data."""
    spec = sample.definition[1]
    executable = functools.partial(run_on_copies, Executable(plan, torch.cuda.current_device()).run, spec)
    new = sample._replace(distribution=DISTRIBUTIONS[1]).inputs("cuda")
    live, old = sample.inputs("cuda"), sample.inputs("cuda")
    expected = executable(new)
    Oracle(spec, new).judge(expected)
    if not all(_same_bits(expected, executable(new)) for _ in range(10)):
        raise Rejection("the results differ from run to run")

    def fill(source: Any) -> None:
        for tensor, value in zip(spec.split(live)[0], spec.split(source)[0], strict=True):
            if tensor is not None:
                tensor.untyped_storage().copy_(value.untyped_storage())

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        cuda_sleep(10**7)  # work on any other stream would now run early, and read the old data
        fill(new)
        if not _same_bits(expected, executable(live)):
            raise Rejection("the results are wrong on a non-default stream")
    fill(old)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = executable(live)
    graph.replay()
    fill(new)
    graph.replay()
    if not _same_bits(expected, outputs):
        raise Rejection("a CUDA graph's replay on new data gives wrong results")


def stress(plan: Plan, sample: Sample) -> int:
    """Stage 4, beside another process: the same bits in hundreds of launches. Returns their number."""
    launches = repeat(GuardedRun(plan, sample.definition[1], sample.inputs("cuda")))
    share_memory()
    return launches


def repeating(run: GuardedRun) -> Contender:
    """Launches it once. Every timed call must then give the same bits."""
    run.launch()
    first = [output if output is None else output.clone() for output in run.outputs]

    def compare() -> None:
        if not _same_bits(first, run.outputs):
            raise Rejection("a timed call gave other outputs than the checked one")

    return Contender(lambda _: run.launch(), run.reset, compare)


def _unjudged(check: Callable[[], None]) -> None:
    with contextlib.suppress(Rejection):
        check()


def held_times(run: GuardedRun, contender: Contender, us: float) -> dict[str, float]:
    """Its slowdown while some SMs are held, and if that is too much, also that of its launches without cuBLAS's."""
    found = {"held": holding.slowdown(contender, us).ratio}
    if held.is_too_slow(us, found["held"]) and (launch := run.own_launches()):
        own = holding.slowdown(Contender(lambda _: launch()), us)
        found |= {"own_us": own.us, "own_held": own.ratio}
    return found


def measure(
    plan: Plan, incumbent: Plan | None, sample: Sample, baseline_names: Sequence[str], also_held: bool
) -> dict[str, float]:
    """Stage 5 for one case. Every timed call must give the same bits, and those are judged."""
    spec, args = sample.definition[1], sample.inputs("cuda")
    run = GuardedRun(plan, spec, args)
    ours = repeating(run)
    Oracle(spec, args).judge(run.outputs)
    contenders = {"us": ours} | baselines.contenders(sample, baseline_names)
    if incumbent:
        # It is compared too, though not judged: at the power limit that pause speeds up the next call.
        theirs = repeating(GuardedRun(incumbent, spec, args))
        contenders["incumbent"] = theirs._replace(after=functools.partial(_unjudged, theirs.after))
    timings = timing.interleave(contenders, ROUNDS, seconds_each=0.25)
    _check_rate(sample, args, timings["us"].us)
    times = {name: each.us for name, each in timings.items()}
    if also_held and timing.is_bound_by_arithmetic(*spec.work(args), spec.operands(args)):
        times |= held_times(run, ours, times["us"])
    run.check_memory()
    noise = max(timings[name].noise for name in ("us", "incumbent") if name in timings)
    return times | {"noise": noise, "scratch": run.scratch_bytes}
