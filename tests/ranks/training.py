"""DDP, FSDP2 and the optimizer on sharded parameters."""

import copy
import runpy

import pytest
import torch
import torch.distributed as dist
from support import DEVICE, HALF, ROOT, assert_near, leaf, wide
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import justgoal_kernels as jg

from .compare import spread, whole

example = runpy.run_path(str(ROOT / "examples/training/fsdp2.py"))
SETTINGS = {"lr": 0.01, "eps": 0.01}  # with a large eps, a wrong clipping factor shows in the step


def assert_trains_as_one_process(mesh, wrap):
    """One step on the kernels, beside torch's in float64 on the tokens of all ranks."""
    model = example["Model"](width=64, layers=1).to(DEVICE)
    alone, tokens = copy.deepcopy(model).double(), torch.randint(256, (mesh.size(), 1, 7), device=DEVICE)
    start = copy.deepcopy(alone)
    wrapped = wrap(model)
    optimizer = jg.optim.AdamW(model.parameters(), max_grad_norm=0.5, **SETTINGS)
    with jg.strict():
        with torch.autocast(DEVICE, HALF):
            loss = wrapped(tokens[dist.get_rank()])
        loss.backward()
        optimizer.step()
    alone(tokens.flatten(0, 1)).backward()
    for ours, truth in zip(model.parameters(), alone.parameters(), strict=True):
        assert_near(whole(ours.grad), truth.grad, 6, HALF)
    assert_near(optimizer.grad_norm, torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.5), 6, HALF)
    torch.optim.AdamW(alone.parameters(), **SETTINGS).step()
    for ours, truth, old in zip(model.parameters(), alone.parameters(), start.parameters(), strict=True):
        assert_near(whole(ours) - old, truth - old, 6, HALF)


def check_ddp(mesh):
    assert_trains_as_one_process(mesh, DistributedDataParallel)


def check_fsdp2(mesh):
    def wrap(model):
        example["shard"](model, mesh, HALF)
        return model

    assert_trains_as_one_process(mesh, wrap)


def check_fsdp2_with_a_head_that_stays_sharded(mesh):
    """The head is a group of its own and is never called, so the loss meets its sharded weight."""

    def wrap(model):
        fully_shard(model.head, mesh=mesh)
        example["shard"](model, mesh, HALF)
        return model

    assert_trains_as_one_process(mesh, wrap)


def check_adamw_on_every_placement(mesh):
    """One shard is empty, one gradient is a partial sum, and one parameter is no DTensor."""
    layouts = [((5, 3), Shard(0)), ((1, 4), Shard(0)), ((2, 6), Shard(1)), ((7,), Replicate()), ((3,), None)]
    values = [leaf(*shape, dtype=torch.float32) for shape, _ in layouts]
    alone, params = wide(*values), [spread(v, mesh, at) for v, (_, at) in zip(values, layouts, strict=True)]
    ours, torchs = jg.optim.AdamW(params, max_grad_norm=0.5, **SETTINGS), torch.optim.AdamW(alone, **SETTINGS)
    for _ in range(2):
        for param, truth, (shape, at) in zip(params, alone, layouts, strict=True):
            grad = torch.randn(shape, device=DEVICE)
            partial = DTensor.from_local(grad / mesh.size(), mesh, [Partial()])
            param.grad, truth.grad = partial if at == Replicate() else spread(grad, mesh, at), grad.double()
        versions = [param._version for param in params]
        with jg.strict():
            ours.step()
        assert all(param._version > version for param, version in zip(params, versions, strict=True))
        assert_near(ours.grad_norm, torch.nn.utils.clip_grad_norm_(alone, 0.5))
        torchs.step()
    for param, truth in zip(params, alone, strict=True):
        assert_near(whole(param), truth)
        assert_near(whole(ours.state[param]["exp_avg_sq"]), torchs.state[truth]["exp_avg_sq"], 3)

    before = [whole(param).clone() for param in params]
    ours.state[params[2]]["exp_avg"] = whole(ours.state[params[2]]["exp_avg"])
    with pytest.raises(ValueError, match="exp_avg must be sharded as its parameter is"):
        ours.step()
    assert all(map(torch.equal, map(whole, params), before))


def check_replicas_round_alike(mesh):
    """Random rounding must not depend on which ranks hold an empty shard of some other parameter."""
    layouts = [((1, 8), Shard(0)), ((64,), Replicate()), ((4, 8), Shard(0)), ((64,), None)]
    params = [spread(leaf(*shape, dtype=torch.bfloat16), mesh, at) for shape, at in layouts]
    before = whole(params[1]).clone()
    for param in params:
        param.grad = torch.ones_like(param)
    jg.optim.AdamW(params, lr=0.003, stochastic_rounding=True).step()
    for local in (params[1].to_local(), params[3]):
        copies = DTensor.from_local(local.detach()[None], mesh, [Shard(0)]).full_tensor()
        assert (copies == copies[0]).all()
    assert 0 < (whole(params[1]) != before).sum() < 64


def check_an_overflow_on_one_rank_skips_the_step_on_all(mesh):
    value = leaf(4, 3, dtype=torch.float32)
    param, scaler = spread(value.detach().clone().requires_grad_(), mesh, Shard(0)), torch.amp.GradScaler(DEVICE)
    scaler.scale(param.sum()).backward()
    param.grad = spread(
        torch.ones_like(value).index_fill(0, torch.tensor([3], device=DEVICE), torch.inf), mesh, Shard(0)
    )
    scaler.step(jg.optim.AdamW([param]))
    assert torch.equal(whole(param), value)


def check_a_checkpoint_moves_to_torchs_optimizer_and_back(mesh):
    def stepped(kind, model, saved=None):
        optimizer = kind(model.parameters(), **SETTINGS)
        if saved:
            set_optimizer_state_dict(model, optimizer, saved, options=options)
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return get_optimizer_state_dict(model, optimizer, options=options)

    x, options = torch.randn(2, 4, device=DEVICE), StateDictOptions(full_state_dict=True)
    models = [first := torch.nn.Linear(4, 3, device=DEVICE), copy.deepcopy(first)]
    for model, kinds in zip(models, ([jg.optim, torch.optim, jg.optim], [torch.optim] * 3), strict=True):
        saved = None
        fully_shard(model, mesh=mesh)
        for kind in kinds:
            saved = stepped(kind.AdamW, model, saved)
    assert_near(whole(models[0].weight), whole(models[1].weight).double(), 3)
