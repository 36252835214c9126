"""A wheel from the sdist, and an install from git, each used outside the checkout with no compiler on the PATH."""

import os
import shutil
import subprocess

import pytest
from support import ROOT, python

pytestmark = pytest.mark.slow

CHECK = """
import sys, torch, justgoal_kernels as jg
from justgoal_kernels.gate.evidence import problems
from justgoal_kernels.migration.sources import upgraded
from justgoal_kernels.runtime.stored.files import GENERATED
from justgoal_kernels.runtime.stored.tree import installed
assert jg.__file__.startswith(sys.argv[1]) and str(GENERATED).startswith(sys.argv[1])
assert problems(GENERATED) == [] and {kernel.arch for kernel in installed("rms_norm")} == {"portable", "sm90"}
assert upgraded("from justgoal_kernels.triton_lib import exp", None).files
torch.testing.assert_close(jg.rms_norm(torch.full((2, 4), 3.0)), torch.ones(2, 4))
"""


@pytest.fixture
def checkout(tmp_path):
    ignore = shutil.ignore_patterns(".*", "build", "dist", "workspaces", "__pycache__", "*.egg-info")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignore)


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_works_on_its_own(route, checkout, tmp_path):
    if route == "wheel":
        python("-m", "build", "--no-isolation", cwd=checkout, PYTHONPATH="")
        (requirement,) = (checkout / "dist").glob("*-py3-none-any.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
            subprocess.run(["git", *command], cwd=checkout, check=True, capture_output=True)
        requirement = f"git+file://{checkout}"
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, requirement, PYTHONPATH="")
    shutil.rmtree(checkout)
    assert {name for name in os.listdir(site) if not name.endswith(".dist-info")} == {"bin", "justgoal_kernels"}
    assert not list(site.rglob("*.jsonl"))

    bare = {"cwd": tmp_path, "PYTHONPATH": site, "PATH": "", "CUDA_HOME": tmp_path, "JG_CACHE_DIR": tmp_path / "cache"}
    python("-c", CHECK, site, **bare)
    if route == "git":  # pip builds the same wheel
        return
    python(
        site / "bin/jg", "precompile", "rms_norm", "--arch", "sm90", "--shape", "width=64", "--shape", "width=9", **bare
    )
    assert len(os.listdir(tmp_path / "cache/binaries")) == 5
    python(site / "bin/jg-agent", "goal", "attention", **bare)
    assert (tmp_path / "workspaces/attention-portable/include/prelude.cuh").exists()
