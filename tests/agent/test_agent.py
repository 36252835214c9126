"""Goals, sweeps, the ledger and promotion. Promotion is driven by the shipped kernels' real verdicts."""

import ast
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from justgoal_kernels.agent.admission import evaluate, ledger
from justgoal_kernels.agent.admission.evaluate import beats_incumbent
from justgoal_kernels.agent.admission.overlay import Base
from justgoal_kernels.agent.cli import main
from justgoal_kernels.agent.workspaces import workspace
from pretend import CARD, PretendGate
from support import copy_kernels

from justgoal_kernels.gate.evidence import problems
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.files import GENERATED
from justgoal_kernels.runtime.stored.sources import Source, read_source
from justgoal_kernels.runtime.stored.tree import read_kernel, read_tree

SHIPPED = GENERATED / "rms_norm/sm90/forward.py"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "workspace"
    assert (
        main(["goal", "rms_norm", "--arch", "sm90", "--class", "medium", "--class", "narrow", "--out", str(folder)])
        == 0
    )
    for suffix in (".py", ".cu"):
        shutil.copy(SHIPPED.with_suffix(suffix), folder / "candidates")
    return folder


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_brief_shows_the_goal_and_no_held_out_case_or_shipped_kernel(op, tmp_path):
    assert main(["goal", op.name, "--out", str(tmp_path)]) == 0
    brief = (tmp_path / "BRIEF.md").read_text()
    assert all((f"- {case.name} (" in brief) == (case.kind == "timed") for case in op.cases)
    assert all(words in brief for words in ("def scratch(", "def run_triton(", "ncu"))
    assert all(f"class {spec.inputs.__name__}(" in brief for spec in op.specs.values())
    assert "@triton.jit\n" not in brief
    nodes = [node for node in ast.walk(ast.parse(re.split("```(?:python)?", brief)[1])) if isinstance(node, ast.Name)]
    constants = {node.id for node in nodes if node.id.isupper()} - {"F"}
    assert constants == constants & {node.id for node in nodes if isinstance(node.ctx, ast.Store)}
    assert (tmp_path / "include" / "prelude.cuh").exists()


def test_sweeps_expand_and_every_verdict_reaches_the_ledger(folder, tmp_path, capsys):
    with (folder / "candidates/forward.py").open("a") as file:
        file.write('SWEEP = [{"PACKS": [1, 2]}, {"PACKS": [4], "CLASSES": [["narrow"]]}]\n')
    (folder / "candidates/backward_broken.py").write_text("def launch(:\n")
    command = ["evaluate", str(folder), "--compile-only", "--sweep", "BLOCK=64,256", "--tree", str(tmp_path)]
    assert main([*command, "--model", "some-model"]) == 0
    records = ledger.read(tmp_path / ledger.NAME)
    verdicts = [record for record in records if record["kind"] == "verdict"]
    assert [verdict["status"] for verdict in verdicts] == ["rejected"] + ["compiled"] * 6
    assert sum(record["kind"] == "source" for record in records) == 2
    assert verdicts[-1]["origin"] == {
        "driver": "workspace",
        "model": "some-model",
        "parent": None,
        "given": None,
        "start": "the op's present code",
    }
    last = ledger.candidate_of(verdicts[-1], records)
    assert last.classes == ("narrow",)
    assert "PACKS = 4\nBLOCK = 256\n" in last.python
    assert "SWEEP" not in last.python
    assert "0 B spilled" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_saved_on_windows_read_the_same(folder, encoding):
    (before,) = workspace.read_variants([folder], {}, {}, Base())
    for path in [folder / "goal.json", *(folder / "candidates").iterdir()]:
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    (after,) = workspace.read_variants([folder], {}, {}, Base())
    assert vars(after.candidate) == vars(before.candidate)


@pytest.mark.parametrize(
    ("file", "text", "arguments", "words"),
    [
        ("goal.json", "{", [], "goal.json is not valid JSON"),
        ("goal.json", '{"format": 2}', [], "has format 2"),
        ("goal.json", '{"format": 1, "op": "norm", "arch": "sm90", "classes": []}', [], "unknown op 'norm'"),
        ("goal.json", '{"format": 1, "op": "rms_norm", "arch": "h100", "classes": []}', [], "unknown architecture"),
        ("candidates/forward.py", "A = 1\nSWEEP = {'B': [1]}", [], "names B, which is no top-level constant"),
        ("candidates/forward.py", "A = 1\nSWEEP = {'A': 2}", [], "non-empty lists"),
        ("candidates/forward.py", "A = 1\nSWEEP = {'A': range(3)}", [], "line 2: SWEEP must be a literal"),
        ("candidates/forward.py", "CLASSES = ['wide']", [], "drawn from narrow, medium"),
        ("notes.txt", "", ["--sweep", "TYPO=1,2"], "constant of no candidate"),
        ("notes.txt", "", ["--sweep", "PACKS"], "--sweep takes NAME=VALUE"),
        ("notes.txt", "notes\n", ["--ledger", "workspace/notes.txt"], "line 1 of"),
    ],
)
def test_bad_input_gets_one_line_with_the_cause(folder, capsys, monkeypatch, file, text, arguments, words):
    monkeypatch.chdir(folder.parent)
    (folder / file).write_text(text)
    assert main(["evaluate", str(folder), "--compile-only", "--tree", "tree", *arguments]) == 2
    assert words in capsys.readouterr().err
    assert (folder / file).read_text() == text


def test_a_file_of_another_name_is_no_candidate(folder, tmp_path, capsys):
    path = (folder / "candidates/forward.py").rename(folder / "candidates/kernel.py")
    for given in (folder, path):
        assert main(["evaluate", str(given), "--compile-only", "--tree", str(tmp_path / "tree")]) == 2
        assert "with forward or backward" in capsys.readouterr().err


def test_a_goal_does_not_overwrite_another(folder, capsys):
    assert main(["goal", "attention", "--out", str(folder)]) == 2
    assert "another goal" in capsys.readouterr().err


def test_the_ledger_survives_a_cut_line_and_parallel_writers(tmp_path):
    path, records = (
        tmp_path / ledger.NAME,
        [ledger.source_records(Source(f"a = {n}" * 3000, None, {}))[0] for n in range(40)],
    )
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda record: ledger.append(path, [record, records[0]]), records[:-1]))
    with path.open("a") as file:
        file.write('{"format":1,"kind":"sou')
    with pytest.warns(UserWarning, match="line 40 .* cut short"):
        ledger.append(path, records)
        assert sorted(record["id"] for record in ledger.read(path)) == sorted(record["id"] for record in records)


def test_a_ledger_from_a_later_release_is_refused(tmp_path):
    (tmp_path / ledger.NAME).write_text(json.dumps({"format": 2}))
    with pytest.raises(UsageError, match="has format 2"):
        ledger.read(tmp_path / ledger.NAME)


@pytest.mark.parametrize(
    ("times", "noise", "wins"),
    [([90, 95], 0.01, True), ([99.5, 99.5], 0.001, False), ([96, 96], 0.05, False), ([60, 104], 0.01, False)],
)
def test_a_challenger_needs_a_gain_above_the_noise_and_no_clear_loss(times, noise, wins):
    assert beats_incumbent([{"us": us, "incumbent": 100, "noise": noise} for us in times]) == wins


@pytest.fixture
def verdict_file(tmp_path):
    """Writes a ledger with the shipped kernel's verdict, changed as asked, and returns its path."""
    kernel = read_kernel(SHIPPED)
    records = ledger.read(GENERATED / ledger.NAME)
    real = next(record for record in records if record.get("hashes", {}).get("source") == kernel.admitted)

    def write(extra="", **changes):
        sources = ledger.source_records(read_source(SHIPPED)._replace(python=SHIPPED.read_text() + extra))
        content = {key: value for key, value in real.items() if key not in ("id", "format", "kind")}
        content |= {"source": sources[-1]["id"], "constants": {}, "incumbents": {}, "gate": kernel.evidence["gate"]}
        content["wins"] = content["classes"]  # whatever it won against the incumbent of its day
        content["hashes"] = ledger.candidate_of(content, sources).hashes
        content["behaviour"] = kernel.evidence["behaviour"]
        verdict = ledger.verdict_record(content | changes)
        ledger.append(tmp_path / f"{verdict['id']}.jsonl", [*sources, verdict])
        return str(tmp_path / f"{verdict['id']}.jsonl")

    return write


def incumbents(tree):
    return {kernel.path.stem: kernel.evidence["classes"] for kernel in read_tree(tree, "rms_norm")}


def test_promotion_installs_replaces_and_retires(verdict_file, tmp_path):
    tree, first = tmp_path / "tree", read_kernel(SHIPPED).hash
    assert main(["promote", verdict_file(), "--tree", str(tree)]) == 0
    assert incumbents(tree) == {"forward": ["narrow", "medium", "wide"]}

    against = dict.fromkeys(["narrow", "medium", "wide"], first)
    loser, outdated = verdict_file("A = 1\n", wins=[], incumbents=against), verdict_file("A = 2\n", incumbents={})
    assert main(["promote", loser, outdated, "--tree", str(tree)]) == 0
    assert read_kernel(tree / "rms_norm/sm90/forward.py").hash == first

    assert main(["promote", verdict_file("A = 3\n", wins=["wide"], incumbents=against), "--tree", str(tree)]) == 0
    assert incumbents(tree) == {"forward": ["narrow", "medium"], "forward_wide": ["wide"]}

    assert main(["promote", verdict_file("A = 4\n", incumbents=against), "--tree", str(tree)]) == 0
    assert main(["promote", "--tree", str(tree)]) == 0
    assert incumbents(tree) == {"forward": ["narrow", "medium"], "forward_wide": ["wide"]}
    assert (tree / "rms_norm/sm90/forward.py").read_text().endswith("A = 4\n")
    assert problems(tree) == []
    assert sum(record["kind"] != "file" for record in ledger.read(tree / ledger.NAME)) == 10


@pytest.mark.parametrize(("still_there", "wins"), [(True, ["wide"]), (True, []), (False, ["wide"])])
def test_a_kernel_that_would_hide_another_must_have_beaten_that_very_one(verdict_file, tmp_path, still_there, wins):
    rival = read_kernel(SHIPPED).hash if still_there else "replaced since"
    verdict = verdict_file("A = 1\n", classes=["wide"], wins=wins, rivals={"wide": rival})
    assert main(["promote", verdict, "--tree", str(tmp_path / "tree")]) == 0
    assert incumbents(tmp_path / "tree") == ({"forward": ["wide"]} if still_there and wins else {})


@pytest.mark.parametrize(
    "changes",
    [
        {"status": "screened"},
        {"status": "rejected", "stage": "timing", "reason": ""},
        {"gate": 0},
        {"constants": {"PACKS": "1"}},
    ],
)
def test_nothing_is_promoted_without_a_fresh_pass_for_that_very_source(verdict_file, tmp_path, changes, capsys):
    stale = "status" not in changes
    assert main(["promote", verdict_file(**changes), "--tree", str(tmp_path / "tree")]) == stale
    assert incumbents(tmp_path / "tree") == {}
    assert ("skipped" if stale else "nothing to promote") in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ours", "torch", "gpu", "code", "replaces"),
    [
        (0.5, 1, None, 0, True),
        (2, 1, None, 0, False),
        (0.999, 1, None, 0, False),
        (0.5, 0.5, None, 0, False),
        (0.5, 1, "another", 1, False),
    ],
    ids=["faster", "slower", "within the noise", "on a faster card", "on another GPU"],
)
def test_of_two_winners_that_never_met_the_faster_stays(verdict_file, tmp_path, ours, torch, gpu, code, replaces):
    tree, first = tmp_path / "tree", verdict_file("A = 1\n")
    verdict = ledger.read(tmp_path / first)[-1]
    times = {case: t | {"us": t["us"] * ours, "torch": t["torch"] * torch} for case, t in verdict["times"].items()}
    second = verdict_file("A = 2\n", times=times, machine=verdict["machine"] | ({"gpu": gpu} if gpu else {}))
    assert main(["promote", first, "--tree", str(tree)]) == 0
    for files in ([second], []):  # the tree's own ledger must not undo it
        assert main(["promote", *files, "--tree", str(tree)]) == code
        assert [kernel.path.read_text()[-6:] for kernel in read_tree(tree, "rms_norm")] == [f"A = {1 + replaces}\n"]


def test_the_trees_own_ledger_does_not_bring_back_an_older_kernel(verdict_file, tmp_path):
    tree, times = tmp_path / "tree", ledger.read(tmp_path / verdict_file())[-1]["times"]
    older = verdict_file("A = 1\n", times={case: each | {"us": each["us"] / 2} for case, each in times.items()})
    ledger.append(tree / ledger.NAME, ledger.read(tmp_path / older))
    assert (
        main(["promote", verdict_file("A = 2\n"), "--tree", str(tree)]) == main(["promote", "--tree", str(tree)]) == 0
    )
    assert (tree / "rms_norm/sm90/forward.py").read_text().endswith("A = 2\n")


def test_evaluate_fails_if_no_finalist_passes(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate, "Gate", PretendGate)
    monkeypatch.setattr(evaluate, "require_gpu", lambda: CARD)
    (folder / "candidates/forward.py").write_text(f"{SHIPPED.read_text()}WRONG = True\nSPEED = 1\n")
    assert main(["evaluate", str(folder), "--sweep", "SPEED=1,2,3,4", "--tree", str(tmp_path / "tree")]) == 1


def test_the_first_kernel_for_an_architecture_must_beat_the_portable_one(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate, "Gate", PretendGate)
    monkeypatch.setattr(evaluate, "require_gpu", lambda: CARD)
    tree, path = tmp_path / "tree", folder / "candidates/forward.py"
    copy_kernels(tree, "rms_norm", "portable")
    for speed, archs in ((0.9, {"portable"}), (1.1, {"portable", "sm90"})):
        path.write_text(f"{SHIPPED.read_text()}SPEED = {speed}\n")
        assert main(["evaluate", str(folder), "--tree", str(tree)]) == main(["promote", "--tree", str(tree)]) == 0
        assert {kernel.arch for kernel in read_tree(tree, "rms_norm")} == archs


@pytest.mark.parametrize(
    ("failure", "replaced"), [("output holds NaN", True), ("CUDA out of memory", False), ("", False)]
)
def test_an_incumbent_that_fails_a_new_case_need_not_be_beaten(folder, tmp_path, monkeypatch, failure, replaced):
    monkeypatch.setattr(evaluate, "Gate", PretendGate)
    monkeypatch.setattr(evaluate, "require_gpu", lambda: CARD)
    tree, path = tmp_path / "tree", folder / "candidates/forward.py"
    for lines in (f"LATER = {failure!r}", "SPEED = 0.9"):
        path.write_text(f"{SHIPPED.read_text()}{lines}\n")
        assert main(["evaluate", str(folder), "--tree", str(tree)]) == main(["promote", "--tree", str(tree)]) == 0
    (kernel,) = read_tree(tree, "rms_norm")
    assert ("SPEED" in kernel.path.read_text()) == replaced
    assert ("wrong_incumbents" in ledger.read(tree / ledger.NAME)[-1]) == replaced
