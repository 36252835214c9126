"""Shared files, recorded behaviour and renewal, through the real gate."""

import pytest
from justgoal_kernels.agent.admission import ledger
from justgoal_kernels.agent.cli import main
from support import copy_kernels, write_files

from justgoal_kernels.gate.evidence import problems
from justgoal_kernels.runtime.compilers.cuda_backend import find_tool
from justgoal_kernels.runtime.stored.files import GENERATED
from justgoal_kernels.runtime.stored.tree import read_kernel

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.large,
    pytest.mark.skipif(not find_tool("compute-sanitizer"), reason="needs compute-sanitizer"),
]
SHARED = "_shared/common/arithmetic.py"


def test_a_shared_file_changes_with_its_other_user_judged_and_is_then_tidied(tmp_path):
    tree, workspace = tmp_path / "tree", tmp_path / "workspace"
    copy_kernels(tree, "gated_rms_norm", "portable")
    for path in tree.glob("gated_rms_norm/portable/forward.*"):
        path.unlink()

    def run(*arguments):
        assert main([*map(str, arguments), "--tree", str(tree)]) == 0

    run("goal", "gated_rms_norm", "--out", workspace)
    files = {"forward.py": (GENERATED / "gated_rms_norm/portable/forward.py").read_text()}
    write_files(workspace / "candidates", files | {SHARED: (GENERATED / SHARED).read_text() + "UNUSED = 1\n"})
    run("evaluate", workspace)
    assert list(ledger.read(tree / ledger.NAME)[-1]["dependents"]) == ["gated_rms_norm/portable/backward.py"]
    run("promote")
    backward = read_kernel(tree / "gated_rms_norm/portable/backward.py")
    assert problems(tree) == [] and all("incumbent" in each for each in backward.evidence["times"].values())

    (tree / SHARED).write_text((GENERATED / SHARED).read_text())
    assert len(problems(tree)) == 2
    run("renew")
    assert problems(tree) == []
