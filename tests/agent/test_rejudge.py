"""An edit of a primitive enters only through `jg-agent rejudge`, whose GPU stages are replaced here."""

import shutil

import pytest
from justgoal_kernels.agent.admission import incumbents, ledger, rejudge
from justgoal_kernels.agent.cli import main
from pretend import CARD, PretendGate
from support import ROOT, copy_kernels

from justgoal_kernels.gate import candidate, evidence, verify
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored import sources
from justgoal_kernels.runtime.stored.files import write_record
from justgoal_kernels.runtime.stored.tree import read_kernel

pytestmark = pytest.mark.slow
EDITED = "value = 0.5f;"


@pytest.fixture(scope="module")
def plans_before():
    """Every test asks the same of the other checkout, whose process takes seconds to start."""
    ask, answers = rejudge._plans_before, []

    def once(*request):
        answers[:] = answers or [ask(*request)]
        return answers[0]

    return once


@pytest.fixture
def kernel(tmp_path, monkeypatch, plans_before):
    """The only shipped kernel, after an edit of a primitive. The repository is the checkout from before."""
    copy_kernels(tree := tmp_path / "generated", "rms_norm", "sm90")
    for path in tree.glob("rms_norm/*/backward*"):
        path.unlink()
    primitive = shutil.copytree(ROOT / "csrc", tmp_path / "csrc") / "reduce.cuh"
    primitive.write_text(primitive.read_text().replace("value = 0.0f;", EDITED))
    monkeypatch.setattr(sources, "CSRC", primitive.parent)
    monkeypatch.setattr(rejudge, "_plans_before", plans_before)
    for module in (rejudge, evidence):
        monkeypatch.setattr(module, "GENERATED", tree)
    for module in (rejudge, verify):
        monkeypatch.setattr(module, "require_gpu", lambda: CARD)
        monkeypatch.setattr(module, "Gate", PretendGate)
    return read_kernel(tree / "rms_norm/sm90/forward.py")


@pytest.mark.parametrize("shipped", [True, False])
def test_refresh_takes_new_primitives_only_for_a_users_own_kernel(kernel, tmp_path, monkeypatch, capsys, shipped):
    monkeypatch.setenv("JG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(verify, "installed", lambda *_: [kernel])
    monkeypatch.setattr(verify, "trees", list)
    if not shipped:
        monkeypatch.setattr(evidence, "GENERATED", tmp_path / "elsewhere")
    verify.verify([OPS["rms_norm"]], refresh=True)
    assert ("`rejudge`" in capsys.readouterr().out) == shipped
    assert (read_kernel(kernel.path).evidence == kernel.evidence) == shipped


@pytest.mark.parametrize(("slowdown", "same_plans"), [(1.0, False), (1.1, False), (1.1, True)])
def test_an_edit_is_timed_against_the_old_binaries_and_recorded(kernel, monkeypatch, slowdown, same_plans):
    pretend = PretendGate.admit

    def admit(gate, trials):
        pretend(gate, trials)
        for case, times in trials[0].findings["times"].items():
            assert trials[0].incumbents[times["class"]].plans[case]["steps"][0]["name"] == "rms_norm_forward"
            times["us"] *= slowdown
            trials[0].plans[case] = trials[0].incumbents[times["class"]].plans[case] if same_plans else {}

    monkeypatch.setattr(PretendGate, "admit", admit)
    tree, rejected = kernel.tree, slowdown > 1 and not same_plans
    assert main(["rejudge", "--before", str(ROOT)]) == rejected
    assert bool(evidence.problems(tree)) == rejected and (read_kernel(kernel.path).key == kernel.key) == rejected
    records = ledger.read(tree / ledger.NAME)
    assert ("it gets slower" in (records[-1]["failure"] or "")) == rejected
    assert EDITED in ledger.by_id(records)[records[-1]["library"]["csrc/reduce.cuh"]]["text"]


def test_an_op_may_change_too_but_not_its_timed_calls(kernel, monkeypatch, capsys):
    monkeypatch.setattr(candidate, "_op_hash", lambda op: "with another held-out case")
    assert main(["rejudge", "glu", "--before", str(ROOT)]) == 0 and read_kernel(kernel.path).evidence == kernel.evidence
    with monkeypatch.context() as patch:
        patch.setattr(incumbents, "signature", lambda *_: "other sizes")
        assert main(["rejudge", "rms_norm", "--before", str(ROOT)]) == 2 and "do not fit" in capsys.readouterr().err
    assert main(["rejudge", "rms_norm", "--before", str(ROOT)]) == 0
    assert not evidence.problems(kernel.tree) and read_kernel(kernel.path).evidence["admitted"] == kernel.admitted


def test_the_incumbent_must_be_what_the_evidence_speaks_of(kernel, tmp_path, capsys):
    hashes = kernel.evidence["hashes"] | {"launch": "older still"}
    write_record(kernel.path.with_suffix(".json"), kernel.evidence | {"hashes": hashes})
    assert main(["rejudge", "--before", str(ROOT)]) == main(["rejudge", "--before", str(tmp_path)]) == 2
    errors = capsys.readouterr().err
    assert "is fresh" in errors and "no checkout of this library" in errors
