"""Measures one row. Each row has a process of its own, so peers compile in parallel and a crash costs only that row."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor

import justgoal_kernels as jg
from justgoal_kernels.gate.baselines import gradients
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.gate.timing import Contender, interleave, rotated, round_to
from justgoal_kernels.runtime.dispatch import DISPATCHERS
from justgoal_kernels.runtime.explain import explain_inputs

from .peers import HOST, PEERS, Function, Peer

ROUNDS = 40
CHAIN = 32


class Row:
    def __init__(self, sample: Sample, peers: Mapping[str, Peer]) -> None:
        self.sample = sample
        args, self.grads = sample.draw("cuda")
        self.args, self.leaves = sample.trainable(args)
        self.functions: dict[str, Function] = {}
        self.failed: dict[str, str] = {}
        ours: list[Tensor] = []
        for name, peer in peers.items():
            try:
                if function := peer(self.args):
                    with jg.strict():
                        results = self.step(function, self.fresh_grads())
                    ours = ours or results
                    _compare(results, ours)
                    self.functions[name] = function
            except Exception as error:
                if name == "jg":
                    raise
                self.failed[name] = f"{type(error).__name__}: {error}".splitlines()[0][:120]

    def fresh_grads(self) -> list[Tensor | None]:
        return [grad if grad is None else grad.clone() for grad in self.grads]  # Liger overwrites them

    def step(self, function: Function, grads: Sequence[Any]) -> list[Tensor]:
        output = function(self.args)
        return [output, *gradients([output], self.leaves, grads)]

    def peak_mib(self, function: Function) -> int:
        grads = self.fresh_grads()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.step(function, grads)
        return round((torch.cuda.max_memory_allocated() - before) / 2**20)


def _compare(theirs: Sequence[Tensor], ours: Sequence[Tensor]) -> None:
    """Guards against timing a different computation. Accuracy is the gate's business."""
    for their, our in zip(theirs, ours, strict=True):
        if not (gap := float((their.detach().float() - our.detach()).norm() / our.detach().float().norm())) < 0.05:
            raise ValueError(f"its results differ from ours by {gap:.2g}")


_prepared: list[Row] = []


def prepare(sample: Sample, host: bool, skip: Sequence[str]) -> None:
    torch._inductor.config.compile_threads = 1  # the rows are parallel already
    peers = HOST[sample.op][1] if host else PEERS[sample.op]
    _prepared[:] = [Row(sample, {name: peer for name, peer in peers.items() if name not in skip})]
    torch.cuda.empty_cache()


def device_times() -> dict[str, Any]:
    (row,) = _prepared
    dispatch = explain_inputs(DISPATCHERS[row.sample.op], row.args)
    specs = row.sample.definition[0].specs.values()
    work = [spec.work(row.sample._replace(spec=spec.name).inputs("cuda", exact=False)) for spec in specs]
    with jg.strict():
        steps = {n: Contender(functools.partial(row.step, f), row.fresh_grads) for n, f in row.functions.items()}
        both = interleave(steps, ROUNDS, seconds_each=0.2)
        forwards = {n: Contender(f, lambda: row.args) for n, f in row.functions.items()}
        forward = interleave(forwards, ROUNDS, seconds_each=0.05)
        results = {
            name: {"us": both[name].us, "noise": both[name].noise, "forward_us": forward[name].us}
            | {"mib": row.peak_mib(function)}
            for name, function in row.functions.items()
        }
    flops, moved = map(sum, zip(*work, strict=True))
    return {"flops": flops, "bytes": moved, "dispatch": dispatch.forward, "results": results, "failed": row.failed}


def host_times() -> dict[str, Any]:
    """Wall time per call in a chain of calls, each fed by the one before."""
    (row,) = _prepared

    def chain(function: Function, backward: bool) -> float:
        value, rest, make, grads = row.args[0], row.args[1:], type(row.args), row.fresh_grads()
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(CHAIN):
            value = function(make(value, *rest))
        if backward:
            gradients([value], row.leaves, grads)
        return (time.perf_counter() - began) / CHAIN * 1e6

    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in row.functions}
    with jg.strict():
        for turn in range(ROUNDS):
            for name in rotated(list(samples), turn):
                samples[name].append((chain(row.functions[name], False), chain(row.functions[name], True)))
    medians = {n: [round_to(statistics.median(each), 3) for each in zip(*s, strict=True)] for n, s in samples.items()}
    results = {name: {"forward_us": forward, "us": both} for name, (forward, both) in medians.items()}
    return {"results": results, "failed": row.failed}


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
