"""Losses over sharded tokens and a sharded vocabulary."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import DEVICE, assert_near, labels, leaf, naive_logprobs, naive_loss, naive_rms_norm, wide
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import justgoal_kernels as jg
from justgoal_kernels.ops.losses import head

from .compare import assert_sharded, spread, whole

R = Replicate()
TOKENS, CLASSES, HIDDEN = 5, 203, 16  # neither the tokens nor the classes divide evenly
TERMS = 5 * TOKENS  # all that a rank sends for a sharded vocabulary
EVERYTHING = {"label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.01, "ignore_index": 202}


def edges():
    """Labels at both ends of both shards, and an ignored one."""
    return torch.tensor([0, 101, -100, 102, 202], device=DEVICE)


def naive_head(x, weight, target, bias=None, **options):
    return naive_loss(F.linear(x, weight, bias), target, **options)


def check_sharded_logits(mesh):
    for dtype, strict in ((None, True), (torch.float64, False)):
        logits = leaf(TOKENS, CLASSES, dtype=dtype) if dtype else leaf(TOKENS, CLASSES)

        def same(target, *weight, axis=1, logits=logits, strict=strict, **options):
            functions = partial(jg.cross_entropy, **options), partial(naive_loss, **options)
            pairs = (logits, Shard(axis)), (target, None), *((each, None) for each in weight)
            return assert_sharded(mesh, *functions, *pairs, most=TERMS, strict=strict)

        assert same(edges()) or mesh.size() == 1
        same(edges(), reduction="none")
        same(edges().abs(), torch.rand(CLASSES, device=DEVICE), **EVERYTHING)
        same(edges(), axis=0)
        same(edges(), axis=0, reduction="none")
        masked = logits.detach().clone()
        masked[0, 102:], masked[3, :102], masked[1, 102] = -torch.inf, -torch.inf, -torch.inf
        same(edges(), logits=masked.requires_grad_(), reduction="sum")


def check_hard_logits(mesh):
    target = edges().clamp(min=0)
    confident = (leaf(TOKENS, CLASSES).detach() + 13 * F.one_hot(target, CLASSES)).requires_grad_()
    functions = partial(jg.cross_entropy, reduction="none"), partial(naive_loss, reduction="none")
    assert_sharded(mesh, *functions, (confident, Shard(1)), (target, R))

    logits = spread(leaf(TOKENS, CLASSES), mesh, Shard(1))
    loss = jg.cross_entropy(logits, torch.full_like(target, -100))
    loss.backward()
    assert whole(loss).isnan() and not whole(logits.grad).any()
    if DEVICE == "cpu":  # on a GPU the assertion would end the process
        with pytest.raises(RuntimeError, match="neither a class nor ignore_index"):
            jg.cross_entropy(logits, target + 1)

    wide_logits, weight = leaf(2, CLASSES, 3, dtype=torch.float64), leaf(CLASSES, dtype=torch.float64).detach().abs()
    functions = [partial(f, weight=weight, label_smoothing=0.1) for f in (jg.cross_entropy, F.cross_entropy)]
    for target in (labels(6, CLASSES).view(2, 3), wide_logits.detach().roll(1).softmax(1)):
        assert_sharded(mesh, *functions, (wide_logits, Shard(1)), (target, None), most=30, strict=False)


def check_a_sharded_head(mesh):
    x, weight, target = leaf(TOKENS, HIDDEN), (leaf(CLASSES, HIDDEN) / 4).detach().requires_grad_(), (edges(), None)
    same = partial(assert_sharded, mesh, jg.linear_cross_entropy, naive_head, result=R)
    same((x, R), (weight, Shard(0)), target, most=TOKENS * HIDDEN)
    same((x, Shard(0)), (weight, R), target)
    with mock.patch.object(head, "BLOCK_BYTES", 610):  # the ranks then differ in their blocks of tokens
        same((x, Shard(0)), (weight, Shard(0)), target, most=(TOKENS + 1) * HIDDEN)

    x, weight, bias = wide(x, weight, leaf(CLASSES))
    assert_sharded(
        mesh,
        lambda x, weight, target, bias: jg.linear_cross_entropy(x, weight, target, linear_bias=bias, **EVERYTHING),
        partial(naive_head, **EVERYTHING),
        *((x, R), (weight, Shard(0)), (edges().abs(), R), (bias, Shard(0))),
        strict=False,
    )
    pairs = (x, Shard(0)), (weight, Shard(0)), target
    assert_sharded(mesh, lambda *args: jg.token_logprobs(*args)[:2], naive_logprobs, *pairs, strict=False)


def check_a_loss_on_two_mesh_dimensions(mesh):
    grid = init_device_mesh(DEVICE, (mesh.size() // 2, 2) if mesh.size() > 1 else (1, 1))
    for placements in ([Shard(0), Shard(1)], [Shard(1), Shard(1)]):
        pairs = (leaf(TOKENS, CLASSES), placements), (edges(), None)
        assert_sharded(grid, jg.cross_entropy, naive_loss, *pairs, most=2 * TERMS)


def check_a_compiled_norm_and_loss(mesh):
    def loss(x, scale, target):
        return jg.cross_entropy(jg.rms_norm(x, None, scale, 1e-6).redistribute(placements=[Shard(1)]), target)

    assert_sharded(
        mesh,
        torch.compile(loss, fullgraph=True, backend="aot_eager"),
        lambda x, scale, target: naive_loss(naive_rms_norm(x, scale), target),
        *((leaf(4, 64), Shard(0)), (leaf(64), R), (labels(4, 64), None)),
        result=R,
    )


def check_plain_hidden_states_beside_a_sharded_head(mesh):
    """As under FSDP2, each rank has its own tokens, and the weight's gradient is the mean over the ranks."""
    xs, master, rank = leaf(mesh.size(), TOKENS, HIDDEN), leaf(CLASSES, HIDDEN, dtype=torch.float32), dist.get_rank()
    exact = wide(xs, master.to(xs.dtype))
    truths = torch.stack([naive_head(x, exact[1], edges()) for x in exact[0]])
    truths.mean().backward()
    for frozen in (False, True):
        x, weight = xs[rank].detach().requires_grad_(), spread(master, mesh, Shard(0)).requires_grad_(not frozen)
        with jg.strict():
            loss = jg.linear_cross_entropy(x, weight, edges())
        loss.backward()
        assert not isinstance(loss, DTensor) and not isinstance(x.grad, DTensor)
        assert_near(loss, truths[rank], 3, xs.dtype)
        assert_near(x.grad, exact[0].grad[rank] * mesh.size(), 4)
        if not frozen:
            assert weight.grad.placements == (Shard(0),)
            assert_near(whole(weight.grad), exact[1].grad, 4, xs.dtype)
