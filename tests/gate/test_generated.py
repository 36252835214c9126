"""The shipped kernels: fresh evidence, full coverage, and compilation for every architecture that they claim."""

import contextlib
import dataclasses

import pytest
import torch
from justgoal_kernels.agent.admission import ledger

from justgoal_kernels.gate import Rejection, evidence, stages
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.compiling import compile_sample
from justgoal_kernels.gate.processes import in_parallel
from justgoal_kernels.gate.samples import Sample, cases_of
from justgoal_kernels.gate.stages import Gate, Trial
from justgoal_kernels.runtime.plans.target import TARGETS
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.files import GENERATED
from justgoal_kernels.runtime.stored.tree import installed, read_tree

KERNELS = [kernel for op in OPS for kernel in read_tree(GENERATED, op)]
each_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=[kernel.label for kernel in KERNELS])


def test_all_evidence_is_fresh():
    assert evidence.problems(GENERATED) == [], "run `jg-agent renew` on the toolchain that the evidence names"


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_every_class_has_one_portable_kernel_each_way(op):
    """Not every card has FP8, so those ops have theirs for Hopper."""
    arch = "sm90" if "fp8" in op.name else "portable"
    admitted = [Candidate.of(kernel) for kernel in read_tree(GENERATED, op.name) if kernel.arch == arch]
    claims = [(each.spec, name) for each in admitted for name in each.classes]
    assert sorted(claims) == sorted((spec, name) for spec in op.specs for name in op.classes)


@pytest.fixture(scope="module")
def records():
    return ledger.read(GENERATED / ledger.NAME)


@each_kernel
def test_the_ledger_has_its_verdict_and_its_source(kernel, records):
    verdicts = [each for each in records if each["kind"] == "verdict"]
    judged = [*verdicts, *(each for verdict in verdicts for each in verdict.get("dependents", {}).values())]
    assert kernel.admitted in [each.get("hashes", {}).get("source") for each in judged]
    latest = next(each for each in [*records, *judged] if each.get("hashes", {}).get("source") == kernel.hash)
    source = ledger.source_of(latest["source"], ledger.by_id(records), kernel.label)
    assert (ledger.candidate_of(latest, records).source if "constants" in latest else source).hash == kernel.hash


@pytest.mark.slow  # the evidence has the same for the oldest Triton
@each_kernel
def test_it_compiles_for_its_architectures(kernel, monkeypatch):
    """On its first class and its last. Its evidence has them all.

    With few cores, a portable kernel takes its first alone, for Hopper and for the card with the least shared memory.
    """
    whole, archs = Candidate.of(kernel), {"sm80", "sm86", "sm90", "sm100"}
    classes = whole.classes[0], whole.classes[-1]
    if whole.arch == "portable" and stages.cpu_count() < 8:
        classes, archs = classes[:1], {"sm86", "sm90"}
        monkeypatch.setattr(stages, "PORTABLE_ARCHS", archs)
    trial = Trial(dataclasses.replace(whole, classes=classes))
    with contextlib.closing(Gate(None)) as gate:
        gate.static([trial])
        gate.compile([trial], every_arch=True)
    assert trial.failure is None
    expected = archs if whole.arch == "portable" else {whole.arch}
    assert {key.split()[0] for key in trial.findings["compiled"]} == expected


@pytest.mark.parametrize("kernel", installed("attention", "portable"), ids=lambda kernel: kernel.label)
def test_attentions_parity_cases_fit_the_smallest_card(kernel):
    """With few cores, only those with a float32 mask, or else the last."""
    whole, card = Candidate.of(kernel), TARGETS["sm86"]
    samples = [Sample(whole.op, whole.spec, case, 0) for case, _ in cases_of(OPS[whole.op], "parity", whole.classes)]
    if stages.cpu_count() < 8:
        wide = [each for each in samples if getattr(each.inputs("meta").attn_mask, "dtype", None) == torch.float32]
        samples = wide or samples[-1:]
    jobs = [(kernel.path, sample, card) for sample in samples]
    results = in_parallel(compile_sample, jobs, stages.cpu_count(), stages.COMPILE_SECONDS)
    assert [str(result) for result in results if isinstance(result, Rejection)] == []
    assert max(each["shared"] for result in results for each in result["resources"]) <= card.shared_memory
