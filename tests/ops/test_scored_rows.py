"""`linear_cross_entropy` makes no logits for ignored tokens, wherever it can count them."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, assert_same_function, each_route, leaf, naive_loss, weight
from torch.fx.experimental.proxy_tensor import make_fx

import justgoal_kernels as jg
from justgoal_kernels.ops.losses import scored
from justgoal_kernels.runtime.dispatch.modes import observed


@pytest.fixture(autouse=True)
def any_head_is_large(monkeypatch):
    monkeypatch.setattr(scored, "LEAST_WORK", 0)


def operands(device="cpu", dtype=torch.float64, kept=5, ignore_index=-100):
    target = torch.full((300,), ignore_index).index_put_((torch.randperm(300)[:kept],), torch.randint(2, 40, (kept,)))
    tensors = leaf(2, 150, 16, device=device, dtype=dtype), weight(40, 16, device=device, dtype=dtype)
    return *tensors, target.view(2, 150).to(device)


def rows_computed(function):
    seen = []
    with observed(lambda op, args: seen.append(args.target.numel())):
        function()
    return seen


@each_route
@pytest.mark.parametrize("options", [{}, {"reduction": "none", "ignore_index": 1, "label_smoothing": 0.1}], ids=str)
def test_only_scored_rows_reach_the_head(route, options):
    x, w, target = operands(*route, ignore_index=options.get("ignore_index", -100))
    ours = route.run(lambda x, w: jg.linear_cross_entropy(x, w, target, **options))

    def naive(x, w):
        loss = naive_loss(F.linear(x, w).flatten(0, 1), target.flatten(), **options)
        return loss.view(target.shape) if loss.ndim else loss

    assert rows_computed(lambda: assert_same_function(ours, naive, x, w)) == [128 if x.is_cuda else 5]


@each_route
def test_with_no_scored_row_the_mean_is_nan_and_the_gradients_are_zero(route):
    x, w, target = operands(*route, kept=0)
    loss = route.run(jg.linear_cross_entropy)(x, w, target)
    assert loss.isnan() and not any(grad.any() for grad in torch.autograd.grad(loss, (x, w)))


def test_what_ignored_rows_hold_is_not_read():
    x, w, target = operands()
    poisoned = x.masked_fill((target == -100)[..., None], torch.nan)
    found, expected = (torch.autograd.grad(jg.linear_cross_entropy(each, w, target), w)[0] for each in (poisoned, x))
    assert torch.equal(found, expected)


@pytest.mark.parametrize(("kept", "options"), [(290, {}), (5, {"skip_ignored": False})])
def test_all_rows_stay_if_few_are_ignored_or_on_request(kept, options):
    x, w, target = operands(kept=kept)
    assert rows_computed(lambda: jg.linear_cross_entropy(x, w, target, **options)) == [300]


@pytest.mark.parametrize("tracer", ["compile", "make_fx"])
def test_a_graph_serves_other_labels(tracer):
    def loss(x, w, target):
        return jg.linear_cross_entropy(x, w, target)

    first, second = operands(), operands(kept=70)
    graph = make_fx(loss)(*first) if tracer == "make_fx" else torch.compile(loss, fullgraph=True, backend="eager")
    for each in (first, second):
        assert_near(graph(*each), loss(*each))


@pytest.mark.gpu
def test_a_captured_call_serves_other_labels():
    (x, w, target), other = (operands("cuda", torch.bfloat16, kept) for kept in (5, 200))

    def step():
        loss = jg.linear_cross_entropy(x, w, target)
        return loss.detach(), *torch.autograd.grad(loss, (x, w))

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    target.copy_(other[2])
    graph.replay()
    for found, expected in zip(captured, step(), strict=True):
        assert_near(found, expected, dtype=torch.bfloat16)
