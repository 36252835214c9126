"""Plain models that call torch's attention, cross-entropy and norms themselves."""

import copy

import pytest
import torch
import torch.nn.functional as F
from plain_models import CLASSES, GPT, Titan, batch, step
from torch.nn.attention import SDPBackend, sdpa_kernel

import justgoal_kernels as jg
from justgoal_kernels.integrations.patch.deferred import Deferred
from justgoal_kernels.runtime.dispatch.modes import observed

OPS = {GPT: ["attention", "layer_norm", "linear_cross_entropy"]}
OPS |= {Titan: ["rope", "attention", "rms_norm", "linear_cross_entropy"]}


def compared(patched, model, inputs=None):
    """The ops that the patched model ran, once its loss, gradients and logits have matched."""
    inputs, seen, found = inputs or batch(), [], []
    for each in (patched, model):
        torch.manual_seed(1)
        with observed(lambda op, args: seen.append(op.name)):
            found.append(step(each, inputs))
        found[-1]["logits"] = each(*inputs)[0].detach() + 0
    torch.testing.assert_close(*found)
    return seen


def pair(cls):
    report = jg.patch(patched := copy.deepcopy(model := cls()))
    return patched, model, report


@pytest.mark.parametrize("cls", OPS)
def test_every_part_runs_and_matches(cls):
    patched, model, report = pair(cls)
    assert compared(patched, model) == OPS[cls] and not report.left
    logits, _ = patched(*batch())
    assert isinstance(logits, Deferred) and not logits.is_made
    ours, theirs = (each(batch()[0])[0] for each in (patched, model))
    assert type(ours) is torch.Tensor
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("cls", OPS)
def test_a_second_loss_on_the_logits_counts(cls):
    found = []
    for each in pair(cls)[:2]:
        logits, loss = each(*batch())
        found.append(torch.autograd.grad(loss + logits.square().mean(), list(each.parameters())))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("cls", OPS)
@pytest.mark.parametrize("autocast", [False, True])
def test_results_keep_their_dtypes(cls, autocast):
    with torch.autocast("cpu", enabled=autocast):
        found = [(each if autocast else each.bfloat16())(*batch()) for each in pair(cls)[:2]]
    torch.testing.assert_close(*found, rtol=0.03, atol=0.03)


def test_the_model_compiles_to_one_graph():
    (patched, model, _), graphs = pair(Titan), []
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    torch.testing.assert_close(step(patched, batch()), step(model, batch()))
    assert len(graphs) == 1 and all(f"justgoal.{op}" in graphs[0].code for op in OPS[Titan])


def test_dropout_and_a_chosen_back_end_stay_with_torch():
    patched, model, report = pair(GPT)
    with sdpa_kernel(SDPBackend.MATH):
        assert "attention" not in compared(patched, model) and "sdpa_kernel" in report.bypassed[0].reason
    patched.attention.dropout = model.attention.dropout = 0.5
    assert "attention" not in compared(patched, model) and "dropout" in report.bypassed[0].reason


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(
    ("name", "op"),
    [("scaled_dot_product_attention", "attention"), ("cross_entropy", "linear_cross_entropy"), ("layer_norm",) * 2],
)
def test_a_replaced_function_of_torch_runs(name, op, before, monkeypatch):
    own, models = getattr(F, name), None if before else pair(GPT)
    monkeypatch.setattr(F, name, lambda *args, **options: 2 * own(*args, **options))
    patched, model, report = models or pair(GPT)
    assert compared(patched, model) == [each for each in OPS[GPT] if each != op]
    assert f"another library has replaced {name}" in str(report)


class OuterAttention(torch.nn.Sequential):
    pass


def test_a_module_around_an_attention_that_is_swapped_is_not_listed_as_left():
    report = jg.patch(torch.nn.Sequential(OuterAttention(GPT().attention), OuterAttention()))
    assert report.swapped == {"attention": ["0.0"]} and [entry.name for entry in report.left] == ["1"]


class Changed(GPT):
    def forward(self, tokens, targets):
        alias = x = self.hidden(tokens).detach().add(self.attention.qkv.bias.sum())
        logits = self.lm_head(x)
        loss = F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)
        self.log(alias)
        return logits, loss

    def log(self, x):
        pass


class Scaled(GPT):
    def forward(self, tokens, targets):
        logits = self.lm_head(self.hidden(tokens))
        logits = logits.tanh()
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


class Regrouped(GPT):
    def forward(self, tokens, targets):
        logits = self.lm_head(self.hidden(tokens))
        return logits, F.cross_entropy(logits.view(-1, 8192), targets[0], ignore_index=-1)


class Weighted(GPT):
    def __init__(self):
        super().__init__()
        self.weights = torch.rand(CLASSES)

    def forward(self, tokens, targets):
        logits = self.lm_head(self.hidden(tokens))
        return logits, F.cross_entropy(logits.flatten(0, -2), targets.view(-1), self.weights, ignore_index=-1)


@pytest.mark.parametrize("cls", [Changed, Scaled, Regrouped, Weighted])
def test_a_head_that_is_used_in_another_way_makes_its_logits(cls):
    patched, model, report = pair(cls)
    assert "linear_cross_entropy" not in compared(patched, model)
    assert [entry.what for entry in report.left] == ["head"]


@pytest.mark.gpu
@pytest.mark.parametrize("cls", OPS)
def test_bfloat16_on_the_kernels_is_as_close_to_float32_as_unpatched(cls):
    from families import assert_as_close

    def steps(model):
        found = [step(model, batch(256, "cuda", seed)) for seed in range(32)]
        return {name: torch.cat([each[name].flatten() for each in found]) for name in found[0]}

    jg.patch(patched := copy.deepcopy(model := cls(256).to("cuda", torch.bfloat16)))
    unpatched, truth = steps(model), steps(copy.deepcopy(model).float())
    with jg.strict():
        assert_as_close(steps(patched), unpatched, truth, cls.__name__)
