"""The autograd nodes that a patched model builds around the kernels: what they keep, and the gradients they give."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, HALF, assert_near, leaf
from torch import nn
from torch.utils.checkpoint import checkpoint

import justgoal_kernels as jg
from justgoal_kernels.integrations.patch import recompute
from justgoal_kernels.runtime.dispatch.modes import observed

pytestmark = pytest.mark.kernels


class Layer(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.norm, self.gate, self.up, self.down = nn.RMSNorm(16), *(nn.Linear(16, 16, bias) for _ in range(3))
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        residual = x
        x = self.norm(x)
        x = self.down(F.silu(self.gate(x)) * self.up(x))
        return residual + x


class InPlace(Layer):
    def forward(self, x):
        residual = x
        x = self.norm(x)
        residual += x.detach()
        return residual + x.detach()


class Gated(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(16, 16, bias) for _ in range(3))

    def forward(self, x, mask=None):
        x = apply_mask(x, mask)
        return self.down(F.silu(self.gate(x)) * self.up(x))


def apply_mask(x, mask):
    if mask is not None:
        x = (x * mask).to(x.dtype)
    return x


class Nested(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.norm, self.mlp = nn.RMSNorm(16), Gated(bias)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Branching(Nested):
    def forward(self, x):
        residual = x
        x = self.norm(x)
        if x.ndim == 2:
            x = self.mlp(x=x)
        return residual + x


class Scaling(Nested):
    def forward(self, x):
        h = self.norm(x)
        h.data.mul_(3)
        return x + self.mlp(h)


class ScalingChild(Gated):
    def forward(self, x):
        x.data.mul_(3)
        return self.down(F.silu(self.gate(x)) * self.up(x))


class ScaledInside(Nested):
    def __init__(self, bias):
        super().__init__(bias)
        self.mlp = ScalingChild(bias)


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(recompute, "MIN_BYTES", 0)


@pytest.fixture(params=["with biases", "as one node"])
def pair(request):
    def make(cls=Layer, **options):
        model = cls(request.param == "with biases").to(DEVICE)
        jg.patch(patched := copy.deepcopy(model), **options)
        return patched, model

    return make


def assert_same_gradients(models, loss):
    x, results = torch.randn(3, 16, device=DEVICE, requires_grad=True), []
    for each in models:
        leaves = [x, *(p for p in each.parameters() if p.requires_grad)]
        results.append(torch.autograd.grad(loss(each, x), leaves, materialize_grads=True))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def penalty(model, x):
    grads = torch.autograd.grad(model(x).sin().sum(), (x, *model.parameters()), create_graph=True)
    return sum(grad.square().sum() for grad in grads)


def twice(model, x):
    torch.autograd.grad(loss := model(x).sin().sum(), x, retain_graph=True)
    return loss


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, x: model(model(x)).sin().sum() + x.cos().sum(),
        lambda model, x: checkpoint(model, x, use_reentrant=False).sin().sum(),
        penalty,
        twice,
    ],
)
def test_gradients_are_those_of_the_unpatched_layer(pair, loss):
    with jg.strict():
        assert_same_gradients(pair(), loss)


@pytest.mark.parametrize("frozen", ["norm", "up", "down"])
def test_any_part_may_be_frozen(pair, frozen):
    models = pair()
    for each in models:
        each.get_submodule(frozen).requires_grad_(False)
    assert_same_gradients(models, lambda model, x: model(x).sin().sum())


def test_an_mlp_with_no_bias_is_one_node():
    jg.patch(model := Layer(False).to(DEVICE))
    output = model(torch.randn(3, 16, device=DEVICE, requires_grad=True))
    node = output.grad_fn.next_functions[1][0]
    assert [type(each).__name__ for each, _ in node.next_functions] == ["DirectBackward", *["AccumulateGrad"] * 3]


def test_the_residual_shares_the_norms_node_unless_it_is_changed_in_place(pair):
    node = pair()[0](torch.randn(3, 16, device=DEVICE, requires_grad=True)).grad_fn.next_functions[0][0]
    assert type(node).__name__ == "DirectBackward"
    assert_same_gradients(pair(InPlace), lambda model, x: model(y := x * 2).sum() + y.sin().sum())


def saved_storages(output):
    """Of the tensors that a backward pass from here would read."""
    found, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        pending += [each for each, _ in node.next_functions if each is not None]
        saved = [*getattr(node, "saved_tensors", ()), *(getattr(node, n) for n in dir(node) if n.startswith("_saved_"))]
        found |= {each.untyped_storage().data_ptr() for each in saved if isinstance(each, torch.Tensor)}
    return found


@pytest.mark.parametrize("cls", [Layer, Nested, Branching])
@pytest.mark.parametrize(("skip", "hooked", "kept"), [((), False, 0), (["recompute"], False, 2), ((), True, 1)])
def test_linear_layers_keep_no_input_that_can_be_made_again(pair, cls, skip, hooked, kept):
    """FSDP hooks the result of a norm whose weight it frees, so that one must stay."""
    x, counts = torch.randn(3, 16, device=DEVICE, requires_grad=True), []
    for model in (pair(cls)[0], pair(cls, skip=["recompute"])[0], pair(cls, skip=skip)[0]):
        if hooked and len(counts) == 2:
            model.norm.register_forward_hook(lambda module, args, output: None)
        counts.append(len(saved_storages(model(x))))
    assert (counts[1] - counts[0], counts[2] - counts[0]) == (2, kept)


def _set_data(module, args, output):
    output.data = 3 * output.data


def _scale_input(module, args, kwargs):
    (*args, *kwargs.values())[0].data.mul_(3)


@pytest.mark.parametrize(
    ("cls", "change"),
    [
        *((cls, lambda model: model.norm.register_forward_hook(_set_data)) for cls in (Layer, Nested, Branching)),
        (Branching, lambda model: model.mlp.register_forward_pre_hook(_scale_input, with_kwargs=True)),
        (Scaling, None),
        (ScaledInside, None),
    ],
)
def test_an_input_that_changed_behind_autograds_back_is_not_recomputed(pair, cls, change):
    models = pair(cls)
    for each in models if change else ():
        change(each)
    assert_same_gradients(models, lambda model, x: model(x).sin().sum())


@pytest.mark.parametrize("skip", [(), ["recompute"]])
def test_an_mlp_runs_on_gated_mlp_where_that_has_a_kernel(skip):
    model, x, ran = Layer(False).to(DEVICE, HALF), leaf(5, 16), []
    jg.patch(patched := copy.deepcopy(model), skip=skip)
    with jg.strict(), observed(lambda op, _: ran.append(op.name)):
        found = torch.autograd.grad(patched(x).square().sum(), [x, *patched.parameters()])
    expected = torch.autograd.grad(model.double()(x.double()).square().sum(), [x, *model.parameters()])
    assert "gated_mlp" in ran and "glu" not in ran
    for value, truth in zip(found, expected, strict=True):
        assert_near(value, truth.double(), ulps=4)
