"""The meaning of the norms: on the fallback, and on the kernels."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    HALF,
    assert_near,
    assert_same_function,
    leaf,
    naive_add_rms_norm,
    naive_layer_norm,
    naive_rms_norm,
    strictly,
)

import justgoal_kernels as jg


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64])
@pytest.mark.parametrize("shape", [(8,), (4, 8), (3, 4, 8)])
def test_equals_torch_with_its_default_eps(dtype, shape):
    x, weight = (1e-3 * torch.randn(3, 4, 8)).to(dtype), torch.randn(shape).to(dtype)
    torch.testing.assert_close(jg.rms_norm(x, shape, weight), F.rms_norm(x, shape, weight))
    torch.testing.assert_close(jg.rms_norm(x, list(shape)), F.rms_norm(x, shape))


def test_offset_and_float32_weight_on_the_fallback():
    x, weight = leaf(5, 64, dtype=torch.bfloat16, device="cpu"), leaf(64, dtype=torch.float32, device="cpu")
    options = {"eps": 1e-6, "weight_offset": 1.0}
    assert jg.rms_norm(x, 64, weight, **options).dtype == torch.bfloat16
    function = lambda x, weight: jg.rms_norm(x, weight=weight, **options)  # noqa: E731
    assert_same_function(function, functools.partial(naive_rms_norm, **options), x, weight)


@pytest.mark.parametrize(
    ("args", "error", "words"),
    [
        (([1.0],), TypeError, "input must be a tensor"),
        ((torch.ones(2, 4, dtype=torch.int64),), TypeError, "input must be a floating"),
        ((torch.tensor(1.0),), ValueError, "input must have at least one axis"),
        ((torch.ones(2, 4), (5,)), ValueError, "normalized_shape"),
        ((torch.ones(2, 4), ()), ValueError, "normalized_shape"),
        ((torch.ones(2, 4), (3, 2, 4)), ValueError, "normalized_shape"),
        ((torch.ones(2, 4), torch.ones(4)), TypeError, "normalized_shape .* weight="),
        ((torch.ones(2, 4), None, torch.ones(5)), ValueError, "weight has shape"),
        ((torch.ones(2, 4), (2, 4), torch.ones(8)), ValueError, "weight has shape"),
        ((torch.ones(2, 4), None, 2.0), TypeError, "weight must be a tensor"),
        ((torch.ones(2, 4), None, torch.ones(4, device="meta")), ValueError, "weight is on meta"),
        ((torch.ones(2, 4), None, None, "small"), TypeError, "eps must be a number"),
    ],
)
def test_invalid_input_names_the_argument(args, error, words):
    with pytest.raises(error, match=words):
        jg.rms_norm(*args)


def strict_norm(x, weight=None, **options):
    with jg.strict():
        return jg.rms_norm(x, None, weight, 1e-6, **options)


@pytest.mark.kernels
class TestRmsKernels:
    @pytest.mark.parametrize("shape", [(3, 4096), (70, 128), (2, 5, 769), (1000,), (9, 1024)])
    @pytest.mark.parametrize("dtypes", [(HALF, HALF), (HALF, torch.float32), (torch.float32, torch.float32)])
    def test_values_and_gradients(self, shape, dtypes):
        assert_same_function(
            strict_norm, naive_rms_norm, leaf(*shape, dtype=dtypes[0]), leaf(shape[-1], dtype=dtypes[1])
        )

    def test_offset(self):
        functions = (functools.partial(f, weight_offset=1.0) for f in (strict_norm, naive_rms_norm))
        assert_same_function(*functions, leaf(7, 96), leaf(96))

    @pytest.mark.parametrize("frozen", ["input", "weight", "no weight"])
    def test_any_subset_of_gradients(self, frozen):
        x, weight = leaf(7, 96).requires_grad_(frozen != "input"), leaf(96).requires_grad_(frozen != "weight")
        assert_same_function(strict_norm, naive_rms_norm, x, None if frozen == "no weight" else weight)

    @pytest.mark.parametrize(
        "view",
        [
            lambda t: t.transpose(0, 1),
            lambda t: t.mT,
            lambda t: t.flatten()[1 : 1 + 5 * 16].view(5, 16),
            lambda t: t[:1].expand(4, -1, -1),
            lambda t: t[..., :8],
            lambda t: t[..., ::2],
            lambda t: t._neg_view(),
        ],
    )
    def test_views(self, view):
        base = leaf(4, 8, 16)
        weight = leaf(view(base).shape[-1] + 1)
        functions = (lambda x, w, f=f: f(view(x), w[1:]) for f in (strict_norm, naive_rms_norm))
        assert_same_function(*functions, base, weight)

    @pytest.mark.parametrize("after", [lambda y: y.sum(), lambda y: y.T.contiguous().sin(), lambda y: y.sgn() + 0 * y])
    def test_gradients_that_are_expanded_or_transposed(self, after):
        functions = (lambda x, w, f=f: after(f(x, w)) for f in (strict_norm, naive_rms_norm))
        assert_same_function(*functions, leaf(6, 16, dtype=torch.float32), leaf(16, dtype=torch.float32))

    def test_a_gradient_of_zeros_that_has_no_memory(self):
        x = leaf(6, 16)
        strict_norm(x).sgn().sum().backward()
        assert torch.equal(x.grad, torch.zeros_like(x))

    def test_several_axes(self):
        x, weight = leaf(3, 4, 8), leaf(4, 8)
        with jg.strict():
            y = jg.rms_norm(x, (4, 8), weight, 1e-6)
        assert_near(y, F.rms_norm(x.double(), (4, 8), weight.double(), 1e-6))

    @pytest.mark.parametrize("shape", [(0, 128), (4, 0)])
    def test_empty(self, shape):
        x, weight = leaf(*shape), leaf(shape[1])
        y = strict_norm(x, weight)
        y.sum().backward()
        assert y.shape == x.grad.shape == shape
        assert torch.equal(weight.grad, torch.zeros_like(weight))

    def test_large_mean(self):
        x = (1000 + torch.randn(3, 769, device=DEVICE)).requires_grad_()
        assert_same_function(strict_norm, naive_rms_norm, x, leaf(769, dtype=torch.float32))

    @pytest.mark.parametrize("dtype", [torch.float32, HALF])
    def test_autocast_keeps_the_dtype_of_the_input(self, dtype):
        x, weight = leaf(5, 64, dtype=dtype), leaf(64, dtype=torch.float32)
        with torch.autocast(DEVICE, HALF):
            y = strict_norm(x, weight)
        assert y.dtype == dtype
        assert_near(y, naive_rms_norm(x.double(), weight.double()))

    def test_the_result_may_be_changed_in_place(self):
        functions = (lambda x, w, f=f: f(x, w).mul_(2) for f in (strict_norm, naive_rms_norm))
        assert_same_function(*functions, leaf(2, 3, 16), leaf(16))


@pytest.mark.parametrize("shape", [(8,), (4, 8)])
def test_layer_norm_equals_torch(shape):
    x, weight, bias = torch.randn(3, 4, 8).half(), torch.randn(shape), torch.randn(shape)
    expected = F.layer_norm(x.float(), shape, weight, bias)
    torch.testing.assert_close(jg.layer_norm(x.float(), shape, weight, bias), expected)
    torch.testing.assert_close(jg.layer_norm(x, shape, weight, bias), expected.half())


def test_a_residual_broadcasts_on_the_fallback():
    x, residual = leaf(3, 4, 8, dtype=torch.float32, device="cpu"), leaf(4, 8, dtype=torch.float32, device="cpu")
    assert_same_function(functools.partial(jg.add_rms_norm, eps=1e-6), naive_add_rms_norm, x, residual)


@pytest.mark.parametrize(
    ("function", "args", "error", "words"),
    [
        (jg.layer_norm, (None, None, torch.ones(5)), ValueError, "bias has shape"),
        (jg.layer_norm, ((2, 4), None, torch.ones(8)), ValueError, "bias has shape"),
        (jg.layer_norm, (None, None, None, None), TypeError, "eps must be a number"),
        (jg.add_rms_norm, (torch.ones(3, 4),), ValueError, "residual has shape"),
        (jg.add_rms_norm, (None,), TypeError, "residual must be a tensor"),
        (jg.add_rms_norm, (torch.ones(2, 4).long(),), TypeError, "residual must be a floating"),
        (jg.add_rms_norm, (torch.ones(2, 4), torch.ones(3)), ValueError, "weight has shape"),
    ],
)
def test_the_other_norms_name_the_argument(function, args, error, words):
    with pytest.raises(error, match=words):
        function(torch.ones(2, 4), *args)


@pytest.mark.kernels
class TestOtherKernels:
    @pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
    @pytest.mark.parametrize("options", [{}, {"elementwise_affine": False, "eps": 0.1}])
    def test_modules_stand_in_for_torchs(self, name, options):
        theirs, ours = (getattr(nn, name)((4, 8), device=DEVICE, **options) for nn in (torch.nn, jg.nn))
        for parameter in theirs.parameters():
            parameter.data.normal_()
        ours.load_state_dict(theirs.state_dict())
        x = leaf(5, 4, 8, dtype=torch.float32)
        outputs = [strictly(module)(x) for module in (ours, theirs)]
        grads = [torch.autograd.grad(y, [x, *m.parameters()], x) for y, m in zip(outputs, (ours, theirs), strict=True)]
        torch.testing.assert_close((outputs[0], grads[0]), (outputs[1], grads[1]))

    def test_layer_norm_with_a_large_mean(self):
        x = (1000 + torch.randn(3, 769, device=DEVICE)).requires_grad_()
        function = strictly(lambda x, w, b: jg.layer_norm(x, None, w, b))
        assert_same_function(function, naive_layer_norm, x, *(leaf(769, dtype=torch.float32) for _ in "wb"))

    @pytest.mark.parametrize("dtypes", [(HALF, HALF), (HALF, torch.float32), (torch.float32, HALF)])
    @pytest.mark.parametrize("used", [slice(2), slice(1), slice(1, 2)])
    @pytest.mark.parametrize("frozen", [None, 0, 1])
    def test_add_rms_norm(self, dtypes, used, frozen):
        inputs = [leaf(5, 64, dtype=dtype).requires_grad_(index != frozen) for index, dtype in enumerate(dtypes)]
        function = strictly(functools.partial(jg.add_rms_norm, eps=1e-6))
        assert [result.dtype for result in function(*inputs)] == [dtypes[0], torch.promote_types(*dtypes)]
        weight = leaf(64).requires_grad_(used == slice(2))
        assert_same_function(*(lambda *a, f=f: f(*a)[used] for f in (function, naive_add_rms_norm)), *inputs, weight)

    def test_the_two_summands_get_gradients_of_their_own(self):
        x, residual = leaf(5, 64), leaf(5, 64)
        strictly(jg.add_rms_norm)(x, residual)[0].backward(torch.randn_like(x))
        expected = x.grad.clone()
        x.grad.zero_()
        assert torch.equal(residual.grad, expected)


@pytest.mark.kernels
def test_the_total_may_be_changed_in_place_if_its_norm_goes_unused():
    for _ in range(2):  # the second call takes the direct route
        x, residual, weight = leaf(3, 16), leaf(3, 16, dtype=torch.float32), leaf(16)
        with jg.strict():
            total = jg.add_rms_norm(x, residual, weight)[1]
        total.mul_(3).sum().backward()
        assert x.grad.dtype == HALF and (x.grad == 3).all() and (residual.grad == 3).all() and weight.grad is None
