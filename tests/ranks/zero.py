"""A patched transformers model and our AdamW under DeepSpeed's ZeRO, in half precision on the kernels."""

import copy
import os
import tempfile
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
import transformers
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad, set_z3_leaf_modules
from families import assert_same_step, batches, build
from transformers.integrations import HfDeepSpeedConfig

import justgoal_kernels as jg
from justgoal_kernels.integrations.patch import recompute
from justgoal_kernels.runtime.dispatch.modes import observed

SETTINGS = {"lr": 0.01, "eps": 0.01}  # with a large eps, a wrong clipping factor shows in the step
LIMIT, TOLERANCE = 0.5, 10 * torch.finfo(torch.float16).eps
ALONE = {"rms_norm", "rope", "attention", "cross_entropy"}  # the ops that need no neighbour's weight


def start(mesh, stage):
    """Returns DeepSpeed's config. Under stage 3 every weight is released as soon as its module has run."""
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(mesh.size()))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles collectives of its own
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for oneDNN's, and torch's own ops do
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    released = ("stage3_param_persistence_threshold", "stage3_max_reuse_distance", "stage3_prefetch_bucket_size")
    buckets = {"reduce_bucket_size": 2**16, "allgather_bucket_size": 2**16}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "fp16": {"enabled": True, "loss_scale": 128},
        "gradient_clipping": LIMIT,
        "zero_optimization": {"stage": stage, **buckets, **dict.fromkeys(released, 0)},
        "zero_allow_untested_optimizer": True,
    }


def pair(family="qwen3"):
    """A model whose weights float16 holds exactly, and a copy to train in one process."""
    model = build(family, "sdpa" if family == "qwen3" else "eager").half().float()
    return model, copy.deepcopy(model)


def assert_trains_as_one_process(mesh, config, model, alone, ops):
    inputs, seen = batches(mesh.size(), "right", 9), set()
    optimizer = jg.optim.AdamW(model.parameters(), **SETTINGS)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    (sum(alone(**each).loss for each in inputs) / len(inputs)).backward()
    truth = dict(alone.named_parameters())
    before = {name: parameter.detach().clone() for name, parameter in truth.items()}

    with mock.patch.object(recompute, "MIN_BYTES", 0), jg.strict(), observed(lambda op, args: seen.add(op.name)):
        engine.backward(engine(**inputs[dist.get_rank()]).loss)
        found = {name: safe_get_full_grad(parameter) for name, parameter in model.named_parameters()}
        found = {name: grad / config["fp16"]["loss_scale"] for name, grad in found.items()}
        engine.step()
    assert ops <= seen, seen
    assert_same_step(found, {name: parameter.grad for name, parameter in truth.items()}, TOLERANCE)

    assert torch.nn.utils.clip_grad_norm_(alone.parameters(), LIMIT) > LIMIT
    torch.optim.AdamW(alone.parameters(), **SETTINGS).step()
    moved = {name: safe_get_full_fp32_param(parameter) - before[name] for name, parameter in model.named_parameters()}
    assert_same_step(moved, {name: truth[name].detach() - before[name] for name in truth}, TOLERANCE)
    engine.destroy()


def check_zero_1_and_2(mesh):
    for stage in (1, 2):
        model, alone = pair()
        jg.patch(model)
        fused = {"add_rms_norm", "qk_norm_rope", "attention", "gated_mlp", "linear_cross_entropy"}
        assert_trains_as_one_process(mesh, start(mesh, stage), model, alone, fused)


def check_zero_3_with_checkpointing(mesh):
    model, alone = pair()
    model.gradient_checkpointing_enable()
    jg.patch(model)
    assert_trains_as_one_process(mesh, start(mesh, 3), model, alone, ALONE)


def check_zero_3_with_layers_as_leaves(mesh):
    """A leaf is gathered whole and has no hooks inside, so fused norms save weights that are then released."""
    model, alone = pair()
    jg.patch(model)
    set_z3_leaf_modules(model, ["Qwen3DecoderLayer"])
    assert_trains_as_one_process(mesh, start(mesh, 3), model, alone, {"add_rms_norm", "qk_norm_rope", "glu"})


def check_zero_3_on_a_model_that_loads_partitioned(mesh):
    """As under the Trainer. The patch then meets empty parameters."""
    config = start(mesh, 3)
    for family, ops in (("qwen3", ALONE), ("gpt_oss", {"rms_norm", "moe"})):
        model, alone = pair(family)
        with tempfile.TemporaryDirectory() as folder:
            with mock.patch.object(dist, "get_rank", lambda *group: 0):  # only the first rank would save
                model.save_pretrained(folder)
            while_alive = HfDeepSpeedConfig(config)
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16).train()
            del while_alive
        assert not model.model.norm.weight.numel()
        jg.patch(model)
        assert_trains_as_one_process(mesh, config, model, alone, ops)
