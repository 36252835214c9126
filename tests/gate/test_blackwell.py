"""The portable kernels' IR for sm_100, where MMAs run in the background and accumulate in tensor memory.

Triton's pipeliner can read an accumulator while its MMA is in flight, if a loop carries it through two MMAs
(triton-lang/triton#10821). No such card is needed to see that.
"""

import re

import pytest
from triton.backends.nvidia.compiler import CUDABackend

from justgoal_kernels.gate.compiling import traced
from justgoal_kernels.gate.processes import cpu_count
from justgoal_kernels.gate.samples import Sample, cases_of
from justgoal_kernels.runtime.plans.target import INTERPRETING, TARGETS
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.tree import installed

pytestmark = pytest.mark.skipif(INTERPRETING, reason="it compiles")

VALUE = r"%[\w#]+"


class Lowered(Exception):
    """Carries the IR out of the compiler, whose later stages take most of the time."""


@pytest.fixture
def programs_ir(monkeypatch):
    """Gives (name, IR) for each Triton function that an op's portable kernels launch on their timed cases."""
    make_ttgir = CUDABackend.make_ttgir

    def stop(*args):
        raise Lowered(make_ttgir(*args).str_nodebug())

    def lower(op, only=None):
        programs = {}
        for kernel in installed(op, "portable"):
            for case, _ in cases_of(OPS[op], "timed", kernel.evidence["classes"]):
                trace = traced(kernel.module, Sample(op, kernel.evidence["spec"], case, 0), TARGETS["sm100"])
                programs |= {program.key: program for program in trace.programs}
        for program in programs.values():
            if only is None or program.function.__name__ in only:
                with pytest.raises(Lowered) as lowered:
                    program.build()
                yield program.function.__name__, str(lowered.value)

    monkeypatch.setattr(CUDABackend, "make_ttgir", staticmethod(stop))
    return lower


class Execution:
    """Steps through IR, with every branch taken and every loop run three times, and notes the races."""

    def __init__(self, ir):
        self.values = {}  # what each name stands for now
        self.in_flight = []  # each MMA's accumulator and barrier, oldest first
        self.races = set()
        self.overlaps = False  # whether an iteration of a loop leaves an MMA in flight
        self.run(ir.splitlines())

    def value(self, name):
        return self.values.get(name, name)

    def run(self, lines):
        position = 0
        while position < len(lines):
            line = lines[position]
            position += 1
            if "scf.for" in line:
                closing = line[: len(line) - len(line.lstrip())] + "}"
                end = next(index for index in range(position, len(lines)) if lines[index].startswith(closing))
                self.loop(line, lines[position:end])
                position = end
            else:
                self.step(line)

    def loop(self, header, body):
        carried = dict(re.findall(rf"({VALUE}) = ({VALUE})", header.partition("iter_args")[2]))
        values = [self.value(name) for name in carried.values()]
        for _ in range(3):
            self.values.update(zip(carried, values, strict=True))
            self.run(body)
            self.overlaps |= bool(self.in_flight)
            values = [self.value(name) for name in re.findall(VALUE, body[-1])] if carried else []
        if carried:
            result = re.search(r"%\w+", header)[0]
            self.values.update({f"{result}#{index}": value for index, value in enumerate(values)})

    def step(self, line):
        names = re.findall(VALUE, line)
        if "ttg.memdesc_index" in line:
            self.values[names[0]] = object()  # another buffer in each iteration
        elif "ttng.tc_gen5_mma" in line and "is_async" in line:
            barrier = re.search(rf"({VALUE})\[{VALUE}\]", line)
            self.in_flight.append((self.value(names[2]), barrier and self.value(barrier[1])))
        elif "ttng.wait_barrier" in line:  # MMAs end in order
            barriers = [barrier for _, barrier in self.in_flight]
            if self.value(names[0]) in barriers:
                del self.in_flight[: barriers.index(self.value(names[0])) + 1]
        elif "ttng.tmem_load" in line or "ttng.tmem_store" in line:
            if any(accumulator == self.value(names[1]) for accumulator, _ in self.in_flight):
                self.races.add(line.partition(" : ")[0].strip())


@pytest.mark.slow
def test_the_delta_rules_scans_finish_each_mma_within_its_iteration(programs_ir):
    """Their state is an accumulator and also another MMA's operand, which the pipeliner gets wrong both ways."""
    found = list(programs_ir("gated_delta_rule", only=("_scan", "_summarise")))
    assert {name for name, ir in found if "tc_gen5_mma" in ir} == {"_scan", "_summarise"}
    assert [name for name, ir in found if (run := Execution(ir)).races or run.overlaps] == []


@pytest.mark.slow
@pytest.mark.skipif(cpu_count() < 8, reason="it takes minutes")
@pytest.mark.parametrize("op", OPS)
def test_no_accumulator_is_touched_while_its_mma_is_in_flight(op, programs_ir):
    assert [(name, races) for name, ir in programs_ir(op) if (races := Execution(ir).races)] == []


def test_a_wait_for_the_iteration_before_is_a_race():
    ir = """
      %first = ttg.memdesc_index %barriers[%zero]
      %last = scf.for %i = %zero to %count step %one iter_args(%before = %first) {
        %own = ttg.memdesc_index %barriers[%i]
        ttng.tc_gen5_mma %a, %b, %state, %true, %true, %own[%true] {is_async}
        ttng.wait_barrier %before, %phase
        %read = ttng.tmem_load %state
        scf.yield %own
      }
    """
    assert Execution(ir).races == {"%read = ttng.tmem_load %state"}
    assert Execution(ir.replace("wait_barrier %before", "wait_barrier %own")).races == set()
