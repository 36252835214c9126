"""float32 weights under autocast: the fused nodes run, and each weight is cast afresh, once in a step."""

import collections
import copy

import pytest
import torch
from families import assert_as_close, assert_same_step, batch, batches, build, step, steps
from support import DEVICE, HALF
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import justgoal_kernels as jg
from justgoal_kernels.runtime.dispatch.modes import observed

ON = DEVICE or "cpu"
NARROW = torch.bfloat16


def under_autocast(model, dtype=NARROW):
    model.forward = torch.autocast(ON, dtype)(model.forward)
    return model


class Casts(TorchDispatchMode):
    """Of the weights of a model's linear layers: how often each is cast, and which still have a copy."""

    def __init__(self, model):
        super().__init__()
        self.names = {m.weight.data_ptr(): name for name, m in model.named_modules() if isinstance(m, nn.Linear)}
        self.counts, self.copies = collections.Counter(), []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten._to_copy.default and (name := self.names.get(args[0].data_ptr())):
            self.counts[name] += 1
            self.copies.append((name, StorageWeakRef(result.untyped_storage())))
        return result

    def kept(self):
        return {name for name, storage in self.copies if not storage.expired()}


@pytest.mark.parametrize("checkpointed", [False, True])
def test_each_weight_is_cast_once_in_a_step_and_no_copy_outlives_it(checkpointed):
    model, inputs = build("qwen3", "sdpa", attention_bias=True).to(ON), batch("right", device=ON)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    report = jg.patch(patched := copy.deepcopy(model))
    expected = step(under_autocast(model), inputs)
    under_autocast(patched)(**inputs)
    with Casts(patched) as casts:
        (loss := patched(**inputs).loss).backward()
    assert casts.counts == dict.fromkeys(casts.names.values(), 1) and len(casts.counts) == 15
    assert loss.grad_fn is not None and not casts.kept()
    assert len(report.swapped["linears"]) == 4 and report.swapped["padding"]
    assert_same_step(step(patched, inputs), expected, 0.05)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(16, 16, bias=False) for _ in range(3))

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def cells():
    torch.manual_seed(0)
    jg.patch(patched := copy.deepcopy(model := Cell().to(ON)))
    return patched, model, torch.randn(8, 16, device=ON, requires_grad=True)


def gradients(model, loss, **options):
    return dict(enumerate(torch.autograd.grad(loss, list(model.parameters()), **options)))


@pytest.mark.parametrize("call", [lambda model, x: model(x), lambda *args: checkpoint(*args, use_reentrant=False)])
@pytest.mark.parametrize("seen_by_autograd", [False, True])
def test_a_forward_never_gets_the_copy_of_an_earlier_one(call, seen_by_autograd):
    *models, x = cells()
    found = []
    for model in map(under_autocast, models):
        earlier = call(model, x)
        for weight in model.parameters():
            (weight.detach() if seen_by_autograd else weight.data).mul_(-2)
        loss = call(model, x).float().square().sum()
        found += [gradients(model, loss, retain_graph=True), gradients(model, loss)]
        assert earlier.grad_fn is not None
    for each in found[:2]:
        assert_same_step(each, found[-1], 0.03)


def test_an_optimizer_may_step_inside_autocast():
    patched, _, x = cells()
    with torch.autocast(ON, NARROW):
        first = patched(x)
        first.sum().backward()
        patched.down.weight.data.mul_(2)
        assert torch.equal(patched(x), 2 * first)


def test_a_weight_that_is_used_many_times_is_not_copied_for_each():
    patched, _, x = cells()
    with torch.autocast(ON, NARROW), Casts(patched) as casts:
        for _ in range(5):
            x = patched(x)
    assert casts.counts == {"gate": 2, "up": 2, "down": 2}


def test_a_checkpoint_keeps_no_copy_of_a_frozen_weight_and_none_once_its_graph_is_gone():
    patched, _, x = cells()
    under_autocast(patched).up.requires_grad_(False)
    with Casts(patched) as casts:
        output = checkpoint(patched, x, use_reentrant=False)
    assert casts.kept() == {"gate", "down"}
    del output
    assert not casts.kept()


@pytest.mark.kernels
def test_an_mlp_runs_on_gated_mlp_and_has_second_derivatives():
    (*models, x), ran, found = cells(), [], []
    for model in models:
        with observed(lambda op, args: ran.append((op.name, args[0].dtype))):
            output = under_autocast(model, HALF)(x)
        (grad,) = torch.autograd.grad(output.float().square().sum(), x, create_graph=True)
        found.append(gradients(model, grad.square().sum()))
    assert ran[0] == ("gated_mlp", HALF) and {each.dtype for each in found[0].values()} == {torch.float32}
    assert_same_step(*found, 8 * torch.finfo(HALF).eps)


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointed", [False, True])
def test_bfloat16_is_as_close_to_float32_as_unpatched_in_no_more_memory(checkpointed):
    model, inputs = build("qwen3", "sdpa", width=256).cuda(), batches(24, "right", 384, "cuda")
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    jg.patch(patched := copy.deepcopy(model))
    truth, found, peaks, ran = steps(model, inputs), [], [], set()
    for each in map(under_autocast, (patched, model)):
        with observed(lambda op, _: ran.add(op.name)):
            found.append(steps(each, inputs))
        each.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(each, inputs[0])
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert {"gated_mlp", "qk_norm_rope", "attention"} <= ran
    assert_as_close(*found, truth)
    assert peaks[0] <= peaks[1]
