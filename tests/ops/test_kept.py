"""Where few tokens train the head, `linear_cross_entropy` keeps their exponentials in place of early gradients."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, HALF, assert_near, assert_same_function, labels, leaf, naive_loss, strictly, weight, wide

import justgoal_kernels as jg
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.ops.losses import kept
from justgoal_kernels.runtime.specs.cases import Case
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.shapes import inputs_of, shape_of

OP = OPS["linear_cross_entropy"]
loss_of = strictly(jg.linear_cross_entropy)


def call(frozen=(), **params):
    case = Case("", "parity", {"tokens": 2048, "hidden": 4096, "classes": 131072} | params, frozen=frozen)
    return Sample(OP.name, "forward", case, 0).inputs("meta")


@pytest.mark.parametrize(
    ("changes", "shape_class"),
    [
        ({}, "kept"),
        ({"frozen": ("input",), "reduction": "sum", "softcap": 30.0, "z_loss": 1e-4}, "kept"),
        ({"tokens": 10240}, "kept"),
        ({"tokens": 10241}, "plain"),
        ({"tokens": 16385, "classes": 64}, "plain"),
        ({"frozen": ("linear_weight",)}, "plain"),
        ({"dtype": torch.float16}, "plain"),
        ({"reduction": "none"}, "extras"),
        ({"label_smoothing": 0.1}, "extras"),
    ],
)
def test_which_calls_keep(changes, shape_class):
    assert OP.classify(call(**changes)) == shape_class


def test_no_kernel_takes_a_stored_call_that_cannot_keep():
    assert OP.classify(call(dtype=torch.float16)._replace(keep=True)) not in OP.classes


def test_a_stored_call_may_lack_the_choice():
    shape = shape_of(OP, call(may_keep=False), ["input", "linear_weight"])
    del shape["inputs"]["keep"]
    assert OP.classify(inputs_of(shape)) == "plain"


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_the_choice_takes_the_sizes_of_torch_jit_trace():
    inputs = *(leaf(rows, 8, dtype=torch.bfloat16, device="cpu") for rows in (6, 20)), labels(6, 20, "cpu")
    traced = torch.jit.trace(lambda *each: jg.linear_cross_entropy(*each), inputs, check_trace=False)
    assert_near(traced(*inputs), jg.linear_cross_entropy(*inputs))


@pytest.fixture
def kept_in_half(monkeypatch, settings):
    """The interpreter has no bfloat16, and float16 has the range for these tests' logits."""
    monkeypatch.setattr(kept, "DTYPE", HALF)
    settings()
    torch._dynamo.reset()


def head(tokens=21, classes=70):
    return (leaf(tokens, 16) / 2).detach().requires_grad_(), weight(classes, 16), labels(tokens, classes)


@pytest.mark.kernels
@pytest.mark.usefixtures("kept_in_half")
class TestKernels:
    @pytest.mark.parametrize("options", [{}, {"reduction": "sum", "softcap": 2.0, "z_loss": 0.01}])
    @pytest.mark.parametrize("classes", [3, 70, 128])
    @pytest.mark.parametrize("frozen_input", [False, True])
    def test_gradients(self, options, classes, frozen_input):
        x, w, target = head(classes=classes)
        assert_same_function(
            lambda x, w: loss_of(x, w, target, **options),
            lambda x, w: naive_loss(F.linear(x, w), target, **options),
            x.requires_grad_(not frozen_input),
            w,
        )

    def test_no_float32_gradient_is_saved_and_backward_repeats(self):
        (x, w, target), saved = head(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append((t.shape, t.dtype)) or t, lambda t: t):
            loss = loss_of(x, w, target, skip_ignored=False)
        assert ((21, 128), HALF) in saved and (w.shape, torch.float32) not in saved
        first, second = (torch.autograd.grad(loss, (x, w), retain_graph=True) for _ in range(2))
        assert all(map(torch.equal, first, second))

    @pytest.mark.parametrize("grad", [0.0, -300.0, torch.nan])
    def test_any_gradient_of_the_loss(self, grad):
        x, w, target = head()
        exact = wide(x, w)
        (grad * loss_of(x, w, target, skip_ignored=False)).backward()
        (grad * naive_loss(F.linear(*exact), target)).backward()
        for ours, truth in ((x.grad[target >= 0], exact[0].grad[target >= 0]), (w.grad, exact[1].grad)):
            assert torch.equal(ours.isnan(), truth.isnan())
            assert_near(ours.nan_to_num(), truth.nan_to_num())
        assert not x.grad[target < 0].any()

    def test_a_confident_token_keeps_its_digits(self):
        x, w = (torch.eye(rows, 16, device=DEVICE, dtype=HALF).mul(3).requires_grad_() for rows in (1, 16))
        target, exact = torch.zeros(1, dtype=torch.int64, device=DEVICE), wide(x, w)
        ours = torch.autograd.grad(1024 * loss_of(x, w, target), (x, w))
        truths = torch.autograd.grad(1024 * naive_loss(F.linear(*exact), target), exact)
        for value, truth in zip(ours, truths, strict=True):
            assert_near(value, truth)

    @pytest.mark.gpu  # the label's entry needs the range of bfloat16
    def test_a_gain_that_z_loss_cancels(self):
        """The only logit is -2, so the softmax has no part in the gradient."""
        x, w = (torch.full((1, 8), value, device=DEVICE, dtype=HALF, requires_grad=True) for value in (0.5, -0.5))
        loss_of(x, w, torch.zeros(1, dtype=torch.int64, device=DEVICE), z_loss=0.25).backward()
        assert torch.equal(x.grad, -w) and torch.equal(w.grad, -x)

    def test_the_choice_adds_no_guard_to_a_compiled_graph(self, monkeypatch):
        monkeypatch.setattr(kept, "SPARE_BYTES", 0)
        compiled = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
        for tokens in (21, 22, 40):  # static, then dynamic, then too many to keep
            x, w, target = head(tokens)
            with torch.compiler.set_stance("fail_on_recompile" if tokens == 40 else "default"):
                pair = (compiled, lambda x, w, t: naive_loss(F.linear(x, w), t))
                assert_same_function(*(lambda x, w, f=f, t=target: f(x, w, t) for f in pair), x, w)
