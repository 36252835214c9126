"""Real ranks, in processes of their own. The checks are in tests/ranks/, and share one start of the ranks."""

import importlib.util

import pytest
import torch
from support import ROOT, python

# One check of each way in which we lean on DTensor and FSDP2. The rest does not depend on torch's version.
FOR_OLDER_TORCH = [
    "check_what_cannot_be_divided_is_gathered",
    "check_torchs_parallel_styles",
    "check_inference",
    "check_a_loss_on_two_mesh_dimensions",
    "check_plain_hidden_states_beside_a_sharded_head",
    "check_every_way_to_deal_heads",
    "check_fsdp2",
    "check_adamw_on_every_placement",
]


def run_ranks(*args, **environment):
    output = python("-m", "ranks", *args, cwd=ROOT / "tests", OMP_NUM_THREADS=1, **environment).stdout
    print(output)
    return output


def test_two_gloo_ranks():
    checks = FOR_OLDER_TORCH if torch.__version__ < "2.14" else []
    output = run_ranks(2, *checks, TRITON_INTERPRET=1, CUDA_VISIBLE_DEVICES="")
    assert output.count("check_fsdp2 passed") == 2


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
def test_deepspeed_zero_on_two_gloo_ranks():
    output = run_ranks(2, "zero", TRITON_INTERPRET=1, CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    assert output.count("check_zero_3_with_checkpointing passed") == 2


@pytest.mark.gpu
def test_two_gloo_ranks_on_one_gpu():
    """Real kernels meet real collectives. The same command runs on the CPU with TRITON_INTERPRET=1."""
    checks = ["check_a_sharded_sequence_on_the_kernels", "check_ddp", "check_fsdp2", "check_graphs_under_ddp_and_fsdp2"]
    assert run_ranks(2, *checks, "--one-device").count(" passed in ") == 2 * len(checks)


@pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="needs TRL")
def test_lora_on_two_gloo_ranks():
    """They share the GPU, if there is one."""
    on_gpu = torch.cuda.is_available()
    output = run_ranks(2, "adapters", "--one-device") if on_gpu else run_ranks(2, "adapters", TRITON_INTERPRET=1)
    assert output.count(" passed in ") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("module", ["layers", "losses", "matrices", "sequences", "training", "patched"])
def test_one_nccl_rank(module):
    if module == "patched":
        pytest.importorskip("transformers")
    assert "passed" in run_ranks(1, module)
