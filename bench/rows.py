"""Measures one row: a case of an op, beside its peers."""

import dataclasses
import functools
import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor

import justgoal_kernels as jg
from justgoal_kernels._compat import dynamo_config
from justgoal_kernels.gate.baselines import gradients
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.gate.timing import Contender, in_balanced_order, interleave, round_to
from justgoal_kernels.runtime.dispatch.explain import explain_inputs
from justgoal_kernels.runtime.errors import lacks_memory
from justgoal_kernels.runtime.specs.definition import map_tensors

from .peers import CONTESTS
from .peers.contest import Function, Peer

ROUNDS, BRIEF_ROUNDS = 40, 12
CHAIN = 32
CHAINS_US = 1e6  # after which a contender sits out, once it has had three rounds
GROWTH = (1, 3, 10)


def _results(function: Function, args: Any) -> Sequence[Tensor]:
    results = function(args)
    return (results,) if isinstance(results, Tensor) else results


def failure(error: Exception) -> str:
    """Short enough for a table."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:120]


class Row:
    def __init__(self, sample: Sample, peers: Mapping[str, Peer]) -> None:
        self.sample = sample
        self.args, grads = sample.draw("cuda")
        # As from `loss.backward()`: Liger skips a pass when that gradient is one.
        self.grads = [torch.ones_like(grad) if grad is not None and grad.ndim == 0 else grad for grad in grads]
        self.functions: dict[str, Function] = {}
        self.failed: dict[str, str] = {}
        ours: list[Tensor] = []
        for name, peer in peers.items():
            try:
                if function := peer(self.args):
                    with jg.strict():
                        results = [_excerpt(t) for t in self._first_step(function) if t.is_floating_point()]
                    ours = ours or results
                    _compare(results, ours)
                    self.functions[name] = function
            except Exception as error:
                if name == "jg":
                    raise
                self.failed[name] = failure(error)
            torch.cuda.empty_cache()

    def fresh(self) -> tuple[Any, list[Tensor], list[Any]]:
        """The inputs, their leaves and the incoming gradients, as copies, since Liger overwrites all of them."""
        args = map_tensors(torch.clone, self.args) if self.grads else self.args
        return *self.sample.trainable(args), [grad if grad is None else grad.clone() for grad in self.grads]

    def step(self, function: Function, state: tuple[Any, ...]) -> list[Tensor]:
        args, leaves, grads = state
        results = _results(function, args)
        return [*results, *gradients(results, leaves, grads)]

    def _first_step(self, function: Function) -> list[Tensor]:
        """Each contender drops other weights, so those with dropout are compared without it."""
        results = self.step(function, self.fresh())
        if not getattr(self.args, "dropout_p", 0):
            return results
        args, *rest = self.fresh()
        return self.step(function, (args._replace(dropout_p=0.0), *rest))

    def peak_mib(self, function: Function) -> int:
        state = self.fresh()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.step(function, state)
        return round((torch.cuda.max_memory_allocated() - before) / 2**20)

    def times(self, seconds_each: float, rounds: int = ROUNDS) -> dict[str, Any]:
        steps = {name: Contender(functools.partial(self.step, f), self.fresh) for name, f in self.functions.items()}
        timings = interleave(steps, rounds, seconds_each)
        return {name: timings[name]._asdict() | {"mib": self.peak_mib(f)} for name, f in self.functions.items()}


def _excerpt(tensor: Tensor) -> Tensor:
    """Rows from all over the tensor."""
    return torch.atleast_1d(tensor.detach())[:: 1 + tensor.numel() // 2**24].to(torch.float32, copy=True)


def _compare(theirs: Sequence[Tensor], ours: Sequence[Tensor]) -> None:
    """Guards against timing a different computation. Accuracy is the gate's business."""
    for their, our in zip(theirs, ours, strict=True):
        if not (gap := float((their - our).norm() / our.norm())) < 0.05:
            raise ValueError(f"its results differ from ours by {gap:.2g}")


def _row_of(sample: Sample, skip: Sequence[str]) -> Row:
    torch._inductor.config.compile_threads = 1  # the rows are parallel already
    dynamo_config.recompile_limit = dynamo_config.accumulated_recompile_limit  # one graph for each row
    contest = CONTESTS[sample.op]
    peers = contest.peers
    if sample.case.name == "host":
        peers = {"jg": peers["jg"], "torch": contest.eager or peers["torch"]}
    gc.collect()
    return Row(sample, {name: peer for name, peer in peers.items() if name not in skip})


def warm_up(sample: Sample, skip: Sequence[str]) -> None:
    """Compiles. Eager torch has nothing to compile, and takes the most memory."""
    if any(map(lacks_memory, _row_of(sample, [*skip, "torch"]).failed.values())):
        raise torch.OutOfMemoryError("a peer ran out of memory")


def measure(sample: Sample, skip: Sequence[str]) -> dict[str, Any]:
    return (_host_times if sample.case.name == "host" else _device_times)(_row_of(sample, skip))


def measure_briefly(sample: Sample, skip: Sequence[str]) -> dict[str, Any]:
    row = _row_of(sample, skip)
    with jg.strict():
        return {"results": row.times(0.04, BRIEF_ROUNDS), "failed": row.failed}


def _device_times(row: Row) -> dict[str, Any]:
    op = row.sample.definition[0]
    dispatch = explain_inputs(op, row.sample.trainable(row.args)[0])
    work = [spec.work(row.sample._replace(spec=spec.name).inputs("cuda", exact=False)) for spec in op.specs.values()]
    with jg.strict():
        results = row.times(1.0)
        if op.backward:
            forwards = {name: Contender(f, lambda: row.fresh()[0]) for name, f in row.functions.items()}
            for name, timing in interleave(forwards, ROUNDS, seconds_each=0.05).items():
                results[name]["forward_us"] = timing.us
    flops, moved = map(sum, zip(*work, strict=True))
    return {"flops": flops, "bytes": moved, "dispatch": dispatch.forward, "results": results, "failed": row.failed}


def _host_times(row: Row) -> dict[str, Any]:
    """Wall time per call in a chain of calls. Each is fed by the one before, unless its results are losses."""
    fed = sum(grad is not None and grad.shape == arg.shape for grad, arg in zip(row.grads, row.args, strict=False))

    def chain(function: Function, backward: bool) -> float:
        args, leaves, grads = row.fresh()
        make, rest = args._make, args[fed:]
        ends: list[Tensor] = []
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(CHAIN):
            results = _results(function, args)
            if fed:
                args = make((*results[:fed], *rest))
            else:
                ends += results
        if backward:
            gradients(ends or results, leaves, grads * (1 if fed else CHAIN))
        return (time.perf_counter() - began) / CHAIN * 1e6

    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in row.functions}
    with jg.strict():
        for turn in range(ROUNDS):
            for name in in_balanced_order(list(samples), turn):
                if turn < 3 or CHAIN * sum(map(sum, samples[name])) < CHAINS_US:
                    samples[name].append((chain(row.functions[name], False), chain(row.functions[name], True)))
    medians = {n: [round_to(statistics.median(each), 3) for each in zip(*s, strict=True)] for n, s in samples.items()}
    results = {name: {"forward_us": forward, "us": both} for name, (forward, both) in medians.items()}
    return {"results": results, "failed": row.failed}


def growth(sample: Sample) -> dict[str, Any]:
    """Our own time and memory on multiples of the case's tokens, as far as the card holds them."""
    contest, found = CONTESTS[sample.op], {}
    assert contest.tokens is not None
    for factor in GROWTH:
        params = {**sample.case.params, contest.tokens: factor * sample.case.params[contest.tokens]}
        try:
            row = Row(
                sample._replace(case=dataclasses.replace(sample.case, params=params)), {"jg": contest.peers["jg"]}
            )
            with jg.strict():
                found[str(factor)] = row.times(0.02)["jg"]
        except torch.OutOfMemoryError:
            break
        del row
    return {"results": found, "failed": {}}


def ceilings() -> dict[str, float]:
    """What this card does on a plain copy and a plain matrix product."""
    source = torch.randn(2**29, device="cuda", dtype=torch.bfloat16)
    copy, matrix = torch.empty_like(source), source[: 8192**2].view(8192, 8192)
    work: dict[str, tuple[int, Callable[[Any], object]]] = {
        "bytes_per_second": (2 * source.nbytes, lambda _: copy.copy_(source)),
        "flops_per_second": (2 * 8192**3, lambda _: matrix @ matrix),
    }
    timings = interleave({name: Contender(run) for name, (_, run) in work.items()}, 15)
    return {name: round_to(amount / timings[name].us * 1e6, 4) for name, (amount, _) in work.items()}
