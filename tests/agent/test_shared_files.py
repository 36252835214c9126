"""A candidate is a set of files. Those that it shares with other kernels change only with all of them judged."""

import itertools
import shutil

import pytest
from justgoal_kernels.agent.admission import evaluate, ledger
from justgoal_kernels.agent.cli import main
from pretend import CARD, PretendGate
from regeneration import bench_fixture, command_that_writes, kernel  # noqa: F401
from support import copy_kernels, write_files

from justgoal_kernels.gate import held
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.evidence import problems
from justgoal_kernels.runtime.stored import swap
from justgoal_kernels.runtime.stored.files import CSRC, GENERATED
from justgoal_kernels.runtime.stored.sources import files_in
from justgoal_kernels.runtime.stored.tree import read_kernel

SHARED = "_shared/rows/tiles.py"
OTHERS = ["glu/portable/backward.py", "glu/portable/forward.py", "rms_norm/portable/backward.py"]
ALONE = '''"""A kernel that uses one file of its own."""
from generated.rms_norm.portable.mine import SPEED
def supports(): ...
def launch(): ...
'''


class Desk:
    """A tree with two ops that share files, and a workspace for one of them."""

    def __init__(self, folder, *options):
        self.tree, self.folder = folder / "tree", folder / "workspace"
        for op in ("rms_norm", "glu"):
            copy_kernels(self.tree, op, "portable")
        assert self.run("goal", "rms_norm", "--out", self.folder, *options) == 0

    def run(self, *arguments):
        return main([*map(str, arguments), "--tree", str(self.tree)])

    def judge(self, files):
        write_files(self.folder / "candidates", files)
        self.run("evaluate", self.folder)
        return ledger.read(self.tree / ledger.NAME)[-1]

    def with_shared(self, own, shared):
        return self.judge({"forward.py": kernel(own), SHARED: (GENERATED / SHARED).read_text() + shared})


@pytest.fixture(autouse=True)
def pretend(monkeypatch):
    monkeypatch.setattr(evaluate, "Gate", PretendGate)
    monkeypatch.setattr(evaluate, "require_gpu", lambda: CARD)


def test_a_faster_shared_file_enters_with_new_evidence_for_all_its_users(tmp_path):
    desk = Desk(tmp_path)
    verdict = desk.with_shared("", "SPEED = 2\n")
    assert sorted(verdict["dependents"]) == OTHERS
    assert desk.run("promote") == 0
    assert (desk.tree / SHARED).read_text().endswith("SPEED = 2\n") and problems(desk.tree) == []
    records = ledger.read(desk.tree / ledger.NAME)
    assert ledger.candidate_of(verdict, records).files[SHARED].endswith("SPEED = 2\n")
    for name in OTHERS:
        other = read_kernel(desk.tree / name)
        assert {(each["incumbent"], each["us"]) for each in other.evidence["times"].values()} == {(100, 50)}
        stored = ledger.source_of(verdict["dependents"][name]["source"], ledger.by_id(records), name)
        assert stored == Candidate.of(other).source


@pytest.mark.parametrize(
    ("speed", "fix", "wins"), [(1, [], False), (1, ["--fix", "a race"], True), (0.9, ["--fix", "a race"], False)]
)
def test_a_fix_has_only_to_be_no_slower(tmp_path, speed, fix, wins):
    desk = Desk(tmp_path)
    files = {"forward.py": kernel(f"SPEED = {speed}"), SHARED: (GENERATED / SHARED).read_text() + "MENDED = 1\n"}
    write_files(desk.folder / "candidates", files)
    assert desk.run("evaluate", desk.folder, *fix) == desk.run("promote") == 0 and problems(desk.tree) == []
    assert (desk.tree / SHARED).read_text().endswith("MENDED = 1\n") == wins
    assert read_kernel(desk.tree / "rms_norm/portable/forward.py").evidence["origin"].get("fix") == (
        "a race" if wins else None
    )


@pytest.mark.parametrize(("slowdown", "status"), [(1.2, "passed"), (1.5, "rejected")])
def test_a_candidate_must_keep_to_the_limit_on_held_sms(tmp_path, slowdown, status, monkeypatch, capsys):
    monkeypatch.setattr(held, "SHORT_US", 0)
    desk = Desk(tmp_path)
    assert "at most 1.25 times as long" in (desk.folder / "BRIEF.md").read_text()
    assert desk.judge({"forward.py": kernel(f"SPEED = 2\nHELD = {slowdown}")})["status"] == status
    words = {"passed": "1.20x as long with SMs held", "rejected": "1.50 times as long while some SMs are held"}
    assert words[status] in capsys.readouterr().out
    assert desk.run("promote") == 0 and problems(desk.tree) == []
    times = read_kernel(desk.tree / "rms_norm/portable/forward.py").evidence["times"].values()
    assert {each.get("held") for each in times} == {slowdown if status == "passed" else None}


@pytest.mark.parametrize(("before", "status"), [(1.2, "rejected"), (1.4, "passed")])
def test_a_dependent_may_break_that_limit_only_if_it_did_before(tmp_path, before, status, monkeypatch):
    monkeypatch.setattr(held, "SHORT_US", 0)
    desk, text = Desk(tmp_path), (GENERATED / OTHERS[0]).read_text()
    write_files(desk.tree, {OTHERS[0]: f"{text}HELD = {before}\n"})
    write_files(desk.folder / "candidates", {OTHERS[0]: f"{text}HELD = 1.5\n"})
    verdict = desk.with_shared("SPEED = 2", "A = 1\n")
    assert verdict["status"] == status and ("SMs are held" in verdict.get("reason", "")) == (status == "rejected")


def test_a_withdrawn_winner_is_never_promoted(tmp_path, capsys):
    desk, verdicts = Desk(tmp_path), tmp_path / "verdicts.jsonl"
    before = files_in(desk.tree)
    write_files(desk.folder / "candidates", {"forward.py": kernel("SPEED = 2")})
    assert desk.run("evaluate", desk.folder, "--ledger", verdicts) == 0
    assert desk.run("withdraw", verdicts, "--reason", "a rare race") == 0
    assert (desk.run("promote"), desk.run("promote", verdicts)) == (0, 1) and files_in(desk.tree) == before
    assert "skipped rms_norm/portable/forward: it was withdrawn: a rare race" in capsys.readouterr().out
    verdicts.write_text("")
    assert desk.run("withdraw", verdicts, "--reason", "none") != 0 and "nothing to withdraw" in capsys.readouterr().err


def test_a_winner_may_not_slow_another_kernel(tmp_path):
    desk = Desk(tmp_path)
    before, verdict = files_in(desk.tree), desk.with_shared("SPEED = 4", "SPEED = 0.9\n")
    assert (verdict["status"], verdict["stage"]) == ("rejected", "dependents")
    assert f"also uses {SHARED}" in verdict["reason"] and "gets slower" in verdict["reason"]
    assert desk.run("promote") == 0 and files_in(desk.tree) == before


@pytest.mark.parametrize(("added", "status"), [("MENDED = 1\n", "passed"), ("WRONG = True\n", "rejected")])
def test_the_entry_points_of_other_kernels_may_change_with_a_shared_file(tmp_path, added, status):
    desk, other = Desk(tmp_path), OTHERS[0]
    write_files(desk.folder / "candidates", {other: (GENERATED / other).read_text() + added})
    assert desk.with_shared("SPEED = 2", "A = 1\n")["status"] == status
    assert desk.run("promote") == 0 and problems(desk.tree) == []
    assert (desk.tree / other).read_text().endswith(added) == (status == "passed")


def test_a_kernel_that_came_later_keeps_a_shared_file_from_changing(tmp_path, capsys):
    desk = Desk(tmp_path)
    desk.with_shared("", "SPEED = 2\n")
    copy_kernels(desk.tree, "layer_norm", "portable")
    before = files_in(desk.tree)
    desk.run("promote")
    assert "that kernel was not judged with it" in capsys.readouterr().out
    assert files_in(desk.tree) == before and problems(desk.tree) == []


def test_an_interrupted_change_of_several_folders_is_completed(tmp_path, monkeypatch):
    desk = Desk(tmp_path)
    desk.with_shared("", "SPEED = 2\n")
    change, steps = swap._change_folder, itertools.count()

    def interrupted(*args):
        if next(steps) == 1:
            raise KeyboardInterrupt
        change(*args)

    monkeypatch.setattr(swap, "_change_folder", interrupted)
    assert desk.run("promote") == 130 and problems(desk.tree)
    assert desk.run("promote") == 0 and problems(desk.tree) == []
    assert (desk.tree / SHARED).read_text().endswith("SPEED = 2\n")


def test_a_kernel_brings_its_files_along_and_takes_them_when_it_goes(tmp_path):
    desk, own = Desk(tmp_path), "rms_norm/portable/mine.py"
    shutil.rmtree(desk.tree)
    desk.judge({"forward.py": ALONE, "mine.py": '"""Doc."""\nSPEED = 2\n'})
    assert desk.run("promote") == 0 and set(files_in(desk.tree)) == {"rms_norm/portable/forward.py", own}
    desk.judge({"forward.py": kernel("SPEED = 3")})
    assert desk.run("promote") == 0 and problems(desk.tree) == []
    assert SHARED in files_in(desk.tree) and own not in files_in(desk.tree)


def test_promotion_keeps_new_comments_and_the_files_of_a_kernel_with_damaged_evidence(tmp_path):
    desk = Desk(tmp_path)
    desk.judge({"forward.py": kernel("SPEED = 2")})
    write_files(desk.tree, {SHARED: (GENERATED / SHARED).read_text() + "# A note.\n"})
    for path in desk.tree.glob("glu/portable/*.json"):
        path.write_text("{")
    with pytest.warns(UserWarning, match="not valid JSON"):
        assert desk.run("promote") == 0
    assert (desk.tree / "rms_norm/portable/forward.py").read_text() == kernel("SPEED = 2")
    assert files_in(desk.tree)[SHARED].endswith("# A note.\n") and "_shared/common/arithmetic.py" in files_in(desk.tree)


def test_a_workspace_shows_the_ops_present_code_and_no_other(tmp_path):
    shown = files_in(Desk(tmp_path).folder / "start")
    assert {"rms_norm/sm90/forward.cu", "rms_norm/portable/backward.py", SHARED} <= shown.keys()
    assert {name.rpartition("/")[0] for name in shown} == {
        "rms_norm/sm90",
        "rms_norm/portable",
        "_shared/rows",
        "_shared/common",
    }


def test_from_scratch_there_are_only_the_primitives(tmp_path, capsys):
    desk = Desk(tmp_path, "--from-scratch")
    given = {str(path.relative_to(desk.folder)) for path in desk.folder.rglob("*") if path.is_file()}
    assert given == {"BRIEF.md", "goal.json", *(f"include/{path.name}" for path in CSRC.iterdir())}
    assert "neither a primitive nor a file" in desk.judge({"forward.py": kernel("SPEED = 2")})["reason"]
    desk.judge({"forward.py": ALONE, "mine.py": '"""Doc."""\nSPEED = 2\n'})
    assert desk.run("promote") == 0
    assert read_kernel(desk.tree / "rms_norm/portable/forward.py").evidence["origin"]["start"] == "scratch"
    assert desk.run("goal", "rms_norm", "--out", desk.folder) == 2 and "another goal" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_from_scratch_shows_no_generated_code_and_takes_files_in_folders(bench):
    entry_point = ALONE.replace("rms_norm.portable", "_shared.mine")
    command = "mkdir -p candidates/_shared/mine; " + command_that_writes(entry_point) + "; "
    command += command_that_writes('"""Doc."""\nSPEED = 2\n', "_shared/mine/mine")
    assert bench.run("--from-scratch", "--command", command) == 0
    origin = bench.incumbent().evidence["origin"]
    assert (origin["start"], origin["parent"]) == ("scratch", None) and problems(bench.tree) == []
    assert "start/" not in (bench.goal() / "BRIEF.md").read_text()
    texts = [path.read_text() for path in bench.goal().rglob("*") if path.suffix in (".py", ".cu", ".cuh")]
    assert texts and not set(texts) & set(files_in(GENERATED).values())
