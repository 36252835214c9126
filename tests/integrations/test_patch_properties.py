"""Small modules, generated from the patterns that the patch rewrites, with aliases, in-place ops and hooks between.

Each must compute what it did, and show its hooks the same values in the same order. `--examples N` runs 25 N of them.
"""

import copy
import random
import runpy

import pytest
import torch
from support import DEVICE

import justgoal_kernels as jg
from justgoal_kernels.integrations.patch import recompute

MODULE = """
import torch
import torch.nn.functional as F
from torch import nn

def apply_rope(q, k, cos, sin):
    def turned(x):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
    return turned(q), turned(k)

def bump(x):
    return x.add_(1)

def hooked(x):
    x.register_hook(lambda grad: 2 * grad)
    return x

class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(8, 8, bias=False) for _ in range(3))

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))

class Generated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.other_norm, self.act, self.mlp = nn.RMSNorm(8), nn.RMSNorm(8), nn.SiLU(), Gated()
        self.first, self.second, self.third = (nn.Linear(8, 8, bias=False) for _ in range(3))
        self.relu, self.drop = nn.ReLU(inplace=True), nn.Dropout(0.3)

    def bump_kept(self):
        self.kept.data.add_(1)

    def forward(self, a, b, cos, sin):
        c = d = a * 2
        self.kept = b
{body}
        return a + b, c * d
"""
# In each, the capitals stand for variables, which may coincide. `?` marks where another statement may come between.
PATTERNS = [
    "W = X + Y ? Z = self.norm(W)",
    "W = X + Y ? Z = W ? W = self.mlp(self.norm(W)) ? W = Z + W",
    "W = X + Y ? Z = {use}(W) + self.norm(W)",
    "W = X ? X = self.norm(X) ? X = self.mlp(X) ? X = W + X",
    "W = self.first(X) ? Y = self.second(X) ? Z = self.third(X)",
    "W = {use}(self.first(X)) * self.second(X)",
    "W = self.act(X) * {use}(Y)",
    "W = self.norm(X) ? W = self.third(self.act(self.first(W)) * self.second(W))",
    "W = self.norm(X) ? Y = self.other_norm(Z) ? W, Y = apply_rope(W, Y, cos, sin)",
]
USES = ["bump", "hooked", "self.relu", "self.drop", "torch.sin"]
BETWEEN = ["X = Y", "X = X.view(X.shape)", "X = {use}(Y)", "{use}(X)", "X += 1", "self.kept = X", "self.bump_kept()"]
HOOKS = {
    "forward_hook": lambda module, args, output: output + torch.rand(()),
    "forward_pre_hook": lambda module, args: (args[0] * torch.rand(()),),
    "in place": lambda module, args, output: setattr(output, "data", 2 * output.data),
}


def generate(dice):
    def filled(text):
        text = text.format(use=dice.choice(USES))
        return text.translate(str.maketrans(dict(zip("WXYZ", dice.choices("abcd", k=4), strict=True))))

    lines = []
    for pattern in dice.sample(PATTERNS, 2):
        first, *rest = filled(pattern).split(" ? ")
        lines.append(first)
        for line in rest:
            lines += [filled(dice.choice(BETWEEN))] * (dice.random() < 0.3) + [line]
    return MODULE.format(body="\n".join(f"        {line}" for line in lines))


def outcome(model, gradients):
    """`.data` changes what a backward reads, and so leaves no gradient to compare with."""
    torch.manual_seed(1)
    leaves = [torch.randn(1, 2, 3, 8, device=DEVICE or "cpu", requires_grad=True) for _ in range(2)]
    angles, given = torch.randn(1, 3, 8, device=leaves[0].device), [leaf * 1 for leaf in leaves]
    outputs = model(*given, angles.cos(), angles.sin())
    total = sum((each * torch.randn_like(each)).sum() for each in outputs)
    wanted = [*leaves, *model.parameters()]
    return outputs, given, gradients and torch.autograd.grad(total, wanted, materialize_grads=True)


def check(seed, folder):
    """The ops that were swapped in, or none for a module that torch itself cannot differentiate."""
    dice = random.Random(seed)
    (path := folder / f"generated_{seed}.py").write_text(source := generate(dice))
    torch.manual_seed(seed)
    patched = copy.deepcopy(model := runpy.run_path(str(path))["Generated"]().to(DEVICE or "cpu"))
    report = jg.patch(patched)
    if dice.random() < 0.4:
        kind, child = dice.choice(list(HOOKS)), dice.choice(["norm", "act", "mlp", "mlp.up", "first", "second"])
        for each in (patched, model):
            register = "register_forward_hook" if kind == "in place" else f"register_{kind}"
            getattr(each.get_submodule(child), register)(HOOKS[kind])
    gradients = "self.bump_kept()" not in source
    try:
        expected = outcome(model, gradients)
    except RuntimeError as error:
        assert "inplace" in str(error) or "in-place" in str(error)
        expected = outcome(model, gradients := False)
    torch.testing.assert_close(outcome(patched, gradients), expected, rtol=2e-3, atol=2e-4, msg=lambda m: m + source)
    return {entry.what for entry in report.entries if entry.name == "" and not entry.reason}


def test_generated_modules_compute_what_they_did(example, tmp_path):
    ops = set().union(*(check(25 * example + index, tmp_path) for index in range(25)))
    assert len(ops) >= 4, "too few were rewritten to show anything"


@pytest.mark.kernels
def test_generated_modules_compute_what_they_did_on_the_kernels(example, tmp_path, monkeypatch):
    monkeypatch.setattr(recompute, "MIN_BYTES", 0)
    assert set().union(*(check(10**6 + 10 * example + index, tmp_path) for index in range(10)))
