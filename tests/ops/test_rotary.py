"""The meaning of rope and qk_norm_rope: on the fallback, and on the kernels."""

import functools

import pytest
import torch
from support import DEVICE, HALF, assert_same_function, leaf, naive_qk_norm_rope, naive_rope, strictly

import justgoal_kernels as jg

# The shape of cos, and the options, for heads of [2, H, 5, 16].
FORMS = [
    ((1, 5, 16), {}),
    ((2, 5, 16), {"interleaved": True}),
    ((5, 8), {"rotary_dim": 16}),
    ((2, 5, 6), {}),
    ((2, 1, 3), {"rotary_dim": 6, "interleaved": True}),
]


def check(wrap, normed, shape, options, device, dtype, learned=False):
    q, k = (leaf(2, 5, heads, 16, device=device, dtype=dtype).transpose(1, 2) for heads in (4, 1))
    tables = [leaf(*shape, device=device, dtype=torch.float32).requires_grad_(learned) for _ in "cs"]
    weights = [leaf(16, device=device, dtype=dtype) for _ in "qk" * normed]
    options = options | ({"eps": 1e-3, "weight_offset": 1.0} if normed else {})
    functions = (wrap(jg.qk_norm_rope), naive_qk_norm_rope) if normed else (wrap(jg.rope), naive_rope)
    assert_same_function(*(functools.partial(f, **options) for f in functions), q, k, *weights, *tables)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("shape", "options"), FORMS)
def test_the_fallback(normed, shape, options):
    check(lambda function: function, normed, shape, options, "cpu", torch.bfloat16, learned=True)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"q": torch.ones(5, 16)}, ValueError, r"q must be \[B, H, S, D\]"),
        ({"k": torch.ones(2, 1, 5, 8)}, ValueError, "k has only 8 channels"),
        ({"k": torch.ones(2, 1, 6, 16)}, ValueError, "does not fit k"),
        ({"q": torch.ones(1, 1, 5, 16)}, ValueError, "does not fit q"),
        ({"sin": torch.ones(1, 5, 16)}, ValueError, "cos and sin must both be"),
        ({"cos": None}, TypeError, "cos must be a tensor"),
        ({"sin": torch.ones(2, 5, 16).long()}, TypeError, "sin must be a floating"),
        ({"rotary_dim": 12}, ValueError, "rotary_dim must be even, and once or twice"),
        ({"rotary_dim": 16.0}, TypeError, "rotary_dim must be an integer"),
        ({"k_weight": torch.ones(8)}, ValueError, "k_weight has shape"),
    ],
)
def test_invalid_input_names_the_argument(changes, error, words):
    heads, table = torch.ones(2, 1, 5, 16), torch.ones(2, 5, 16)
    with pytest.raises(error, match=words):
        jg.qk_norm_rope(
            **{"q": heads, "k": heads, "q_weight": None, "k_weight": None, "cos": table, "sin": table} | changes
        )


@pytest.mark.kernels
class TestKernels:
    @pytest.mark.parametrize("normed", [False, True])
    @pytest.mark.parametrize(("shape", "options"), FORMS)
    def test_values_and_gradients(self, normed, shape, options):
        check(strictly, normed, shape, options, DEVICE, HALF)

    def test_learned_angles_get_their_gradients_from_torch(self):
        for learned in (False, True):  # the first call's route must not serve the second
            check(lambda function: function, False, (1, 5, 16), {}, DEVICE, HALF, learned)
        with pytest.raises(jg.FallbackError, match="no kernel gives the gradient of cos"):
            check(strictly, False, (1, 5, 16), {}, DEVICE, HALF, learned=True)

    @pytest.mark.parametrize("used", [0, 1])
    def test_one_result_unused(self, used):
        q, k, cos = leaf(1, 2, 3, 16), leaf(1, 1, 3, 16), leaf(1, 3, 16).detach()
        for _ in range(2):
            functions = (lambda q, k, cos, f=f: f(q, k, cos, cos)[used] for f in (strictly(jg.rope), naive_rope))
            assert_same_function(*functions, q.requires_grad_(used == 0), k.requires_grad_(used == 1), cos)

    def test_results_keep_the_memory_order(self):
        q, cos = leaf(2, 5, 4, 16).transpose(1, 2), leaf(1, 5, 16).detach()
        assert [result.stride() for result in strictly(jg.rope)(q, q, cos, cos)] == [q.stride()] * 2

    def test_empty(self):
        q, weight, cos = leaf(2, 4, 0, 16), leaf(16), leaf(1, 0, 16).detach()
        sum(result.sum() for result in strictly(jg.qk_norm_rope)(q, q, weight, weight, cos, cos)).backward()
        assert torch.equal(weight.grad, torch.zeros_like(weight))
