"""A patched transformers model under DDP and FSDP2."""

import contextlib
import copy
import functools
import os
from unittest import mock

import pytest
import recorded_graphs
import torch
import torch.distributed as dist
from families import assert_same_step, batches, build, is_lazy, ops_of, step
from support import DEVICE, HALF
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import justgoal_kernels as jg
from justgoal_kernels.integrations.graphs import presumption, sizes, stacks
from justgoal_kernels.integrations.patch import recompute
from justgoal_kernels.integrations.patch.fp8 import copies, room
from justgoal_kernels.runtime.dispatch import dispatcher

from .compare import whole


def assert_gradients_of_one_process(mesh, wrap):
    model = build("llama", num_hidden_layers=1).to(DEVICE, HALF)
    alone, inputs = copy.deepcopy(model).float(), batches(mesh.size(), "plain", 4, DEVICE)
    jg.patch(model)
    wrapped = wrap(model)
    with mock.patch.object(recompute, "MIN_BYTES", 0), jg.strict():
        output = wrapped(**inputs[dist.get_rank()])
        output.loss.backward()
    assert is_lazy(output.logits)
    assert_mean_gradients(model, alone, inputs, 5 * torch.finfo(HALF).eps)


def assert_mean_gradients(model, alone, inputs, tolerance):
    tokens = torch.cat([each["input_ids"] for each in inputs])
    truth = step(alone, {"input_ids": tokens, "labels": tokens})
    del truth["loss"]
    found = {name: whole(parameter.grad) for name, parameter in model.named_parameters()}
    assert_same_step(found, truth, tolerance)


def check_a_patched_model_under_ddp(mesh):
    assert_gradients_of_one_process(mesh, functools.partial(DistributedDataParallel, find_unused_parameters=True))


def check_graphs_under_ddp_and_fsdp2(mesh):
    """DDP's hooks see each layer's gradients as ever. FSDP2 moves the weights, so its layers run as they are."""

    def sharded(model):
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh)
        return model

    for wrap in (functools.partial(DistributedDataParallel, gradient_as_bucket_view=True), sharded):
        model = build("llama", "sdpa", width=32, num_hidden_layers=1).to(DEVICE)
        alone, inputs = copy.deepcopy(model), batches(mesh.size(), "plain", 4, DEVICE)
        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(sizes, "_LEAST_STEP", 4)
            patches.setenv("JG_DISABLE", "1")
            dispatcher.reload()
            if DEVICE == "cpu":
                recorded_graphs.install(patches)
            report, wrapped = jg.patch(model, graphs=True), wrap(model)
            patches.setattr(presumption, "presuming", presuming := mock.Mock(wraps=presumption.presuming))
            for _ in range(stacks._STEADY + 2):
                model.zero_grad()
                wrapped(**inputs[dist.get_rank()]).loss.backward()
        dispatcher.reload()
        assert "FSDP" in str(report) if wrap is sharded else report.swapped["graphs"], report
        assert presuming.called == (wrap is not sharded)
        assert_mean_gradients(model, alone, inputs, 1e-3)


def check_a_patched_model_under_fsdp2(mesh):
    """One norm is a unit of its own, so its weight is gone while the layers after it make their gradients."""

    def wrap(model):
        (layer,) = model.model.layers
        for unit in (layer.post_attention_layernorm, layer, model):
            fully_shard(unit, mesh=mesh)
        return model

    assert_gradients_of_one_process(mesh, wrap)


@contextlib.contextmanager
def kernels_only_on_a_gpu():
    """The interpreter has no FP8 kernel, and is slow."""
    with mock.patch.dict(os.environ, JG_DISABLE=str(int(DEVICE == "cpu"))):
        dispatcher.reload()
        yield
    dispatcher.reload()


@kernels_only_on_a_gpu()
@mock.patch.multiple(room, is_measured=lambda device: True, usage=lambda device: room.Usage(2**40, 0, 0, False))
@mock.patch.object(copies, "MIN_WORK", 0)
def assert_fp8_steps_of_one_process(mesh, wrap, keeps_copies):
    """The later steps show whether the updates reached the quantised weights."""
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    dtype, tolerance = (torch.float32, 0.02) if DEVICE == "cpu" else (HALF, 0.1)
    model = build("qwen3_moe", num_hidden_layers=1, **experts).to(DEVICE, dtype)
    jg.patch(model, precision="fp8", fp8_min_size=0)
    alone, inputs = copy.deepcopy(model), batches(mesh.size(), "plain", 4, DEVICE)
    wrapped = wrap(model)
    for _ in range(3):
        found, steps = step(wrapped, inputs[dist.get_rank()]), [step(alone, each) for each in inputs]
        found = {name.removeprefix("module."): whole(each) for name, each in found.items() if name != "loss"}
        truth = {name: sum(each[name] for each in steps) / len(steps) for name in found}
        assert_same_step(found, truth, tolerance)
        with torch.no_grad():
            for parameter in (*model.parameters(), *alone.parameters()):
                parameter.data.mul_(-1.2 if parameter.ndim > 1 else 1)
    ops = set(ops_of(wrapped, inputs[0]))
    assert {"fp8_linear", "fp8_moe"} <= ops and ("refresh_fp8" in ops) == keeps_copies


def check_fp8_under_ddp(mesh):
    assert_fp8_steps_of_one_process(mesh, DistributedDataParallel, keeps_copies=True)


def check_fp8_under_fsdp2(mesh):
    """One linear layer is a unit of its own."""

    def wrap(model):
        (layer,) = model.model.layers
        for unit in (layer.self_attn.o_proj, layer, model):
            fully_shard(unit, mesh=mesh)
        return model

    assert_fp8_steps_of_one_process(mesh, wrap, keeps_copies=False)
