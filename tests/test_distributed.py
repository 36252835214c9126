"""Real ranks, in processes of their own. The checks are in tests/ranks/, and share one start of the ranks."""

import os
import subprocess
import sys

import pytest
from support import ROOT, python


def run_ranks(folder, count, *checks, **environment):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}", "OMP_NUM_THREADS": "1"} | environment
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    logs, ranks = [folder / f"{rank}.log" for rank in range(count)], []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", "ranks", folder / "store", str(rank), str(count), *checks]
            with log.open("w") as output:
                ranks.append(subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT))
        codes = [rank.wait(timeout=300) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    print(*(log.read_text() for log in logs), sep="\n")
    assert codes == [0] * count and all("all passed" in log.read_text() for log in logs)


def test_two_gloo_ranks(tmp_path):
    run_ranks(tmp_path, 2, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


@pytest.mark.gpu
@pytest.mark.parametrize("module", ["layers", "losses", "training"])
def test_one_nccl_rank(module, tmp_path):
    run_ranks(tmp_path, 1, module)


def test_importing_the_library_leaves_dtensor_unloaded():
    python("-c", "import sys, justgoal_kernels; assert 'torch.distributed.tensor' not in sys.modules")
