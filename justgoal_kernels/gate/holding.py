"""Times GPU work while sleeping blocks hold some SMs. held.py has the rule."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..runtime.compilers import cache
from ..runtime.compilers.cuda_backend import CudaProgram, CudaSource
from ..runtime.plans.driver import Executable
from ..runtime.plans.plan import Plan, View
from ..runtime.plans.target import Target, current_target
from . import held, timing
from .timing import Contender

ROUNDS, SECONDS_EACH = 11, 0.04
MOST_REST_SECONDS = 0.03
TRIES = 3  # of a slowdown that is above the limit


def holding_plan(card: Target, seconds: float) -> Plan:
    """Its only buffer is the flags."""
    blocks, source = held.held_sms(card.sm_count), CudaSource(Path(__file__).with_suffix(".cu"))
    arguments = [View(0, 0, (1 + blocks,), (1,), "int32"), int(seconds * 1e9)]
    program = CudaProgram(
        source, "hold_sms", (blocks, 1, 1), arguments, 1, card.shared_memory, False, {}, card.capability
    )
    step = program.step(cache.fetch(program.key, program.build))
    return Plan(inputs=1, outputs=0, copies=[], updates=[], numbers=0, buffers=[], steps=[step])


class Holder:
    """Holds its SMs for at most so many seconds at a time, so that work which waits for them is only late."""

    def __init__(self, seconds: float) -> None:
        card = current_target()
        assert card is not None
        self._kernel = Executable(holding_plan(card, seconds), torch.cuda.current_device())
        self._flags = torch.zeros(1 + held.held_sms(card.sm_count), dtype=torch.int32, pin_memory=True)
        self._stream = torch.cuda.Stream()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        torch.cuda.synchronize()  # on an idle card it gets the same SMs each time
        self._flags.zero_()
        with torch.cuda.stream(self._stream):
            self._kernel.launch([self._flags])
        try:
            while not (self._flags[1:].all() or self._stream.query()):
                pass
            yield
        finally:
            self._flags[0] = 1
            self._stream.synchronize()


class Slowdown(NamedTuple):
    us: float  # alone
    ratio: float  # of the time held to that


def _once(contender: Contender, holder: Holder) -> Slowdown:
    pair = {"alone": contender, "held": contender._replace(beside=holder.holding)}
    timings = timing.interleave(pair, ROUNDS, SECONDS_EACH)
    return Slowdown(timings["alone"].us, round(timings["held"].us / timings["alone"].us, 3))


def _rested(contender: Contender, about_us: float) -> Contender:
    """At the card's power limit the clock swings, and with it the ratio of two long calls."""

    def before() -> Any:
        time.sleep(min(2e-6 * about_us, MOST_REST_SECONDS))
        return contender.before()

    return contender._replace(before=before)


def slowdown(contender: Contender, about_us: float) -> Slowdown:
    """Of a call that takes about so long. One that is too slow is timed again, so that chance rejects no kernel."""
    holder, found = Holder(0.25 + 4e-6 * about_us), list[Slowdown]()
    while len(found) < TRIES and all(held.is_too_slow(*each) for each in found):
        found.append(_once(_rested(contender, about_us), holder))
    return min(found, key=lambda each: each.ratio)
