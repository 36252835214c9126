"""The meaning of grouped_mm: on both ways of the fallback, and on the kernels."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import Route, assert_near, assert_same_function, leaf, naive_grouped_mm, strictly

import justgoal_kernels as jg
from justgoal_kernels.ops.experts import grouped_fallback

each_form = pytest.mark.parametrize("form", ["rows", "columns", "sums"])
NATIVE = Route("cpu", torch.bfloat16)


@pytest.fixture(params=["blocks", "native", pytest.param("generated", marks=pytest.mark.kernels)])
def way(request, monkeypatch):
    """The function, and what makes its operands."""
    if request.param == "generated":
        return strictly(jg.grouped_mm), leaf
    if request.param == "native":
        monkeypatch.setattr(grouped_fallback, "_in_blocks", None)
    return jg.grouped_mm, (NATIVE if request.param == "native" else Route("cpu", torch.float64)).leaf


def operands(form, make, rows, groups, depth=16, width=24):
    shapes = {"rows": [(rows, depth), (groups, depth, width)], "columns": [(groups, width, depth), (depth, rows)]}
    return [make(*shape) for shape in shapes.get(form, [(depth, rows), (rows, width)])]


@each_form
@pytest.mark.parametrize(
    ("rows", "ends"), [(32, [16, 16, 32]), (150, [0, 131]), (5, [0, 0]), (1, [1]), (9, [0, 9, 9, 9])]
)
def test_any_group_sizes(way, form, rows, ends):
    function, make = way
    a, b = operands(form, make, rows, len(ends))
    offs = torch.tensor(ends, dtype=torch.int32, device=a.device)
    assert_same_function(*(functools.partial(f, offs=offs) for f in (function, naive_grouped_mm)), a, b)


@each_form
def test_what_lies_past_the_last_end_may_hold_anything(way, form):
    function, make = way
    a, b = operands(form, make, 12, 2)
    for tensor in (a, b):
        if tensor.ndim == 2:
            tensor.detach().movedim(tensor.shape.index(12), 0)[7:] = torch.nan
    result = function(a, b, offs=torch.tensor([3, 7], device=a.device))
    result.sum().backward()  # an expanded gradient, which torch's own op refuses
    for tensor in (result, a.grad, b.grad):
        assert tensor.isfinite().all() and tensor.any()
        assert tensor.ndim == 3 or not tensor.movedim(tensor.shape.index(12), 0)[7:].any()


@each_form
def test_transposed_operands_and_the_layout_of_their_gradients(way, form):
    function, make = way
    a, b = operands(form, lambda *shape: make(*shape[:-2], *shape[:-3:-1]).detach().mT.requires_grad_(), 13, 2)
    offs = torch.tensor([5, 12], device=a.device)
    assert_same_function(*(functools.partial(f, offs=offs) for f in (function, naive_grouped_mm)), a, b)
    assert function(a, b, offs=offs).is_contiguous()
    if form == "rows":
        assert torch.autograd.grad(function(a, b, offs=offs).sum(), b)[0].stride() == b.stride()


@each_form
@pytest.mark.parametrize("generated", [False, pytest.param(True, marks=pytest.mark.kernels)])
@pytest.mark.parametrize("shared", [False, True])
def test_a_bias_and_a_float32_result_on_odd_sizes(form, generated, shared):
    make = leaf if generated else NATIVE.leaf
    a, b = operands(form, make, 11, 2, depth=7, width=9)
    bias, offs = make(9) if shared else make(*[2, 1][: 1 + (form == "sums")], 9), torch.tensor([4, 10], device=a.device)
    function = strictly(jg.grouped_mm) if generated else jg.grouped_mm
    for dtype in (None, torch.float32):
        ours = functools.partial(function, offs=offs, out_dtype=dtype)
        assert_same_function(
            lambda a, b, bias, f=ours: f(a, b, bias=bias), lambda *t: naive_grouped_mm(*t[:2], offs, t[2]), a, b, bias
        )
    assert_near(ours(a, b), naive_grouped_mm(a.double(), b.double(), offs), dtype=torch.float32)


@each_form
def test_it_agrees_with_torch(form):
    (a, b), offs = operands(form, NATIVE.leaf, 32, 3), torch.tensor([8, 24, 32], dtype=torch.int32)
    torch.testing.assert_close(jg.grouped_mm(a, b, offs=offs), F.grouped_mm(a, b, offs=offs))


@each_form
def test_torchs_kernel_compiles_and_has_second_derivatives(form):
    (a, b), offs = operands(form, NATIVE.leaf, 13, 2), torch.tensor([5, 12], dtype=torch.int32)
    torch._dynamo.reset()
    ours, naive = (functools.partial(f, offs=offs) for f in (jg.grouped_mm, naive_grouped_mm))
    assert_same_function(torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True), naive, a, b)

    def slopes(function):
        return lambda *inputs: torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)

    assert_same_function(slopes(ours), slopes(naive), a, b, ulps=3)


def test_two_batches_mixed_dtypes_and_autocast():
    a, b = torch.randn(2, 3, 4), torch.randn(2, 4, 5)
    assert torch.equal(jg.grouped_mm(a, b, bias=torch.ones(5)), a @ b + 1)
    assert jg.grouped_mm(a.half(), b).dtype == torch.float16
    with torch.autocast("cpu", torch.bfloat16):
        assert jg.grouped_mm(a[0], b, offs=torch.tensor([1, 3])).dtype == torch.bfloat16
        assert jg.grouped_mm(a[0], b, offs=torch.tensor([1, 3]), out_dtype=torch.float32).dtype == torch.float32


@each_form
@pytest.mark.parametrize(("rows", "ends", "depth"), [(0, [0, 0], 8), (4, [], 8), (4, [1, 4], 0)])
def test_empty_operands(form, rows, ends, depth):
    (a, b), offs = operands(form, NATIVE.leaf, rows, len(ends), depth), torch.tensor(ends, dtype=torch.int32)
    assert_same_function(*(functools.partial(f, offs=offs) for f in (strictly(jg.grouped_mm), naive_grouped_mm)), a, b)


def test_the_fallback_adds_up_a_large_group_in_float32():
    a, b = torch.ones(1024, 3).half(), torch.ones(512, 3, 3).half().requires_grad_()
    jg.grouped_mm(a * 3, b, offs=torch.full((512,), 1024)).sum().backward()
    assert (b.grad[0] == 3072).all()


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"mat_a": [1.0]}, TypeError, "mat_a must be a tensor"),
        ({"mat_b": torch.ones(2, 4, 5).long()}, TypeError, "mat_b must be a floating"),
        ({"mat_a": torch.ones(4)}, ValueError, "mat_a must have 2 or 3 axes"),
        ({"mat_b": torch.ones(2, 5, 5)}, ValueError, "cannot multiply mat_b"),
        ({"offs": None}, ValueError, "offs must be given"),
        ({"mat_a": torch.ones(2, 3, 4)}, ValueError, "offs must be given if, and only if"),
        ({"offs": torch.ones(2)}, TypeError, "offs must be int32 or int64"),
        ({"offs": torch.tensor([[1, 2]])}, ValueError, "one end for each group"),
        ({"offs": torch.tensor([1, 2, 3])}, ValueError, "mat_b has 2 groups, but offs has 3"),
        ({"offs": torch.tensor([2, 1])}, RuntimeError, "offs must rise"),
        ({"offs": torch.tensor([2, 7])}, RuntimeError, "offs must rise"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must be \[5\] or \[2, 5\]"),
        ({"mat_b": torch.ones(4, 5), "bias": torch.ones(3, 6, 5)}, ValueError, "bias has shape"),
        ({"mat_b": torch.ones(4, 1), "bias": torch.ones(5)}, ValueError, "bias has shape"),
        ({"out_dtype": torch.int32}, ValueError, "out_dtype must be"),
    ],
)
def test_invalid_input_names_the_argument(changes, error, words):
    valid = {"mat_a": torch.ones(6, 4), "mat_b": torch.ones(2, 4, 5), "offs": torch.tensor([1, 3])}
    with pytest.raises(error, match=words):
        jg.grouped_mm(**valid | changes)
