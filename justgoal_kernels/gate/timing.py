"""The one way in which this project times GPU work: interleaved, with a cold L2 and the host kept ahead."""

import contextlib
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from .._compat import cuda_sleep

_HOPPER = {1: 1980e12, 2: 990e12, 4: 495e12}
# Datasheet peaks by a part of the card's name: bytes per second, and dense FLOP per second by the operands' bytes.
# The A100 has no FP8, so it multiplies those in half precision.
_PEAKS = {
    "A100": (2.04e12, {1: 312e12, 2: 312e12, 4: 156e12}),
    "H100 NVL": (3.94e12, _HOPPER),
    "H100": (3.36e12, _HOPPER),
    "H200": (4.9e12, _HOPPER),
    "B200": (8e12, {1: 5000e12, 2: 2500e12, 4: 1250e12}),
}
_CYCLES_PER_SECOND = 2e9  # about the highest clock of any card


class Contender(NamedTuple):
    run: Callable[[Any], object]  # timed; it is given what `before` returned
    before: Callable[[], Any] = lambda: None
    after: Callable[[], None] = lambda: None
    beside: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext  # entered for each call


class Timing(NamedTuple):
    us: float  # the median
    noise: float  # half the interquartile range, as a share of the median


def _once(contender: Contender, flush: torch.Tensor, head_start: float) -> tuple[float, float]:
    """Device and host seconds. The GPU spins for `head_start` first, while the host queues the whole call."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    state = contender.before()
    with contender.beside():
        cuda_sleep(int(head_start * _CYCLES_PER_SECOND))
        began = time.perf_counter()
        flush.zero_()
        start.record()
        contender.run(state)
        end.record()
        host = time.perf_counter() - began
        end.synchronize()
    return start.elapsed_time(end) / 1e3, host


def interleave(contenders: Mapping[str, Contender], rounds: int, seconds_each: float = 0.5) -> dict[str, Timing]:
    """Times the contenders in turn. One that has used its seconds sits out after three rounds."""
    flush = torch.empty(4 * torch.cuda.get_device_properties().L2_cache_size, dtype=torch.uint8, device="cuda")
    head_starts = {}
    for name, contender in contenders.items():
        host = min(_once(contender, flush, 0.0)[1] for _ in range(2))
        head_starts[name] = min(2 * host + 3e-4, 0.02)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for round in range(rounds):
        for name in in_balanced_order(list(contenders), round):
            if round < 3 or sum(samples[name]) < seconds_each:
                samples[name].append(_once(contenders[name], flush, head_starts[name])[0])
                contenders[name].after()
    timings = {}
    for name, seconds in samples.items():
        low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
        timings[name] = Timing(round_to(median * 1e6, 5), round_to((high - low) / 2 / median, 2))
    return timings


def in_balanced_order(names: list[str], turn: int) -> list[str]:
    """A row of a Williams square, in whose rows each name follows every other equally often.

    At the card's power limit a long call's time depends on the call before it, by several percent.
    """
    count = len(names)
    sign = -1 if count % 2 and turn % 2 else 1  # an odd count needs the mirrored rows too
    steps = [(place + 1) // 2 if place % 2 else -place // 2 for place in range(count)]
    return [names[(turn + sign * step) % count] for step in steps]


def round_to(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def is_bound_by_arithmetic(flops: int, moved: int, operands: torch.dtype = torch.bfloat16) -> bool:
    """By an H100's datasheet on every card, so that all agree on which calls are."""
    bandwidth, rates = _PEAKS["H100"]
    return flops / rates[operands.itemsize] > moved / bandwidth


def fastest_possible_us(flops: int, moved: int, operands: torch.dtype = torch.bfloat16) -> float:
    """By the datasheet, allowing for an L2 full of unwritten results; 0 for a card that is not listed."""
    card = torch.cuda.get_device_properties()
    for name, (bandwidth, rates) in _PEAKS.items():
        if name in card.name:
            return 1e6 * max(flops / rates[operands.itemsize], (moved - card.L2_cache_size) / bandwidth)
    return 0.0
