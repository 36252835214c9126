"""jg.optim.Muon beside torch's: on the fallback, and on the kernel."""

import contextlib
import copy

import pytest
import torch
from support import DEVICE, HALF, assert_near

import justgoal_kernels as jg
from justgoal_kernels.ops.optimizers import muon

SHAPES = [(24, 40), (40, 24), (24, 40), (1, 8), (16, 16)]
OPTIONS = [
    {},
    {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 0.0},
    {"ns_steps": 2, "ns_coefficients": (1.5, -0.5, 0.0), "eps": 100.0, "lr": torch.tensor(0.2)},
]


def twins(shapes=SHAPES, device="cpu", dtype=torch.float32, **options):
    params = [torch.nn.Parameter(0.02 * torch.randn(shape, device=device, dtype=dtype)) for shape in shapes]
    options = {"lr": 0.1} | options
    return jg.optim.Muon(params, **options), torch.optim.Muon(copy.deepcopy(params), **options)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def step_both(ours, torchs, mode=contextlib.nullcontext):
    for param, twin in zip(params_of(ours), params_of(torchs), strict=True):
        twin.grad = torch.randn_like(param)
        param.grad = twin.grad.clone()
    torchs.step()
    with mode():
        ours.step()
    assert all(torch.equal(param.grad, twin.grad) for param, twin in zip(*map(params_of, (ours, torchs)), strict=True))


def assert_alike(ours, torchs, ulps=4):
    """The iteration runs in bfloat16, and amplifies its roundings."""
    for param, twin in zip(params_of(ours), params_of(torchs), strict=True):
        assert_near(param, twin, ulps, torch.bfloat16)
        assert_near(ours.state[param]["momentum_buffer"], torchs.state[twin]["momentum_buffer"])


@pytest.mark.parametrize("options", OPTIONS)
def test_it_follows_torch(options, monkeypatch):
    monkeypatch.setattr(muon, "BATCH_ELEMENTS", 2 * 24 * 40)
    ours, torchs = twins([*SHAPES, (24, 40)], **options)
    for _ in range(3):
        step_both(ours, torchs)
    assert_alike(ours, torchs)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("options", "dtype", "shapes"),
    [(OPTIONS[0], torch.float32, [(264, 300)]), (OPTIONS[1], torch.float32, SHAPES), (OPTIONS[2], HALF, SHAPES)],
)
def test_the_kernel_follows_torch(options, dtype, shapes):
    ours, torchs = twins(shapes, DEVICE, dtype, **options)
    ours._precision = HALF
    step_both(ours, torchs, jg.strict)
    assert_alike(ours, torchs, ulps=6)


def test_each_loads_the_others_state():
    ours, torchs = twins()
    step_both(ours, torchs)
    saved = copy.deepcopy([each.state_dict() for each in (ours, torchs)])
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    ours.load_state_dict(saved[1])
    torchs.load_state_dict(saved[0])
    step_both(ours, torchs)
    assert_alike(ours, torchs)


def test_a_bfloat16_momentum_is_not_normalised_in_place():
    ours, _ = twins([(8, 8)], dtype=torch.bfloat16, nesterov=False, momentum=0.5)
    (param,) = params_of(ours)
    param.grad = torch.full_like(param, 4.0)
    ours.step()
    assert (ours.state[param]["momentum_buffer"] == 2).all()


def test_closures_hooks_schedulers_and_parameters_with_nothing_to_do():
    ours, _ = twins([(4, 4), (4, 4), (0, 4)])
    (used, idle, empty), calls = params_of(ours), []
    before, scheduler = copy.deepcopy([used, idle]), torch.optim.lr_scheduler.StepLR(ours, 1, 0.0)
    ours.register_step_post_hook(lambda *_: calls.append(1))
    assert ours.step(lambda: (used.sum() + empty.sum()).backward() or 7) == 7
    assert calls == [1] and not torch.equal(used, before[0]) and torch.equal(idle, before[1])
    scheduler.step()
    kept = used.clone()
    ours.step()
    assert torch.equal(used, kept)


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda group: group.update(ns_steps=100), ValueError, "ns_steps"),
        (lambda group: group.update(ns_coefficients=(1.0, 2.0)), ValueError, "ns_coefficients"),
        (lambda group: group.update(adjust_lr_fn="other"), ValueError, "adjust_lr_fn"),
        (lambda group: setattr(group["params"][0], "grad", torch.eye(4).to_sparse()), TypeError, "sparse"),
        (lambda group: group["params"].append(torch.ones(3, requires_grad=True)), ValueError, "only matrices"),
    ],
)
def test_a_bad_group_changes_no_parameter(spoil, error, words):
    ours, _ = twins([(4, 4)])
    ours.add_param_group({"params": [torch.ones(4, 4, requires_grad=True)]})
    spoil(ours.param_groups[1])
    for param in params_of(ours):
        param.grad = torch.ones_like(param) if param.grad is None else param.grad
    before = params_of(ours)[0].clone()
    with pytest.raises(error, match=words):
        ours.step()
    assert torch.equal(params_of(ours)[0], before)
