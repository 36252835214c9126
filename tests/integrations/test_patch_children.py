"""An edited forward reads its children directly, and multiplies by a lone linear layer without calling it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import justgoal_kernels as jg


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.out = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        a = self.first(x)
        b = self.second(x)
        return self.out(a * b)


class Hiding(Block):
    def __init__(self):
        nn.Module.__init__(self)
        self._modules.update({name: nn.Linear(8, 8) for name in ("first", "second", "out")})

    @property
    def out(self):
        return F.relu


def assert_same(model, patched):
    x = torch.randn(3, 8, requires_grad=True)
    outputs = [each(x) for each in (patched, model)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in outputs))


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.out.register_forward_hook(lambda module, args, result: 2 * result),
        lambda block: setattr(block.out, "forward", torch.tanh),
        lambda block: setattr(block, "out", nn.Tanh()),
        lambda block: (delattr(block, "out"), setattr(block, "out", torch.tanh)),
    ],
    ids=["a hook", "another forward", "another module", "no module"],
)
def test_a_lone_layer_that_changes_after_the_patch_is_called(change):
    model = Block()
    patched = copy.deepcopy(model)
    jg.patch(patched)
    assert_same(model, patched)
    patched.out._call_impl = None  # so that a call of the module would fail
    assert_same(model, patched)
    del patched.out._call_impl
    for each in (model, patched):
        change(each)
    assert_same(model, patched)


def test_a_child_that_its_class_hides_is_not_read():
    model = Hiding()
    patched = copy.deepcopy(model)
    assert "linears" in jg.patch(patched).swapped
    assert_same(model, patched)
