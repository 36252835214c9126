"""The shipped kernels: fresh evidence, full coverage, and compilation for every architecture that they claim."""

import contextlib
import dataclasses
import shutil

import pytest
import torch
from justgoal_kernels.agent import ledger

from justgoal_kernels.gate import Rejection, candidate, evidence, stages
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.compiling import compile_sample
from justgoal_kernels.gate.processes import in_parallel
from justgoal_kernels.gate.samples import Sample, cases_of
from justgoal_kernels.gate.stages import Gate, Trial
from justgoal_kernels.runtime.definition import OPS
from justgoal_kernels.runtime.files import GENERATED
from justgoal_kernels.runtime.fingerprint import source_hash
from justgoal_kernels.runtime.target import TARGETS
from justgoal_kernels.runtime.tree import installed, read_tree

KERNELS = [kernel for op in OPS for kernel in read_tree(GENERATED, op)]
each_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=[kernel.label for kernel in KERNELS])


def test_all_evidence_is_fresh():
    assert evidence.problems(GENERATED) == [], "run `jg verify --refresh` on a GPU"


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_every_class_has_one_portable_kernel_each_way(op):
    admitted = [Candidate.of(kernel) for kernel in read_tree(GENERATED, op.name) if kernel.arch == "portable"]
    claims = [(each.spec, name) for each in admitted for name in each.classes]
    assert sorted(claims) == sorted((spec, name) for spec in op.specs for name in op.classes)


@pytest.fixture(scope="module")
def records():
    return ledger.read(GENERATED / ledger.NAME)


@each_kernel
def test_the_ledger_has_its_verdict_and_its_source(kernel, records):
    verdict = next(record for record in records if record.get("hashes", {}).get("source") == kernel.hash)
    assert ledger.candidate_of(verdict, records).hashes["source"] == kernel.hash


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
    """With few cores, only those with a float32 mask."""
    whole, card = Candidate.of(kernel), TARGETS["sm86"]
    samples = [Sample(whole.op, whole.spec, case, 0) for case, _ in cases_of(OPS[whole.op], "parity", whole.classes)]
    if stages.cpu_count() < 8:
        samples = [each for each in samples if getattr(each.inputs("meta").attn_mask, "dtype", None) == torch.float32]
    jobs = [(kernel.path, sample, card) for sample in samples]
    results = in_parallel(compile_sample, jobs, stages.cpu_count(), stages.COMPILE_SECONDS)
    assert [str(result) for result in results if isinstance(result, Rejection)] == []
    assert max(each["shared"] for result in results for each in result["resources"]) <= card.shared_memory


@pytest.mark.parametrize(
    ("file", "edit", "problem"),
    [
        ("forward.py", lambda text: text.replace('"""RMSNorm', '# A note.\n"""Reworded. RMSNorm'), None),
        ("forward.cu", lambda text: "/* A note. */\n" + text.replace("\n", "\r\n"), None),
        ("forward.py", lambda text: text + "EXTRA = 1\n", "its source changed"),
        ("forward.cu", lambda text: text.replace("+ eps", "- eps"), "its source changed"),
        ("forward.json", lambda text: text.replace('"gate": ', '"gate": 9'), "of the gate"),
        ("forward.json", lambda text: text.replace('"helpers": "', '"helpers": "0'), "its helpers changed"),
        ("forward.json", lambda text: text.replace('"reference": "', '"reference": "0'), "its reference changed"),
        ("forward.json", lambda text: "", "not valid JSON"),
    ],
)
def test_what_makes_evidence_stale(tmp_path, file, edit, problem):
    path = shutil.copytree(GENERATED / "rms_norm", tmp_path / "rms_norm") / "sm90" / file
    path.write_text(edit(path.read_text()))
    found = evidence.problems(tmp_path)
    assert len(found) == (problem is not None)
    assert all(problem in each for each in found)


def test_only_the_helpers_that_a_kernel_uses_count(tmp_path, monkeypatch):
    monkeypatch.setattr(candidate, "PACKAGE", tmp_path)
    library, hashes = "A = {}\nB = {}\n@jit({})\ndef used():\n    return A\ndef unused():\n    return B\n", []
    (tmp_path / "triton_lib").mkdir()
    (tmp_path / "triton_lib/__init__.py").write_text("from .inner import unused, used\n")
    for values in ((1, 1, 1), (1, 2, 1), (2, 1, 1), (1, 1, 2)):
        (tmp_path / "triton_lib/inner.py").write_text(library.format(*values))
        source = "from justgoal_kernels.triton_lib import used"
        hashes.append(Candidate("", "rms_norm", "forward", "portable", (), source).hashes["helpers"])
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 3


def test_hashes_are_the_same_under_every_python():
    source = 'def f(x):\n    """Doc."""\n    return f"a{x!r:>{x}} {{b}}" + f"""\n{x}"""  # note\n'
    assert source_hash(source, "int a; // note") == "308f9d0de1d86055"
