"""Evidence goes stale with any edit of what runs, and `jg-agent renew` keeps it only through harmless ones."""

import functools
import shutil

import pytest
from justgoal_kernels.agent.admission import ledger
from justgoal_kernels.agent.cli import main
from support import ROOT, copy_kernels, python

from justgoal_kernels.gate import behaviour, evidence
from justgoal_kernels.gate.meaning import meaning
from justgoal_kernels.runtime.errors import KernelError
from justgoal_kernels.runtime.stored.files import GENERATED, write_record
from justgoal_kernels.runtime.stored.sources import Source
from justgoal_kernels.runtime.stored.tree import read_kernel

on_its_toolchain = pytest.mark.skipif(
    read_kernel(GENERATED / "glu/portable/forward.py").evidence["behaviour"]["toolchain"] != behaviour.toolchain(),
    reason="the evidence is from another torch, Triton or NVRTC",
)


def replace_in(path, *pairs):
    text = path.read_text()
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)


@pytest.mark.parametrize(
    ("file", "edit", "problem"),
    [
        ("rms_norm/sm90/forward.py", lambda text: text.replace('"""RMSNorm', '# A note.\n"""Reworded. RMSNorm'), None),
        ("rms_norm/sm90/forward.cu", lambda text: "/* A note. */\n" + text.replace("\n", "\r\n"), None),
        ("rms_norm/sm90/forward.py", lambda text: text + "EXTRA = 1\n", "its source changed"),
        ("rms_norm/sm90/forward.cu", lambda text: text.replace("+ eps", "- eps"), "its source changed"),
        ("_shared/rows/row_ring.cuh", lambda text: text.replace("count - 1", "count - 2"), "its source changed"),
        ("rms_norm/sm90/forward.json", lambda text: text.replace('"gate": ', '"gate": 9'), "of the gate"),
        ("rms_norm/sm90/forward.json", lambda text: text.replace('"launch": "', '"launch": "0'), "launch helpers"),
        ("rms_norm/sm90/forward.json", lambda text: "", "not valid JSON"),
    ],
)
def test_what_makes_evidence_stale(tmp_path, file, edit, problem):
    copy_kernels(tmp_path, "rms_norm")
    (tmp_path / file).write_text(edit((tmp_path / file).read_text()))
    found = evidence.problems(tmp_path)
    assert len(found) == (problem is not None)
    assert all(problem in each for each in found)


def test_a_kernel_whose_shared_file_was_edited_does_not_load(tmp_path):
    copy_kernels(tmp_path, "glu")
    replace_in(tmp_path / "_shared/common/arithmetic.py", ("1.4426950408889634", "1.44"))
    with pytest.raises(KernelError, match="has changed"):
        read_kernel(tmp_path / "glu/portable/forward.py").module  # noqa: B018


def test_hashes_are_the_same_under_every_python():
    source = 'def f(x):\n    """Doc."""\n    return f"a{x!r:>{x}} {{b}}" + f"""\n{x}"""  # note\n'
    assert Source(source, "int a; // note", {}).hash == "a7612207165bbdd4"


def meaning_of(tmp_path, text):
    (path := tmp_path / f"module_{len(list(tmp_path.iterdir()))}.py").write_text(text)
    scope = {"__name__": "justgoal_kernels.example", "__package__": "justgoal_kernels"}
    exec(compile(text, str(path), "exec"), scope)
    return meaning(scope["f"])


@pytest.mark.parametrize(
    ("before", "after", "same"),
    [
        (
            "A = 1\ndef g(): return A\ndef f(): return g()",
            "B = 1\ndef h(): return B\n\ndef f() -> int:\n 'Doc'\n return h()",
            True,
        ),
        ("A, B = 0, 1\ndef f(): return A", "A, B = 1, 0\ndef f(): return A", False),
        ("T = {'a': 1}\nf = lambda: T", "T = {'a': 1}\nT['a'] = 2\nf = lambda: T", False),
        ("def g(n): return lambda: n\nf = g(1)", "def g(n): return lambda: n\nf = g(2)", False),
        ("A = 1\ndef f(a=A): return a\nA = 3", "A = 2\ndef f(a=A): return a\nA = 3", False),
        ("n = 1\ndef f(): return [n for n in 'a'], n", "n = 2\ndef f(): return [n for n in 'a'], n", False),
        ("from math import sin as g\nf = lambda: g", "from math import cos as g\nf = lambda: g", False),
        (
            "def f():\n from .launch import cdiv as g\n return g",
            "def f():\n from .launch import next_power_of_2 as g\n return g",
            False,
        ),
    ],
    ids=["names", "constant", "table", "closure", "default", "shadowed", "foreign", "late import"],
)
def test_a_meaning_follows_values_and_not_names(tmp_path, before, after, same):
    assert (meaning_of(tmp_path, before) == meaning_of(tmp_path, after)) == same


@pytest.fixture
def renew(tmp_path, capsys):
    """Renews the one kernel of a tree for one class, and returns the exit code and what was printed."""

    def run(name, shape_class, *edits):
        copy_kernels(tmp_path, *name.split("/")[:2])
        path = tmp_path / f"{name}.py"
        for other in set(path.parent.glob("*ward*")) - set(path.parent.glob(f"{path.stem}.*")):
            other.unlink()
        write_record(path.with_suffix(".json"), read_kernel(path).evidence | {"classes": [shape_class]})
        for file, *pairs in edits:
            replace_in(tmp_path / file, *pairs)
        return main(["renew", "--tree", str(tmp_path)]), capsys.readouterr().out

    return run


@on_its_toolchain
@pytest.mark.parametrize("arch", ["portable", "sm90"])
def test_new_names_keep_the_evidence(renew, tmp_path, arch):
    name, kernel = f"rms_norm/{arch}/forward", ("rms_norm_forward", "normalise")
    edits = {
        "portable": [(f"{name}.py", kernel, ("row_tile(", "tile_of("), ("row_tile,", "row_tile as tile_of,"))],
        "sm90": [
            (f"{name}.py", kernel),
            (f"{name}.cu", kernel, ("mine(", "has(")),
            ("_shared/rows/rows.cuh", ("mine(", "has(")),
        ],
    }
    code, printed = renew(name, "narrow", *edits[arch])
    assert code == 0 and evidence.problems(tmp_path) == [], printed
    now, shipped = (read_kernel(tree / f"{name}.py") for tree in (tmp_path, GENERATED))
    assert now.hash != shipped.hash and now.key == shipped.key and now.evidence["times"] == shipped.evidence["times"]
    records = ledger.read(tmp_path / ledger.NAME)
    assert ledger.source_of(records[-1]["source"], ledger.by_id(records), name).hash == now.hash


@on_its_toolchain
@pytest.mark.parametrize(
    ("arch", "file", "old", "new", "reason"),
    [
        ("sm90", "rms_norm/sm90/forward.cu", "+ eps", "- eps", "its binaries changed"),
        ("sm90", "rms_norm/sm90/forward.py", "overlap=True", "overlap=False", "its plans changed"),
        ("portable", "_shared/rows/tiles.py", "(rows < count)", "(rows <= count)", "its binaries changed"),
        ("portable", "_shared/common/pdl.py", "capability == 90", "capability > 90", "binaries changed"),
        ("portable", "_shared/common/pdl.py", "capability == 90", "capability <= 90", "for sm80"),
        ("portable", "_shared/common/pdl.py", "import triton\n", "import triton, os\n", "may not use os"),
    ],
    ids=[
        "arithmetic",
        "an option",
        "a shared mask",
        "this GPU and another",
        "no longer compiles elsewhere",
        "an import",
    ],
)
def test_other_code_or_plans_do_not(renew, tmp_path, arch, file, old, new, reason):
    code, printed = renew(f"rms_norm/{arch}/forward", "narrow", (file, (old, new)))
    assert code == 1 and reason in printed
    assert len(evidence.problems(tmp_path)) == 1 and not (tmp_path / ledger.NAME).exists()


@on_its_toolchain
def test_a_change_for_other_architectures_is_compiled_again_and_voids_their_results(renew, tmp_path):
    name, edit = "rms_norm/portable/forward", ("capability == 90", "capability >= 90")
    code, printed = renew(
        name, "narrow", ("_shared/common/pdl.py", edit), (f"{name}.json", ('["rms_norm_forward"', '["old"'))
    )
    assert code == 0 and "only for other architectures" in printed and evidence.problems(tmp_path) == []
    now, shipped = (read_kernel(tree / f"{name}.py") for tree in (tmp_path, GENERATED))
    assert now.key != shipped.key and now.admitted == shipped.admitted
    names = {key.split()[0]: usage[0][0] for key, usage in now.evidence["compiled"].items() if "x128" in key}
    assert names == {"sm90": "old"} | dict.fromkeys(("sm80", "sm86", "sm100"), "rms_norm_forward")
    assert ledger.read(tmp_path / ledger.NAME)[-1]["recompiled"]


def test_another_toolchain_proves_nothing(renew, monkeypatch):
    monkeypatch.setattr(behaviour, "toolchain", lambda: {"triton": "9"})
    code, printed = renew("glu/portable/forward", "silu", ("glu/portable/forward.py", ("\nTILE =", "\nA = 1\nTILE =")))
    assert code == 1 and "only those can repeat its binaries" in printed


LIBRARY_EDITS = {
    "meanings": (
        [
            ("ops/mlp/glu.py", "SILU, GELU_TANH, GELU = 0, 1, 2", "SILU, GELU_TANH, GELU = 1, 0, 2"),
            ("ops/losses/softmax.py", "NONE, MEAN, SUM = ", "NONE, SUM, MEAN = "),
            ("ops/cases/_rotary.py", "torch.float16", "torch.bfloat16"),
            ("ops/recurrent/conv_reference.py", "compute_dtype(", "wide_dtype("),
            ("ops/recurrent/conv_reference.py", "import compute_dtype", "import compute_dtype as wide_dtype"),
        ],
        {
            "glu": "its reference and its op's cases changed in meaning",
            "cross_entropy": "its reference and its op's cases changed in meaning",
            "rope": "its op's cases changed in meaning",
            "causal_conv1d": None,
        },
    ),
    "cdiv": ([("launch.py", "return -(-a // b)", "return max(a // b, 1)")], {"gated_rms_norm": "its plans"}),
    "bound": ([("gate/parity.py", "SLACK = 2.0", "SLACK = 2.5")], {"glu": "the parity rule changed in meaning"}),
}


@on_its_toolchain
@pytest.mark.parametrize(("edits", "reasons"), LIBRARY_EDITS.values(), ids=LIBRARY_EDITS)
def test_edits_of_the_library(tmp_path, edits, reasons):
    copy = functools.partial(shutil.copytree, ignore=shutil.ignore_patterns("__pycache__"))
    for folder in ("justgoal_kernels", "agent", "csrc"):
        copy(ROOT / folder, tmp_path / folder)
    for op in reasons:
        copy_kernels(tmp_path / "generated", op)
    for path in tmp_path.glob("generated/*/*/backward*"):
        path.unlink()
    for file, old, new in edits:
        replace_in(tmp_path / "justgoal_kernels" / file, (old, new))
    done = python("-m", "justgoal_kernels.agent", "renew", cwd=tmp_path, check=False, PYTHONPATH=tmp_path)
    assert done.returncode == 1 and "0 were fresh" in done.stdout, done.stdout + done.stderr
    for op, reason in reasons.items():
        assert (f"stale    {op}/portable/forward: {reason}" if reason else f"renewed  {op}/portable") in done.stdout
