"""`jg.patch` on plain modules: what it recognises, what it leaves alone, and that it leaves no trace."""

import copy
import itertools
import pickle
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import justgoal_kernels as jg


class Norm(nn.Module):
    def __init__(self, formula="rms"):
        super().__init__()
        self.scale, self.eps, self.formula = nn.Parameter(torch.randn(16)), 1e-5, formula

    def forward(self, x):
        square = x.square().mean(-1, keepdim=True)
        plain = x * (square + self.eps).rsqrt()
        return {
            "rms": lambda: plain * self.scale,
            "offset": lambda: plain * (1 + self.scale),
            "centred": lambda: F.layer_norm(x, (16,), self.scale, eps=self.eps),
            "eps outside": lambda: x / (square.sqrt() + self.eps) * self.scale,
            "clamped input": lambda: F.rms_norm(x.clamp(-500, 500), (16,), self.scale, self.eps),
            "dropout": lambda: F.dropout(plain * self.scale, 0.5, self.training),
            "two axes": lambda: F.rms_norm(x, x.shape[-2:], eps=self.eps) * self.scale,
        }[self.formula]()


class ClippedGELU(nn.Module):
    def forward(self, x):
        return F.gelu(x).clamp(max=10)


class MLP(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.gate, self.up, self.activation = nn.Linear(16, 16), nn.Linear(16, 16), activation

    def forward(self, x):
        return self.up(x) * self.activation(self.gate(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(16), nn.RMSNorm(16)
        self.mix, self.wide, self.mlp = nn.Linear(16, 16), nn.Linear(16, 32), MLP(nn.GELU("tanh"))

    def forward(self, x, shift=None):
        x = x + self.mix(self.first(x))
        gate, up = self.wide(self.second(x)).chunk(2, -1)
        x = x + (x if shift is None else shift)
        return self.mlp(F.silu(gate) * up) + self.second(x)


def apply_rope(q, k, cos, sin):
    turns = torch.complex(cos, sin)[:, None]
    return tuple(torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(3) for x in (q, k))


def reversed_rope(q, k, cos, sin):
    return apply_rope(q, k, cos, -sin)


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_norm, self.k_norm = Norm(), Norm()

    def rotated(self, x):
        angles = x[:, 0, :, :8].detach()
        return x, x.flip(-1), angles.cos(), angles.sin()

    def forward(self, x):
        q, k, cos, sin = self.rotated(x)
        q = self.q_norm(q)
        k = self.k_norm(k)
        q, k = apply_rope(q, k, cos, sin)
        return q @ k.mT


class ReusedScores(Scores):
    def forward(self, x):
        q, k, cos, sin = self.rotated(x)
        q = self.q_norm(q)
        k = self.k_norm(k)
        before = q.sum()
        q, k = apply_rope(q, k, cos, sin)
        return q @ k.mT + before


class ReversedScores(Scores):
    def forward(self, x):
        q, k = reversed_rope(*self.rotated(x))
        return q @ k.mT


class Three(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(16, 16), nn.Linear(16, 16, bias=False), nn.Linear(16, 4)

    def forward(self, x):
        a = self.a(x)
        b, _ = self.b(x), self.c(x)
        return a.clamp_(max=0.5) * b


class Changing(Three):
    def forward(self, x):
        a = self.a(x)
        x = 2 * x
        return a + self.b(x)


class Heads(Three):
    def forward(self, x):
        x = x.flatten(1, 2)
        heads_shape = (*x.shape[:2], -1, 4)
        a = self.a(x).view(heads_shape).transpose(1, 2)
        b = self.b(x).view(heads_shape).transpose(1, 2)
        _ = self.c(x).view(heads_shape).transpose(1, 2)
        return a.clamp_(max=0.5) * b


def assert_same(patched, model, *extra):
    x, results = torch.randn(2, 3, 5, 16), []
    for each in (patched, model):
        torch.manual_seed(1)
        output = each(leaf := x.clone().requires_grad_(), *extra)
        inputs = [leaf, *(p for p in each.parameters() if p.requires_grad)]
        results.append((output, torch.autograd.grad(output, inputs, torch.randn_like(output), allow_unused=True)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def swapped(model):
    """The ops that a patched copy runs, once it has given the model's values and gradients."""
    report = jg.patch(patched := nn.Sequential(copy.deepcopy(model), nn.LayerNorm(1, elementwise_affine=False)))
    assert_same(patched[0], model)
    return {entry.what for entry in report.entries if entry.name != "1" and entry.reason is None}, report


@pytest.mark.parametrize(
    ("formula", "op"),
    [("rms", "rms_norm"), ("offset", "rms_norm"), ("centred", "layer_norm")]
    + [(formula, None) for formula in ("eps outside", "clamped input", "dropout", "two axes")],
)
def test_a_norm_is_known_by_what_it_computes(formula, op):
    ops, report = swapped(Norm(formula))
    assert ops == ({op} if op else set())
    assert ("Left alone:\n  norms" in str(report)) == (op is None)


@pytest.mark.parametrize(
    ("activation", "fused"),
    [(nn.SiLU(), True), (nn.GELU(), True), (nn.GELU("tanh"), True), (ClippedGELU(), False), (nn.ReLU(), False)],
)
def test_an_activation_is_known_by_what_it_computes(activation, fused):
    ops, report = swapped(MLP(activation))
    assert (ops - {"linears"}, [entry.what for entry in report.left]) == (({"glu"}, []) if fused else (set(), ["mlp"]))


@pytest.mark.parametrize(
    ("cls", "ops", "left"), [(Scores, {"qk_norm_rope"}, 0), (ReusedScores, {"rope"}, 1), (ReversedScores, set(), 1)]
)
def test_norms_join_a_rotation_only_if_nothing_reads_them_first(cls, ops, left):
    found, report = swapped(cls())
    assert found == ops | {"rms_norm"} and len(report.left) == left


def test_linear_layers_share_a_node_only_if_they_share_an_input():
    model = Three()
    assert swapped(Changing())[0] == set() and swapped(model)[0] == {"linears"}
    assert swapped(copy.deepcopy(model).requires_grad_(False))[0] == {"linears"}
    jg.patch(patched := copy.deepcopy(model).double())
    x = torch.randn(3, 2, 16, dtype=torch.float64).transpose(0, 1).requires_grad_()
    assert "Linears" in str(patched(x).grad_fn.next_functions)
    assert torch.autograd.gradgradcheck(patched, x, fast_mode=True)
    torch.testing.assert_close(torch.func.jacrev(patched)(x), torch.func.jacrev(model.double())(x))
    assert patched(x[:0]).shape == (0, 3, 16)


def test_the_node_of_linear_layers_also_cuts_their_results_into_heads():
    model = Heads()
    assert swapped(model)[0] == {"linears"}
    jg.patch(model.double())
    output = model(x := torch.randn(1, 2, 1, 16, dtype=torch.float64, requires_grad=True))
    assert "Linears" in str(output.grad_fn.next_functions) and torch.autograd.gradgradcheck(model, x, fast_mode=True)


def test_a_block_is_fused_and_still_broadcasts():
    model = Block()
    assert swapped(model)[0] == {"layer_norm", "rms_norm", "add_rms_norm", "linears", "glu"}
    jg.patch(patched := copy.deepcopy(model))
    for shift in (2.0, torch.randn(16), torch.ones(2, 3, 5, 16, dtype=torch.int64)):
        assert_same(patched, model, shift)


@pytest.mark.parametrize(
    ("cls", "child"), [(Block, "second"), (Block, "mlp.up"), (Block, "mlp.activation"), (Scores, "k_norm")]
)
def test_later_hooks_and_replacements_of_fused_children_count(cls, child):
    jg.patch(patched := copy.deepcopy(model := cls()))
    for each in (patched, model):
        each.get_submodule(child).register_forward_hook(lambda module, args, output: output * 3)
    assert_same(patched, model)
    for each in (patched, model):
        each.set_submodule(child, nn.Tanh())
    assert_same(patched, model)


def test_a_wider_weight_still_widens_the_result():
    jg.patch(patched := copy.deepcopy(model := Norm()))
    x = torch.randn(3, 16).bfloat16()
    torch.testing.assert_close(patched(x), model(x), rtol=2e-2, atol=0)


class WeightsDtypeNorm(Norm):
    """As T5's, whose float16 layers get a residual stream in float32."""

    def forward(self, x):
        plain = x * (x.float().square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return self.scale * (plain.to(self.scale.dtype) if self.scale.itemsize == 2 else plain)


class NarrowestNorm(Norm):
    def forward(self, x):
        dtype = min(x.dtype, self.scale.dtype, key=lambda each: each.itemsize)
        return (x * (x.float().square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.scale).to(dtype)


class Summed(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        x = x + x
        return self.norm(x)


@pytest.mark.filterwarnings("ignore:jg.patch found nothing")
@pytest.mark.parametrize("cls", [WeightsDtypeNorm, NarrowestNorm])
def test_a_norm_keeps_its_results_dtype_for_any_mix_of_input_and_weight(cls):
    for of_input, of_weight in itertools.product((torch.float32, torch.bfloat16, torch.float16), repeat=2):
        report = jg.patch(patched := copy.deepcopy(model := Summed(cls()).to(of_weight)))
        assert ("rms_norm" in report.swapped) == (cls is WeightsDtypeNorm)
        x = torch.randn(3, 16, dtype=of_input)
        torch.testing.assert_close(patched(x), model(x), rtol=2e-2, atol=1e-3)


def test_copies_are_patched_on_their_own_and_unpatch_leaves_no_trace():
    model, other = Block(), Block()
    before = [(type(module), set(vars(module))) for module in model.modules()]
    parameters, state = list(model.parameters()), torch.get_rng_state()
    with jg.strict(), torch.device("meta"):
        assert str(jg.patch(model)) == str(jg.patch(model))
    assert torch.equal(state, torch.get_rng_state()) and model.state_dict().keys() == other.state_dict().keys()
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    jg.unpatch(model)
    assert before == [(type(module), set(vars(module))) for module in model.modules()]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    for each in copies:
        assert_same(each, model)
    x = torch.randn(2, 16, dtype=torch.float64)  # which no kernel takes
    with jg.strict():
        model.double()(x), other.double()(x)
        for each in copies:
            with pytest.raises(jg.FallbackError):
                each.double()(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["scripted", "lazy", "parametrized"])
def test_scripted_lazy_and_parametrized_modules_are_left_alone(kind):
    if kind == "scripted" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch scripts no modules")
    others = {
        "scripted": lambda: torch.jit.script(nn.LayerNorm(4)),
        "lazy": lambda: nn.LazyLinear(4),
        "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.LayerNorm(4)),
    }
    model = nn.Sequential(others[kind](), nn.LayerNorm((3, 4)))
    assert jg.patch(model).swapped == {"layer_norm": ["1"]}
    output = model(x := torch.randn(2, 3, 4))
    jg.unpatch(model)
    torch.testing.assert_close(output, model(x))


def test_a_model_with_no_weights_yet_can_be_patched():
    with torch.device("meta"):
        model = Scores()
    assert set(jg.patch(model).swapped) == {"rms_norm", "qk_norm_rope"}


def test_a_forward_whose_source_is_stale_or_missing_is_left_alone(tmp_path):
    text = "import torch\nclass Gate(torch.nn.Module):\n  def forward(self, x):\n    return {} * x\n"
    (path := tmp_path / "gate.py").write_text(text.format("torch.nn.functional.silu(x)"))
    model = runpy.run_path(str(path))["Gate"]()
    path.write_text(text.format("torch.nn.functional.silu(-x)"))
    assert "differs from the code that runs" in str(swapped(model)[1])
    exec(text.format("torch.nn.functional.silu(x)"), names := {"__name__": "typed"})
    assert "is not available" in str(swapped(names["Gate"]())[1])


def test_a_forward_that_another_library_set_is_left_alone():
    model = Block()
    model.first.forward = lambda x: x * 2
    assert [(entry.name, "another library" in entry.reason) for entry in jg.patch(model).left] == [("first", True)]
    assert torch.equal(model.first(torch.ones(16)), torch.full((16,), 2.0))


def test_skip_bad_arguments_and_a_patch_that_does_nothing():
    model = Block()
    assert set(jg.patch(model, skip="norms").swapped) == {"linears", "glu"}
    with pytest.raises(ValueError, match=r"skip takes norms, .*'norm'"):
        jg.patch(model, skip=["norm"])
    for function in (jg.patch, jg.unpatch):
        with pytest.raises(TypeError, match="model must be"):
            function(Block)
    with pytest.warns(UserWarning, match="nothing to swap in Linear"):
        jg.patch(nn.Linear(2, 2))


class InPlaceFirst(Block):
    def forward(self, x):
        h = x + x.flip(0)
        return F.relu(h, inplace=True) + self.second(h)


class Watched(Block):
    def forward(self, x):
        h = x + x.flip(0)
        output = self.second(h)
        h.register_hook(lambda grad: 2 * grad)
        return output + h


@pytest.mark.parametrize("cls", [InPlaceFirst, Watched])
def test_a_rewrite_that_other_steps_could_notice_is_dropped_and_reported(cls):
    ops, report = swapped(cls())
    assert "add_rms_norm" not in ops and "could tell the difference" in str(report)


class DetachedNorm(Norm):
    def forward(self, x):
        return x * (x.detach().square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.scale


class RecordingNorm(Norm):
    def forward(self, x):
        self.largest = x.max()
        return F.rms_norm(x, (16,), self.scale, self.eps)


class CUDANorm(Norm):
    def forward(self, x):
        raise NotImplementedError("only on a GPU")


@pytest.mark.parametrize(
    ("cls", "words"),
    [(DetachedNorm, "but other gradients"), (RecordingNorm, "keeps state"), (CUDANorm, "NotImplementedError: only on")],
)
def test_the_report_says_why_a_probe_failed(cls, words):
    (left,) = jg.patch(nn.Sequential(cls(), nn.RMSNorm(16))).left
    assert words in left.reason


def test_settings_that_change_after_the_patch_count():
    report = jg.patch(patched := copy.deepcopy(model := nn.Sequential(Norm(), MLP(nn.GELU("tanh")), Norm())))
    for each in (patched, model):
        each[0].formula, each[1].activation.approximate, each[2].eps = "offset", "none", 0.5
    assert_same(patched, model)
    assert [entry.name for entry in report.bypassed] == ["0", "1"]


@pytest.mark.parametrize(("cls", "other"), [(Norm, DetachedNorm), (Three, Changing)])
def test_a_forward_whose_code_is_reloaded_in_place_runs(cls, other, monkeypatch):
    """As IPython's autoreload does it."""
    jg.patch(old := copy.deepcopy(model := cls()))
    monkeypatch.setattr(cls.forward, "__code__", other.forward.__code__)
    jg.patch(nn.Sequential(new := copy.deepcopy(model), nn.RMSNorm(1)))
    for each in (old, new):
        assert_same(each, model)
