"""Each way of writing a rotary embedding that the patch knows, and near misses that it must leave alone."""

import copy
import inspect

import pytest
import torch
from torch import nn

import justgoal_kernels as jg
from justgoal_kernels.runtime.dispatch.modes import observed

B, S, H, D = 3, 7, 4, 8


def halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def as_complex(x):
    return torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))


def tokens_first(q, k, cos, sin):
    return tuple(x * cos.unsqueeze(-2) + halves(x) * sin.unsqueeze(-2) for x in (q, k))


def first_half(q, k, cos, sin):
    cos, sin = (each[:, None, :, : each.shape[-1] // 2].repeat_interleave(2, -1) for each in (cos, sin))
    return tuple(x * cos + neighbours(x) * sin for x in (q, k))


def unzipping(q, k, cos, sin):
    q, k = (torch.cat([x[..., ::2], x[..., 1::2]], -1) for x in (q, k))
    return tuple(x * cos[:, None] + halves(x) * sin[:, None] for x in (q, k))


def trailing(x, cos, sin):
    kept, x = x.split([x.shape[-1] - cos.shape[-1], cos.shape[-1]], -1)
    return torch.cat([kept, x * cos[:, None] + halves(x) * sin[:, None]], -1)


def sin_first(x, sin, cos):
    return x * cos[:, :, None].repeat_interleave(2, -1) + neighbours(x) * sin[:, :, None].repeat_interleave(2, -1)


def long_complex(q, k, turns):
    return tuple(torch.view_as_real(as_complex(x) * turns[: x.shape[1], None]).flatten(3).type_as(x) for x in (q, k))


def with_an_axis_for_heads(q, k, turns):
    return tuple(torch.view_as_real(as_complex(x) * turns).flatten(3) for x in (q, k))


def last_positions(q, k, turns):
    return long_complex(q, k, turns[-q.shape[1] :])


def at_positions(q, k, turns, positions):
    return long_complex(q, k, turns if positions is None else turns[positions])


def backwards(q, k, turns):
    return long_complex(q, k, turns.conj())


def only_queries(q, k, cos, sin):
    return tokens_first(q, k, cos, sin)[0], k + 0


def rotary(*operands):
    """Each test puts a function in its place."""


class Three(nn.Module):
    def forward(self, a, b, c):
        return rotary(a, b, c)


class Four(nn.Module):
    def forward(self, a, b, c, d):
        return rotary(a, b, c, d)


def draw(*shapes):
    """A shape in a list is that of a complex tensor."""
    return [each and torch.randn(each, dtype=torch.complex64 if type(each) is list else None) for each in shapes]


HEADS_FIRST, TOKENS_FIRST, TABLE = (B, H, S, D), (B, S, H, D), (B, S, D)
CASES = {
    "a vision tower's": (tokens_first, [(S, H, D), (S, H, D), (S, D), (S, D)], True),
    "the same with a batch": (tokens_first, [TOKENS_FIRST, (B, S, 2, D), TABLE, TABLE], True),
    "as many heads as tokens": (tokens_first, [(B, H, H, D), (B, H, H, D), (1, H, D), (1, H, D)], True),
    "half of each table": (first_half, [HEADS_FIRST, HEADS_FIRST, TABLE, TABLE], True),
    "pairs in, halves out": (unzipping, [HEADS_FIRST, (B, 1, S, D), TABLE, TABLE], True),
    "the last channels": (trailing, [HEADS_FIRST, (B, S, 4), (B, S, 4)], True),
    "sin first": (sin_first, [TOKENS_FIRST, (B, S, 4), (B, S, 4)], True),
    "a long complex table": (long_complex, [TOKENS_FIRST, TOKENS_FIRST, [20, 4]], True),
    "an axis for the heads": (with_an_axis_for_heads, [TOKENS_FIRST, TOKENS_FIRST, [S, 1, 4]], True),
    "an angle for each head": (with_an_axis_for_heads, [(B, S, B, D), (B, S, B, D), [S, B, 4]], False),
    "no positions": (at_positions, [TOKENS_FIRST, TOKENS_FIRST, [20, 4], None], True),
    "the end of a long table": (last_positions, [TOKENS_FIRST, TOKENS_FIRST, [20, 4]], False),
    "one angle for all channels": (long_complex, [TOKENS_FIRST, TOKENS_FIRST, [S, 1]], False),
    "the other way round": (backwards, [TOKENS_FIRST, TOKENS_FIRST, [S, 4]], False),
    "keys that do not turn": (only_queries, [TOKENS_FIRST, TOKENS_FIRST, TABLE, TABLE], False),
}


def outcome(module, operands, heads):
    operands = [x.clone().requires_grad_() for x in operands[:heads]] + operands[heads:]
    results = module(*operands)
    results = results if heads == 2 else [results]
    return results, torch.autograd.grad(sum(each.sin().sum() for each in results), operands[:heads])


def check(function, operands, runs, monkeypatch):
    monkeypatch.setitem(globals(), "rotary", function)
    model, seen = (Three if len(operands) == 3 else Four)(), []
    heads = 2 if "k" in inspect.signature(function).parameters else 1
    report = jg.patch(nn.Sequential(patched := copy.deepcopy(model), nn.RMSNorm(1)))
    with observed(lambda op, args: seen.append(op.name)):
        torch.testing.assert_close(outcome(patched, operands, heads), outcome(model, operands, heads))
    assert seen == ["rope"] * runs
    assert ("rope" in report.swapped, [entry.what for entry in report.left]) == (runs, [] if runs else ["rotary"])


@pytest.mark.parametrize("case", CASES)
def test_a_rotation_is_known_by_what_it_computes(case, monkeypatch):
    function, shapes, runs = CASES[case]
    check(function, draw(*shapes), runs, monkeypatch)


def test_an_operand_that_the_probe_left_out_sends_the_call_to_the_function(monkeypatch):
    check(at_positions, [*draw(TOKENS_FIRST, TOKENS_FIRST, [20, 4]), torch.randperm(S)], False, monkeypatch)


def test_angles_that_are_learned_stay_with_the_function(monkeypatch):
    q, k, turns = draw(TOKENS_FIRST, TOKENS_FIRST, [S, 4])
    check(long_complex, [q, k, turns.requires_grad_()], False, monkeypatch)


def test_a_conjugated_view_of_a_table_is_read_as_such(monkeypatch):
    q, k, turns = draw(TOKENS_FIRST, TOKENS_FIRST, [S, 4])
    check(long_complex, [q, k, turns.conj()], True, monkeypatch)


def rope_of_one(x, cos, sin, axis=1):
    return x * cos.unsqueeze(axis) + halves(x) * sin.unsqueeze(axis)


class OneAtATime(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(D, 1e-5)
        nn.init.normal_(self.norm.weight)

    def forward(self, x, cos, sin):
        q = self.norm(x)
        q = rope_of_one(q, cos, sin, axis=2)
        return q + rope_of_one(x, sin=sin, cos=cos)


def test_each_call_of_a_function_has_its_own_form():
    """The heads are as many as the tokens, so that only the constant tells the calls apart."""
    jg.patch(patched := copy.deepcopy(model := OneAtATime()))
    operands, seen = draw((B, H, H, D), (B, H, D), (B, H, D)), []
    with observed(lambda op, args: seen.append(op.name)):
        torch.testing.assert_close(outcome(patched, operands, 1), outcome(model, operands, 1))
    assert seen == ["qk_norm_rope", "rope"]
    torch.testing.assert_close(*(torch.autograd.grad(m(*operands).sum(), m.norm.weight) for m in (patched, model)))
