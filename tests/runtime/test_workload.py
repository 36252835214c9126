"""Recording a workload, reading it back, and keeping a kernel to its shape."""

import json
import shlex

import pytest
import torch
from justgoal_kernels.agent.admission import evaluate, promote
from justgoal_kernels.agent.cli import main
from justgoal_kernels.agent.release import specialise
from justgoal_kernels.agent.workspaces import brief, workspace
from pretend import CARD, PretendGate
from regeneration import bench_fixture, command_that_writes, kernel  # noqa: F401
from support import copy_kernels

import justgoal_kernels as jg
from justgoal_kernels.gate.evidence import problems
from justgoal_kernels.gate.samples import Sample, cases_of
from justgoal_kernels.runtime.dispatch import routing, selection
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.plans.trace import meta_inputs
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored import workload
from justgoal_kernels.runtime.stored.files import GENERATED, write_record
from justgoal_kernels.runtime.stored.shapes import shape_of, signature
from justgoal_kernels.runtime.stored.tree import read_tree
from justgoal_kernels.runtime.stored.workload import record

pytestmark = pytest.mark.slow

SAMPLE = """{"format": 1, "calls": [{"op": "rms_norm", "count": 3, "backward": 2, "inputs": {
"input": {"dtype": "bfloat16", "shape": [8, 64], "strides": [128, 1]}, "eps": 1e-06, "weight_offset": 0.0},
"gradients": ["input"]}]}"""


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def norm(x):
    return jg.rms_norm(x, None, meta(x.shape[-1]), 1e-6)


@pytest.fixture
def recording(tmp_path):
    """The largest shape is called least, and the one that takes most time is neither first nor last."""
    with record(path := tmp_path / "workload.json"):
        norm(meta(16384, 1024))
        for _ in range(4):
            norm(meta(2, 4096, 1024))
        with torch.no_grad():
            norm(meta(64, 4096))
        jg.rms_norm(meta(8, 8, dtype=torch.float64))
    return path


def test_calls_that_look_alike_to_a_kernel_are_counted_together(tmp_path):
    x, weight = torch.randn(2, 4, 64, requires_grad=True), torch.ones(64)
    with record(tmp_path / "outer.json"), record(path := tmp_path / "new" / "workload.json"):
        with torch.no_grad():
            jg.rms_norm(x, None, weight, 0.5)
        result = jg.rms_norm(x, None, weight, 0.5)
        torch.compile(lambda: jg.rms_norm(x.view(8, 64), None, weight, 0.5), backend="eager")()
        jg.swiglu(*x.detach().chunk(2, -1))
        jg.rms_norm(x[:0])
        jg.explain(jg.layer_norm, x)
        with pytest.raises(ValueError, match="weight has shape"):
            jg.rms_norm(x, None, weight[:3])
    assert torch.equal(result, torch.nn.functional.rms_norm(x, (64,), weight, 0.5))
    first, second = json.loads(path.read_text())["calls"]
    inputs = {"input": {"dtype": "float32", "shape": [2, 4, 64]}, "weight": {"dtype": "float32", "shape": [64]}}
    inputs |= {"eps": 0.5, "weight_offset": 0.0}
    assert first == {"op": "rms_norm", "count": 3, "backward": 2, "inputs": inputs, "gradients": ["input"]}
    assert (second["op"], second["backward"], second["inputs"]["up"]["strides"]) == ("glu", 0, [256, 64, 1])
    assert (tmp_path / "outer.json").read_text() == path.read_text()


def test_a_failed_or_empty_recording_loses_nothing(recording):
    before = recording.read_text()
    with pytest.raises(ZeroDivisionError), record(recording):
        norm(meta(1, 8)), 1 / 0
    with pytest.warns(UserWarning, match="called no op"), record(recording):
        pass
    assert recording.read_text() == before
    for path in (recording.parent, recording / "below"):
        with pytest.raises(UsageError, match="cannot record to"), record(path):
            pytest.fail("the step must not run")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("\n", "\r\n", None),
        ('{"format"', '\ufeff{"format"', None),
        ('"bfloat16"', '"torch.bfloat16"', None),
        ("[8, 64]", "[8.0, 64]", None),
        ('"weight_offset": 0.0', '"weight_offset": 0, "weight": null', None),
        ("]}]}", "]},]}", "not valid JSON: .* line 3"),
        ('"format": 1', '"format": 2', "format 2; this release reads format 1"),
        ('"count": 3', '"count": 3, "count": 4', "'count' appears twice"),
        ('"count"', '"cuont"', "call 1: it has the unknown key 'cuont'"),
        ('"count": 3', '"count": "3"', 'count should be a whole number, not "3"'),
        ('"count": 3', '"count": 1', "backward is 2, but count is only 1"),
        ('"count": 3, "backward": 2', '"count": 0', "holds no calls"),
        ('"rms_norm"', '"rmsnorm"', "unknown op 'rmsnorm'"),
        ('"bfloat16"', '"bf16"', "input has the dtype 'bf16'"),
        ('"bfloat16"', '"int32"', "input must be a floating-point tensor"),
        ("[8, 64]", "[8, 256]", r"strides \[128, 1\], which do not fit"),
        ("[8, 64]", "[2, 4, 64]", "do not fit"),
        ("[8, 64]", "[-8, 64]", "at least 1"),
        ("[8, 64]", '"8x64"', "should be a list"),
        ('"eps": 1e-06, ', "", "inputs lacks eps"),
        ("1e-06", "true", "eps should be a number"),
        ("1e-06", "NaN", "eps should be a number"),
        ('"eps"', '"weight": {"dtype": "float32", "shape": [63]}, "eps"', r"weight has shape \[63\]"),
        ('["input"]', '["weight"]', "gradients names 'weight', but this call can have input"),
    ],
)
def test_an_edited_file_is_read_as_meant_or_refused(tmp_path, old, new, cause):
    assert old in SAMPLE
    (path := tmp_path / "workload.json").write_bytes(SAMPLE.replace(old, new).encode())
    if cause:
        with pytest.raises(UsageError, match=cause):
            workload.read(path)
    else:
        (call,) = json.loads(SAMPLE)["calls"]
        assert workload.read(path) == [workload.Call({key: call[key] for key in ("op", "inputs", "gradients")}, 3, 2)]


def small_cases():
    # A recorded call on a paged cache does not say how long its sequences are, so it is no goal.
    for op in (op for op in OPS.values() if op.functions and not any("cache" in name for name in op.forward.tensors)):
        yield op, next(case for case in op.cases if case.kind == "parity" and "16k" not in case.name)
    named = {case.name: case for case in OPS["attention"].cases}
    yield from ((OPS["attention"], named[f"d64 {name}"]) for name in ("documents, window", "sequences, full"))


@pytest.mark.parametrize(("op", "case"), list(small_cases()), ids=lambda each: each.name)
def test_the_gate_runs_the_call_that_was_recorded(op, case):
    sample = Sample(op.name, "forward", case, 0)
    args = meta_inputs(sample.inputs("meta"))
    needs = [name for name, need in zip(op.forward.tensors, sample.needs(args), strict=True) if need]
    shape = workload.checked_shape(json.loads(json.dumps(shape_of(op, args, needs))))
    if op.forward.operands(args).itemsize == 1 or "seeds" in args._fields:
        assert "the gate cannot make up" in workspace.shape_obstacle(shape)
        return
    assert workspace.shape_obstacle(shape) is None
    (goal,) = specialise.estimated([workload.Call(shape, 1, int(bool(needs)))], GENERATED, "sm90", "sm90")
    text = brief.brief(*goal.task.goal)
    assert goal.us > 0 and all(f"{name}={getattr(args, name)!r}" in text for name in op.forward.scalars)
    ((timed, _),) = cases_of(op, "timed", ["it"], shape=shape)
    drawn = sample._replace(case=timed).inputs("cpu")
    assert signature(op, op.forward, meta_inputs(drawn)) == signature(op, op.forward, args)
    routing.validate(op, drawn)
    if op.name == "attention" and drawn.cu_seq_q is not None:
        assert 0 <= drawn.cu_seq_q.diff().min() <= drawn.cu_seq_q.diff().max() <= drawn.max_q
        assert drawn.cu_seq_q[-1] == len(drawn.query)
    elif "target" in drawn._fields:
        classes = len(drawn.linear_weight) if "linear_weight" in drawn._fields else drawn.input.shape[-1]
        assert 0 <= drawn.target.min() < drawn.target.max() < classes


def selected(monkeypatch, x, eps=1e-6):
    """The kernels that a call would get on the pretend card."""
    for module in (selection, routing):
        monkeypatch.setattr(module, "target_of", lambda device: CARD)
    return jg.explain(jg.rms_norm, x, None, meta(x.shape[-1]), eps)


def test_from_a_recording_to_kernels_for_its_shapes_alone(bench, recording, settings, monkeypatch, capsys):
    writes = " && ".join(command_that_writes(kernel("SPEED = 2.0", spec), spec) for spec in ("forward", "backward"))
    line = f"regenerate --workload {recording} --out {bench.tree} --work {bench.work} --top 1 --no-sandbox"
    assert main([*shlex.split(line), "--command", writes]) == 0
    assert "left out 1 calls of rms_norm: no kernel takes torch.float64" in capsys.readouterr().err
    # The pretend gate gives every shape 100 us a direction: 800 of 1,100.
    assert "72.7% of the time (measured), in 4 calls: input=bfloat16[2, 4096, 1024]" in bench.report()
    assert "| 100.0 | 50.0 | 2.00x | promoted sm90/forward_shape_" in bench.report()
    backward, forward = read_tree(bench.tree, "rms_norm")
    assert problems(bench.tree) == []

    settings(JG_KERNEL_PATH=bench.tree)
    for x in (meta(2, 4096, 1024), meta(8192, 1024)):
        assert str(selected(monkeypatch, x)) == f"rms_norm: forward {forward.label}, backward {backward.label}"
    assert forward.module.supports() is None  # it would take anything
    others = [(meta(8191, 1024),), (meta(8192, 1024, dtype=torch.float16),), (meta(8192, 2048)[:, :1024],)]
    for call in [*others, (meta(8192, 1024), 1e-5)]:
        assert str(bench.tree) not in str(found := selected(monkeypatch, *call)) and found.forward

    # Its own times decide against torch.
    times = {name: each | {"torch": 25.0} for name, each in forward.evidence["times"].items()}
    for each in (forward, backward):
        write_record(each.path.with_suffix(".json"), each.evidence | {"times": times})
    settings(JG_KERNEL_PATH=bench.tree)
    assert "torch's own kernel is 2.00x as fast" in selected(monkeypatch, meta(8192, 1024)).reason


def test_the_workspace_path(recording, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(evaluate, "Gate", PretendGate)
    monkeypatch.setattr(evaluate, "require_gpu", lambda: CARD)
    assert main(["regenerate", "--workload", str(recording), "--dry-run"]) == 0
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "(estimated)" in line]
    assert [row[4].split("=")[1].removesuffix(", weight") for row in rows] == [
        f"bfloat16{shape}" for shape in ([2, 4096, 1024], [16384, 1024], [64, 4096])
    ]
    folder, tree = tmp_path / "space", tmp_path / "tree"
    goal = ["goal", "--workload", str(recording), "--out", str(folder)]
    assert main([*goal, "--shape", rows[2][1].strip()]) == 0
    text = (folder / "BRIEF.md").read_text()
    assert "input=bfloat16[64, 4096]" in text and "backward" not in text and "may fix them all" in text
    assert main(goal) == 2 and "the workspace of another goal" in capsys.readouterr().err

    for speed, count in ((1.0, 0), (3.0, 1)):  # as fast as the general kernel is not enough
        (folder / "candidates" / "forward.py").write_text(kernel(f"SPEED = {speed}"))
        assert main(["evaluate", str(folder), "--tree", str(tree)]) == 0
        assert main(["promote", "--tree", str(tree)]) == 0
        assert len(read_tree(tree, "rms_norm")) == count
    assert read_tree(tree, "rms_norm")[0].shape == workspace.read_goal(folder).shape

    monkeypatch.setattr(promote, "GENERATED", shipped := tmp_path / "shipped")
    copy_kernels(shipped, "rms_norm")
    assert any(
        "belongs in a tree of your own" in line for line in promote.promote(shipped, [tree / "ledger.jsonl"]).skipped
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("regenerate --workload {}", "needs --out DIR"),
        ("regenerate --workload {} --check", "jg verify"),
        ("regenerate --top 3", "--top needs --workload"),
        ("regenerate rope --workload {} --dry-run", "holds no call of rope"),
        ("goal --workload {} --shape other", "none of these"),
        ("goal --workload {}.missing", "cannot read"),
        ("goal", "name an op"),
    ],
)
def test_wrong_command_lines(recording, capsys, line, cause):
    assert main(line.format(recording).split()) == 2
    assert cause in capsys.readouterr().err
