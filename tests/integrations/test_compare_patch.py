"""`jg.compare`."""

import copy

import pytest
import torch
from families import batch, build, ops_of, step
from support import DEVICE, HALF
from torch import nn

import justgoal_kernels as jg
from justgoal_kernels.integrations.patch.fastpaths import norms


def test_it_gives_the_losses_the_gradients_difference_and_every_call():
    model = build("llama", attention_dropout=0.2)
    result = jg.compare(model, batch("left"), steps=1, skip=["rotary"])
    assert result.patched.loss == pytest.approx(result.unpatched.loss, rel=1e-5)
    assert result.difference.error < 1e-4 and 0 < result.rounding.error < 1e-4
    counts = {call.op: count for call, count in result.calls.items() if call.forward is None and call.reason}
    assert counts == {"rms_norm": 3, "add_rms_norm": 2, "glu": 2, "linear_cross_entropy": 1}
    assert "no kernel ran" in str(result) and "no kernel takes its dropout" in str(result)


def test_a_wrong_gradient_stands_out_from_rounding(monkeypatch):
    def wrong(x, shape, weight, eps, **options):
        return jg.rms_norm(x, shape, 2 * weight - weight.detach(), eps, **options)

    model = nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8))
    monkeypatch.setattr(norms, "rms_norm", wrong)
    result = jg.compare(model, {"input": torch.randn(4, 8)}, loss=lambda output: output.sin().sum(), steps=1)
    assert result.difference == ("1.weight", pytest.approx(1, abs=0.01)) and result.rounding.error < 1e-4


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("patched", [False, True])
def test_the_model_is_left_as_it_was(patched, fails):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.RMSNorm(8), nn.LayerNorm(8)).eval()
    report = jg.patch(model[3]) if patched else None
    inputs = {"input": torch.randn(4, 8)}
    model[0].weight.grad = gradient = torch.ones(8, 8)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    if fails:
        with pytest.raises(ValueError, match="returned no loss"):
            jg.compare(model, inputs)
    else:
        jg.compare(model, inputs, loss=lambda output: output.sin().sum(), steps=1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].weight.grad is gradient and gradient.eq(1).all() and model[0].bias.grad is None
    assert torch.equal(random, torch.get_rng_state()) and not any(each.training for each in model.modules())
    assert ops_of(model, inputs) == ["rms_norm"] * patched and (not patched or report.swapped == {"rms_norm": [""]})


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"batch": [1]}, TypeError, "batch must map"),
        ({"steps": 0}, ValueError, "steps must be"),
        ({"skip": ["norm"]}, ValueError, "skip takes"),
        ({"batch": {"input_ids": torch.ones(1, 4, dtype=torch.long)}}, ValueError, "put labels in batch"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        jg.compare(build("llama", num_hidden_layers=0), **{"batch": batch()} | arguments)


@pytest.mark.kernels
def test_it_names_the_kernels_that_ran():
    model, inputs = build("llama", num_hidden_layers=0).to(DEVICE, HALF), batch(length=4, device=DEVICE)
    with jg.strict():
        result = jg.compare(model, inputs, steps=1)
    assert {call.op for call in result.calls if call.forward and call.backward} == {"rms_norm", "linear_cross_entropy"}
    assert result.unpatched.loss == step(model, inputs)["loss"] and f"{result.speedup:.2f}x" in str(result)
    assert result.difference.error < 5 * result.rounding.error and (result.patched.peak_bytes is None) == (
        DEVICE == "cpu"
    )
