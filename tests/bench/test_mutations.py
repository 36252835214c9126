"""The mutation test of the gate, with the GPU's answers scripted."""

import ast
import collections
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from bench.mutations import __main__ as command
from bench.mutations import device, edits, seeds, workers
from bench.mutations.lab import Lab, same_code
from justgoal_kernels.gate import Rejection, static
from justgoal_kernels.gate.compiling import compile_sample
from justgoal_kernels.gate.samples import Sample, cases_of
from justgoal_kernels.runtime.plans.target import TARGETS
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.files import CSRC
from justgoal_kernels.runtime.stored.sources import read_source

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def originals():
    return [command.with_one_class(each, 1) for each in command.shipped([], "sm90")]


def test_mutants_are_distinct_and_spread_over_kernels_and_kinds(originals):
    chosen = list(itertools.islice(edits.mutants(originals, 1), 320))
    sources = {repr(each.source) for each in [*originals, *(mutant.candidate for mutant in chosen)]}
    assert len(sources) == len(originals) + 320
    assert {mutant.original for mutant in chosen} == set(originals)
    kinds = collections.Counter(mutant.mutation.kind for mutant in chosen)
    assert all(kinds[kind] >= 30 for kind in edits.KINDS)
    for original in originals:  # or its mutants would be rejected for nothing
        static.check(original)
    for mutant in chosen:
        if mutant.mutation.file.endswith(".py"):
            ast.parse(mutant.candidate.source.named(mutant.original.entry_point)[mutant.mutation.file])


def test_the_cases_of_every_op_are_told_light_from_heavy():
    for op in OPS.values():
        case = next(case for case in op.cases if case.kind == "parity")
        assert not workers._is_heavy(op.name, case.name, 1), op.name
    assert workers._is_heavy("attention", "b4 s4096 h32/8 d128 causal", 1)


def test_the_first_mutants_reach_every_file_that_has_device_code(originals):
    reached = {each.path for each in itertools.islice(edits.mutants(originals, 1), 200)}
    shared = {name: text for original in originals for name, text in original.files.items()}
    missed = {name for name, text in shared.items() if "@triton.jit" in text or "DEVICE" in text} - reached
    assert missed == {"_shared/common/pdl.py"}  # it has no arithmetic
    assert {f"csrc/{path.name}" for path in CSRC.iterdir()} - reached == {"csrc/assertion.cuh"}  # likewise
    assert "_shared/gemm/mainloop.cuh" in reached


def test_a_fault_in_a_primitive_reaches_the_binary_unless_it_is_compiled_out(tmp_path):
    (original,) = [each for each in command.shipped(["rms_norm"], "sm90") if each.name == "rms_norm/sm90/forward"]
    every = edits.mutations(original)
    fault = next(each for each in every if each.file.endswith("csrc/reduce.cuh") and each.new == "0.01f")
    harmless = fault._replace(new="0.00f")
    sample = Sample("rms_norm", "forward", cases_of(OPS["rms_norm"], "timed", ["wide"])[0][0], 0)
    kernels = [original, *(edits.Mutant(original, each).candidate for each in (fault, harmless))]
    paths = [kernel.write(tmp_path / str(index)) for index, kernel in enumerate(kernels)]
    before, *plans = (compile_sample(path, sample, TARGETS["sm90"])["plan"] for path in paths)
    assert [same_code(before, plan) for plan in plans] == [False, True]


def test_a_change_is_seen_with_no_tolerance():
    before = torch.tensor([1.0, 0.25, torch.nan, -torch.inf], dtype=torch.bfloat16)
    assert device.change(before.clone(), before) is None
    for index, value, ulps in ((1, 0.25 + 2**-9, 0.25), (0, torch.nan, 1e9), (2, 0.0, 1e9), (3, 0.0, 1e9)):
        assert device.change(before.index_fill(0, torch.tensor(index), value), before) == ulps


@pytest.mark.parametrize(
    ("answers", "outcome"),
    [
        ({}, "unchanged"),
        ({"same_code": True, "compare": "it must not run"}, "unchanged"),
        ({"compare": 0.5}, "survived"),
        ({"compare, other sizes": 7.0, "parity of the mutant": "wrong"}, "survived"),
        ({"compare, other sizes": "an illegal memory access"}, "survived"),
        ({"compare": 9.0, "parity of the mutant": "wrong"}, "caught"),
        ({"compare": 9.0, "parity of the mutant": "wrong", "parity of the original": "wrong"}, "error"),
        ({"compare": 9.0, "parity of the mutant": "CUDA out of memory"}, "error"),
        ({"compare": 0.5, "_check_range of the mutant": "rounds to float16"}, "caught"),
        ({"_check_range of the mutant": "rounds to float16"}, "unchanged"),
        ({"compare": "timed out after 5 s"}, "crashed"),
        ({"compare": "CUDA out of memory"}, "error"),
        ({"compile_sample": "a type error"}, "invalid"),
    ],
)
def test_only_a_real_rejection_counts_as_a_catch(originals, tmp_path, monkeypatch, answers, outcome):
    original = originals[0]

    class Scripted:
        def call(self, function, *args, timeout):
            name = function.__name__
            if name == "compare" and args[1].seed != 1:
                name = "compare, other sizes"
            answer = answers.get(f"{name} of the {args[0]}" if name in ("parity", "_check_range") else name)
            if isinstance(answer, str):
                raise Rejection(answer)
            if name == "compile_sample":
                return {"plan": "original" if read_source(args[0]) == original.source else "mutant"}
            return {"free_bytes": 2**40, "prepare": 0.0}.get(name, answer)

    monkeypatch.setattr(workers, "Child", lambda gpu=False: Scripted())
    lab = Lab(TARGETS["sm90"], tmp_path, seed=1, jobs=1, workers=1, seconds=60)
    mutant = next(edits.mutants([original], 1))
    assert lab.examine(mutant)["outcome"] == outcome
    lab.deadline = 0
    assert lab.examine(mutant) == {"outcome": "unfinished"}


def test_seeds_run_every_case_once_and_name_a_rejection(tmp_path, monkeypatch, capsys):
    seen, troubles = [], {(7, "silu halves"): "CUDA out of memory", (8, "past 2^31"): "output has an error"}

    class Scripted:
        def call(self, function, path=None, sample=None, *args, timeout):
            if sample is None:
                return 2**40
            if trouble := sample.spec == "forward" and troubles.pop((sample.seed, sample.case.name), None):
                raise Rejection(trouble)
            seen.append((sample.spec, sample.case.name, sample.seed))
            return True

        def close(self):
            pass

    monkeypatch.setattr(workers, "Child", lambda gpu=False: Scripted())
    monkeypatch.setattr(command, "require_gpu", lambda: TARGETS["sm80"])
    out = tmp_path / "out"
    assert command.main(["glu", "--seeds", "1", "--seed", "7", "--out", str(out)]) == 0
    out.write_text(out.read_text() + '{"format": 1, "ty')  # as a kill leaves it
    assert command.main(["glu", "--seeds", "2", "--out", str(out)]) == 1
    assert command.main(["rope", "--seeds", "2", "--out", str(out)]) == 2
    assert "differs in kernels, cases" in capsys.readouterr().err
    names = [case.name for case in OPS["glu"].cases if case.kind == "parity"]
    assert sorted([*seen, ("forward", "past 2^31", 8)]) == sorted(itertools.product(OPS["glu"].specs, names, (7, 8)))
    records = list(map(json.loads, out.read_text().splitlines()))[1:]
    assert sum(record["cases"] for record in records) == len(seen)
    reasons = [(record["size"], record["seed"], text) for record in records for text in record["rejected"].values()]
    assert reasons == [("large", 8, "past 2^31: output has an error")]


def test_kernels_share_a_reference_and_only_the_wrong_one_is_rejected(monkeypatch):
    kernels = [each for each in command.shipped(["rms_norm"], "sm90") if each.spec == "forward"]
    groups = []

    def call(function, paths, sample, *args, timeout):
        groups.append(len(paths))
        if sample.case.name == "wide" and any(path.with_suffix(".cu").exists() for path in paths):
            raise Rejection("wrong")
        return True

    monkeypatch.setattr(seeds, "on_the_gpu", lambda _: workers.Pool([mock.Mock(call=call)]))
    (result,) = seeds.parity_results(kernels, [1], False, TARGETS["sm90"], 1, runs=True)
    assert result["rejected"] == {"rms_norm/sm90/forward": "wide: wrong"}
    assert result["cases"] == sum(groups) - 3 > len(groups)


def test_a_continued_run_examines_only_mutants_that_lack_a_verdict(tmp_path, monkeypatch):
    outcomes = ["caught", "unfinished", "error", "caught", "caught"]
    lab = mock.Mock(examine=lambda _: {"outcome": outcomes.pop(0), "reason": "none"})
    monkeypatch.setattr(command, "Lab", lambda *_: lab)
    monkeypatch.setattr(command, "require_gpu", lambda: TARGETS["sm80"])
    line = ["glu", "--mutants", "3", "--out", str(tmp_path / "out")]
    assert [command.main(line), command.main(line), outcomes] == [1, 0, []]
    assert json.loads((tmp_path / "out").read_text().splitlines()[-1])["outcomes"] == {"caught": 3}


def test_a_hang_counts_only_if_the_mutant_also_hangs_alone():
    hang, clean = {"outcome": "crashed", "reason": "crash or hang: timed out after 5 s"}, {"outcome": "unchanged"}
    answers = {"stalled": [hang, clean], "endless": [hang, hang], "quick": [clean]}
    lab = mock.Mock(examine=lambda name: answers[name].pop(0))
    with ThreadPoolExecutor(2) as pool:
        assert dict(command._verdicts(lab, pool, dict(enumerate(answers)))) == {0: clean, 1: hang, 2: clean}
    assert not any(answers.values())


def test_the_share_is_of_those_that_change_results():
    outcomes = ["caught", "caught", "crashed", "survived", "unchanged", "invalid", "error"]
    total = command.summary([{"outcome": outcome, "change": 2.0} for outcome in outcomes])
    assert (total["changed"], total["share"], total["survivors_within_an_ulp"]) == (4, 0.75, 0)
