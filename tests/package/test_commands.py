"""The `jg` command, the benchmark's report, the examples and the documentation."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
from support import DEVICE, ROOT, python

from bench import report, sharing
from justgoal_kernels.cli import main
from justgoal_kernels.demo import data

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_info_lists_versions_and_a_route_for_every_class(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert torch.__version__ in output
    if DEVICE:
        assert re.search(r"d128-extras +forward attention/", output)
    else:
        assert output.count("on torch") == 1 and "because" not in output and "attention/sm90/forward" in output


def test_a_reader_that_leaves_early_causes_no_message():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        command = [sys.executable, "-m", "justgoal_kernels", "info"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, cwd=ROOT, check=False)
    assert done.returncode == 141 and "pipe" not in done.stderr


def test_any_other_broken_pipe_is_an_error(monkeypatch, capsys):
    def fail():
        raise BrokenPipeError("a worker's pipe")

    monkeypatch.setattr("justgoal_kernels.cli.current_target", fail)
    assert main(["info"]) == 2
    assert "a worker's pipe" in capsys.readouterr().err


@pytest.mark.skipif(DEVICE is not None, reason="needs a machine with no GPU")
@pytest.mark.parametrize(("command", "words"), [(["verify"], "needs an NVIDIA GPU"), (["precompile"], "--arch sm90")])
def test_commands_that_want_a_gpu_say_so(command, words, capsys):
    assert main(command) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["norm"], "unknown op 'norm'"),
        (["--shape", "width=8"], "exactly one op"),
        (["rms_norm", "--shape", "hidden=8"], "no setting 'hidden'"),
        (["rms_norm", "--shape", "width=wide"], "neither a number nor a dtype"),
        (["rms_norm", "--shape", "width=-8"], "no valid call"),
        (["rms_norm", "--shape", "width=0"], "no valid call"),
        (["assert_offsets", "--shape", "rows=8"], "no setting 'rows'"),  # it has no common case
        (["attention", "--shape", "dim=1024"], "head dimension 1024 is above 512"),
    ],
)
def test_precompile_names_what_is_wrong(arguments, words, capsys):
    assert main(["precompile", "--arch", "sm90", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_precompile_goes_past_an_op_that_has_no_kernel_for_the_architecture(monkeypatch, capsys):
    monkeypatch.setattr("justgoal_kernels.gate.precompile.in_parallel", lambda _, jobs, *rest: [{}] * len(jobs))
    assert main(["precompile", "fp8_linear", "swiglu", "--arch", "sm80"]) == 0
    output = capsys.readouterr()
    assert "sm80 has no kernels for fp8_linear" in output.err and int(output.out.split()[0]) > 0


@pytest.mark.gpu
@pytest.mark.large
def test_verify_passes_and_dispatch_reads_its_results(settings, tmp_path, capsys):
    from justgoal_kernels.runtime.dispatch import selection
    from justgoal_kernels.runtime.plans import target
    from justgoal_kernels.runtime.stored import files

    shutil.copytree(files.cache_dir() / "binaries", tmp_path / "binaries")
    settings(JG_CACHE_DIR=tmp_path)
    assert main(["verify", "rms_norm"]) == 0
    assert "FAILED" not in capsys.readouterr().out
    results = selection.verified(target.current_target()).values()
    assert len(results) >= 2
    assert all(result["failure"] is None and result["times"] for result in results)


def test_the_demo_learns_and_both_runs_agree(tmp_path, capsys):
    assert main(["demo", "--steps", "12", "--json", str(tmp_path / "demo.json")]) == 0
    result, output = json.loads((tmp_path / "demo.json").read_text()), capsys.readouterr().out
    assert result["jg"]["final_loss"] < 0.8 * result["jg"]["losses"][0]
    assert result["jg"]["final_loss"] == pytest.approx(result["torch"]["final_loss"], rel=0.01)
    assert ("forward attention/" if DEVICE else "No kernel ran") in output
    assert ("tokens per second" in output) == bool(DEVICE)


def test_demo_targets_stay_inside_their_document():
    tokens, targets, ids = (tensor.flatten() for tensor in data.batches(2, 3, 2000))
    same = ids[1:] == ids[:-1]
    assert torch.equal(targets[:-1], torch.where(same, tokens[1:], -100))
    assert 0 < (~same).sum() < 60


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_examples_run(path, capsys):
    runpy.run_path(str(path))
    assert capsys.readouterr().out.startswith("attention: ")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_exist_and_its_python_runs(page):
    text, names = page.read_text(), {}
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)", re.sub(r"```.*?```", "", text, flags=re.S)):
        target = page.parent / link if link else page
        assert target.exists(), link
        headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    for block in re.findall(r"```python\n(import .*?)```", text, re.DOTALL):
        exec(block, names)
        assert "jg" in names


def test_the_published_tables_are_those_of_the_stored_run():
    run = json.loads((ROOT / "bench/results/h200.json").read_text())
    assert (ROOT / "bench/results/h200.md").read_text() == report.markdown(run)


def test_an_update_replaces_only_the_rows_that_were_measured_again():
    from bench.__main__ import _updated

    earlier = {"rows": [{"op": op, "case": "a", "us": 1} for op in ("rope", "glu")], "host": []}
    run = _updated(earlier, {"rows": [{"op": "rope", "case": "a", "us": 2}], "host": [], "growth": []})
    assert [(row["op"], row["us"]) for row in run["rows"]] == [("rope", 2), ("glu", 1)]


@pytest.mark.slow
def test_the_report_shows_a_failed_peer_as_failed(tmp_path):
    run = json.loads((ROOT / "bench/results/h200.json").read_text())
    row = next(row for row in run["rows"] if row["case"] == "16384x4096")
    del row["results"]["quack"]
    row["failed"]["quack"] = "ImportError: no quack"
    (tmp_path / "run.json").write_text(json.dumps(run))
    output = python("-m", "bench", "--report-only", "--out", tmp_path / "run").stdout
    assert "| failed |" in " ".join(output.split())
    assert "quack failed on rms_norm 16384x4096: ImportError: no quack" in output
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_a_warm_up_waits_for_memory_and_for_nothing_else(monkeypatch):
    monkeypatch.setattr(sharing.time, "sleep", lambda _: None)
    errors = [KeyError("other"), None, RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), RuntimeError("CUDA out of memory")]

    def warm_up():
        if error := errors.pop():
            raise error

    sharing.in_turn(warm_up)
    assert len(errors) == 1
    with pytest.raises(KeyError):
        sharing.in_turn(warm_up)
