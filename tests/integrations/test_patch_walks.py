"""A patched module's own `train` and `named_modules` do what torch's do."""

import copy
from unittest import mock

import pytest
import torch
from families import build
from torch import nn

import justgoal_kernels as jg


class Frozen(nn.Identity):
    def train(self, mode=True):
        return super().train(False)


class Hiding(nn.Sequential):
    def named_modules(self, memo=None, prefix="", remove_duplicate=True):
        yield f"{prefix} alone", self


def odd_models():
    """Patched and not, with a shared module, an empty place, and modules that list themselves in their own ways."""
    plain = build("llama", width=32)
    first, second = plain.model.layers
    second.mlp.again, second.mlp.hiding = first.mlp, Hiding(nn.Linear(2, 2))
    first.add_module("empty", None)
    jg.patch(patched := copy.deepcopy(plain))
    for model in (patched, plain):
        model.model.layers[0].self_attn.named_modules = lambda *args: iter(())
    assert type(patched).named_modules is not nn.Module.named_modules
    return patched, plain


def names(pairs):
    return [(name, type(each).__name__) for name, each in pairs]


@pytest.mark.parametrize("options", [{}, {"prefix": "top"}, {"remove_duplicate": False}])
def test_the_same_modules_and_parameters_in_the_same_order(options):
    patched, plain = odd_models()
    assert names(patched.named_modules(**options)) == names(plain.named_modules(**options))
    assert names(patched.named_parameters(**options)) == names(plain.named_parameters(**options))


def test_a_memo_is_read_and_filled():
    found = []
    for model in odd_models():
        memo = {model.model.layers[0].mlp}
        found.append((names(model.named_modules(memo)), len(memo), list(model.named_modules(memo))))
    assert found[0] == found[1]


def test_modules_may_be_replaced_on_the_way():
    def visited(model):
        for name, module in model.named_modules():
            if hasattr(module, "up_proj"):
                module.up_proj = nn.Sequential(nn.Identity())
            yield name, module

    patched, plain = (names(visited(model)) for model in odd_models())
    assert patched == plain and ("model.layers.0.mlp.up_proj.0", "Identity") in patched


def test_a_replacement_of_torchs_method_is_followed():
    patched, _ = odd_models()
    with mock.patch.object(nn.Module, "named_modules", lambda self, *args: iter([("only", self)])):
        assert list(patched.named_modules()) == [("only", patched)]


def test_compiled_code_reads_the_parameters_with_no_graph_break():
    jg.patch(model := build("llama", width=32))
    mlp = model.model.layers[0].mlp
    total = torch.compile(lambda: sum(each.sum() for each in mlp.parameters()), backend="eager", fullgraph=True)
    torch.testing.assert_close(total(), sum(each.sum() for each in mlp.parameters()))


def test_a_mode_reaches_every_module_although_most_calls_of_train_set_nothing():
    jg.patch(model := build("llama", width=32))
    (first, second), sets = model.model.layers, []
    first.mlp.up_proj.eval()
    second.mlp.frozen = Frozen()
    assert [name for name, each in model.train().named_modules() if not each.training] == ["model.layers.1.mlp.frozen"]
    with mock.patch.object(nn.Module, "__setattr__", lambda *args: sets.append(args)):
        assert first.train() is first and not sets
    assert not any(each.training for each in model.eval().modules())
    with pytest.raises(ValueError, match="boolean"):
        first.train(0)
