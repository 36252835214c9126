"""jg.optim.AdamW beside torch's: on the fallback, and on the kernels."""

import contextlib
import copy
import io

import pytest
import torch
from support import DEVICE, HALF, assert_near

import justgoal_kernels as jg

SHAPES = [(), (5,), (33, 300), (0, 4), (4, 3, 2)]


def twins(device, shapes=SHAPES, dtype=torch.float32):
    ours = [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]
    return ours, copy.deepcopy(ours)


def give_gradients(*sets, scale=1.0):
    for params in zip(*sets, strict=True):
        grad = scale * torch.randn_like(params[0])
        for param in params:
            param.grad = grad.clone()


def train(optimizers, steps=3):
    sets = [[param for group in each.param_groups for param in group["params"]] for each in optimizers]
    for _ in range(steps):
        give_gradients(*sets)
        for each in optimizers:
            each.step()
    torch.testing.assert_close(*sets)


@pytest.mark.parametrize("options", [{}, {"maximize": True, "betas": (0.5, 0.8), "eps": 0.1, "weight_decay": 0.3}])
def test_groups_and_a_scheduler(device, options):
    sets = twins(device)
    optimizers = [
        kind([{"params": params[:2], "weight_decay": 0.0}, {"params": params[2:]}], 0.1, **options)
        for kind, params in zip((jg.optim.AdamW, torch.optim.AdamW), sets, strict=True)
    ]
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=10) for each in optimizers]
    for _ in range(4):
        train(optimizers, 1)
        for scheduler in schedulers:
            scheduler.step()
    torch.testing.assert_close(*(each.state_dict()["state"] for each in optimizers))


def test_a_parameter_without_a_gradient_keeps_its_own_count(device):
    ours, theirs = twins(device, [(7,), (9,)])
    optimizers = jg.optim.AdamW(ours, 0.1), torch.optim.AdamW(theirs, 0.1)
    give_gradients(ours[:1], theirs[:1])
    assert [each.step(lambda: 3.0) for each in optimizers] == [3.0, 3.0]
    train(optimizers)


def test_strided_and_misaligned_parameters_and_gradients(device):
    base = torch.randn(200, device=device)
    ours, theirs = ([t[1:50].detach(), t[52:152].view(10, 10).T.detach()] for t in (base, base.clone()))
    untouched = base[[0, 50, 51, 152]]
    train([jg.optim.AdamW(ours, 0.1), torch.optim.AdamW(theirs, 0.1)])
    assert torch.equal(base[[0, 50, 51, 152]], untouched)


@pytest.mark.parametrize("kinds", [(jg.optim.AdamW, torch.optim.AdamW), (torch.optim.AdamW, jg.optim.AdamW)])
@pytest.mark.parametrize("fused", [None, True])
def test_a_state_dict_goes_both_ways(device, kinds, fused):
    first, second = twins(device, SHAPES[:3])
    source, file = kinds[0](first, 0.1, betas=(0.8, 0.9), fused=fused), io.BytesIO()
    give_gradients(first)
    source.step()
    torch.save(source.state_dict(), file)
    loaded = kinds[1]([param.detach().clone().requires_grad_() for param in first])
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    train([source, loaded])
    assert not torch.equal(first[1], second[1])


@pytest.mark.parametrize("limit", [0.5, 1e6])
def test_clipping_is_global_and_leaves_the_gradients(device, limit):
    ours, theirs = twins(device)
    optimizer = jg.optim.AdamW([{"params": ours[:2]}, {"params": ours[2:]}], 0.1, eps=0.01, max_grad_norm=limit)
    optimizer, plain = copy.deepcopy(optimizer), torch.optim.AdamW(theirs, 0.1, eps=0.01)
    ours = [param for group in optimizer.param_groups for param in group["params"]]
    give_gradients(ours, theirs)
    before = [param.grad.clone() for param in ours]
    norm = torch.nn.utils.clip_grad_norm_(theirs, limit)
    optimizer.step()
    plain.step()
    torch.testing.assert_close((ours, optimizer.grad_norm), (theirs, norm))
    assert all(torch.equal(param.grad, grad) for param, grad in zip(ours, before, strict=True))


@pytest.mark.parametrize("limit", [None, 0.5])
def test_grad_scaler_skips_an_overflow(device, limit):
    sets = twins(device, SHAPES[:3])
    optimizers = jg.optim.AdamW(sets[0], 0.1, eps=0.01, max_grad_norm=limit), torch.optim.AdamW(sets[1], 0.1, eps=0.01)
    for params, optimizer in zip(sets, optimizers, strict=True):
        scaler = torch.amp.GradScaler(device)
        for factor in (1.0, torch.inf, 2.0):
            optimizer.zero_grad()
            scaler.scale(factor * sum(param.square().sum() for param in params)).backward()
            if limit and params is sets[1]:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(params, limit)
            scaler.step(optimizer)
            scaler.update()
    torch.testing.assert_close(*sets)
    assert optimizers[0].state[sets[0][0]]["step"] == 2


@pytest.mark.parametrize("fused", [None, True])
def test_only_the_scaler_is_told_that_the_step_unscales(fused):
    """Lightning clips nothing for an optimizer that tells it so. A scaler that is not told synchronises."""
    (param,) = twins("cpu", [(5,)])[0]
    optimizer, scaler, given = jg.optim.AdamW([param], fused=fused), torch.amp.GradScaler("cpu", 8.0), []
    optimizer.register_step_pre_hook(lambda optimizer, *_: given.append(float(optimizer.grad_scale)))
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    assert given == [8.0] and not optimizer._step_supports_amp_scaling


def test_half_parameters_round_once(device):
    ours = twins(device, SHAPES[1:3], HALF)[0]
    theirs = [param.detach().double().requires_grad_() for param in ours]
    give_gradients(ours)
    for exact, param in zip(theirs, ours, strict=True):
        exact.grad = param.grad.double()
    jg.optim.AdamW(ours, 0.5).step()
    torch.optim.AdamW(theirs, 0.5).step()
    assert_near(ours[1], theirs[1], ulps=0.4)


def test_a_step_invalidates_graphs_that_saved_the_parameter(device):
    (param,) = twins(device, [(5,)])[0]
    loss, param.grad = param.square().sum(), torch.ones_like(param)
    jg.optim.AdamW([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.float32, {"amsgrad": True}), (torch.complex64, {}), (torch.float64, {})]
)
def test_what_no_kernel_takes(dtype, options):
    ours, theirs = twins(DEVICE or "cpu", dtype=dtype)
    optimizer = jg.optim.AdamW(ours, 0.1, betas=(0.9, 0.5), **options)
    train([optimizer, torch.optim.AdamW(theirs, 0.1, betas=(0.9, 0.5), **options)])
    with pytest.raises(jg.FallbackError), jg.strict():
        optimizer.step()


def test_a_differentiable_step_runs_hooks_once():
    start, calls = torch.ones(3, requires_grad=True), []
    param = start.clone()
    param.grad = 2 * start
    optimizer = jg.optim.AdamW([{"params": [torch.ones(1)]}], 0.1, weight_decay=1.0, differentiable=True)
    optimizer.param_groups[0]["params"] = [param]
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    optimizer.step()
    torch.testing.assert_close(torch.autograd.grad(param.sum(), start)[0], torch.full((3,), 0.9))
    assert calls == [1]


def test_invalid_input_names_the_cause():
    param = torch.ones(4, requires_grad=True)
    with pytest.raises(ValueError, match="max_grad_norm must be positive"):
        jg.optim.AdamW([param], max_grad_norm=0)
    optimizer, param.grad = jg.optim.AdamW([param]), torch.ones(4)
    optimizer.step()
    optimizer.state[param]["exp_avg"] = torch.ones(3)
    with pytest.raises(ValueError, match="its exp_avg has"):
        optimizer.step()
    param.grad = torch.ones(4).to_sparse()
    with pytest.raises(TypeError, match="sparse"):
        optimizer.step()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def drift(request):
    """Takes bfloat16 ones down by 2**-11, an eighth of an ulp, in each step."""

    def run(steps, **options):
        params = [torch.ones(40000, dtype=torch.bfloat16, device=request.param) for _ in range(2)]
        optimizer = jg.optim.AdamW(params, 2**-11, betas=(0.0, 0.0), weight_decay=0.0, **options)
        for param in params:
            param.grad = torch.ones_like(param)
        with jg.strict() if request.param == "cuda" else contextlib.nullcontext():
            for _ in range(steps):
                optimizer.step()
        return torch.stack(params).double().cpu()

    return run


def test_stochastic_rounding_is_unbiased_and_repeatable(drift):
    values = drift(1, stochastic_rounding=True)
    assert values.unique().tolist() == [1 - 2**-8, 1]
    assert (values < 1).double().mean() == pytest.approx(1 / 8, abs=0.005)
    assert torch.corrcoef(torch.stack([*values, values[0].roll(1)])).triu(1).abs().max() < 0.025
    assert torch.equal(values, drift(1, stochastic_rounding=True))


def test_updates_below_one_ulp_add_up(drift):
    assert (drift(32) == 1).all()
    ulps = (1 - drift(32, stochastic_rounding=True)) * 2**8
    # Independent steps make this binomial.
    assert (ulps.mean().item(), ulps.var().item()) == pytest.approx((4, 3.5), rel=0.03)


@pytest.mark.gpu
def test_a_cuda_graph_follows_a_tensor_learning_rate_without_synchronising():
    ours, theirs = twins("cuda", SHAPES[:3] * 40)
    lr, graph = torch.tensor(0.1, device="cuda"), torch.cuda.CUDAGraph()
    optimizer, plain = jg.optim.AdamW(ours, lr, max_grad_norm=1e9), torch.optim.AdamW(theirs, 0.1)
    with jg.strict():
        train([optimizer, plain], 1)
        with torch.cuda.graph(graph):
            optimizer.step()
    for value in (0.05, 0.2):
        plain.param_groups[0]["lr"] = value
        lr.fill_(value)
        graph.replay()
        plain.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.gpu
@pytest.mark.large
def test_a_parameter_past_2_to_the_31():
    params = [torch.ones(size, dtype=torch.bfloat16, device="cuda") for size in (2**31 + 9, 5)]
    for param in params:
        param.grad = torch.ones_like(param)
    with jg.strict():
        jg.optim.AdamW(params, 0.25, weight_decay=0.0).step()
    assert [(param.min().item(), param.max().item()) for param in params] == [(0.75, 0.75)] * 2
