"""The meaning of attention and varlen_attention: on the fallback, and on the kernels."""

import contextlib
import functools
import itertools
import sys
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    HALF,
    assert_near,
    assert_same_function,
    leaf,
    naive_attention,
    naive_varlen,
    patch_kernel_file,
    strictly,
    wide,
)
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import justgoal_kernels as jg
from justgoal_kernels.ops.attention import fallback, reference
from justgoal_kernels.runtime.plans.target import TARGETS

# Where a test runs: device, dtype, and whether kernels are forced.
PLACES = [
    pytest.param(("cpu", torch.float64, False), id="fallback"),
    pytest.param((DEVICE, HALF, True), id="kernels", marks=pytest.mark.kernels),
    pytest.param(("cuda", HALF, False), id="default-gpu", marks=pytest.mark.gpu),
    pytest.param(("cuda", torch.float32, False), id="float32-gpu", marks=pytest.mark.gpu),
]
IDS = [[-1] * 3 + [0] * 70 + [1] * 2 + [0] * 60 + [-1] * 15, [5] * 140 + [-1] * 4 + [5] * 6]


class Place:
    def __init__(self, device, dtype, strict):
        self.device, self.leaf = device, functools.partial(leaf, dtype=dtype, device=device)
        self.mode = jg.strict if strict else contextlib.nullcontext

    def check(self, *tensors, ulps=1.5, **options):
        def function(q, k, v, sinks=None):
            with self.mode():
                return jg.attention(q, k, v, sinks=sinks, enable_gqa=True, **options)

        assert_same_function(function, functools.partial(naive_attention, **options), *tensors, ulps=ulps)


@pytest.fixture(params=PLACES)
def place(request):
    return Place(*request.param)


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((150, 150), {}),
        ((150, 150), {"is_causal": True}),
        ((40, 170), {"is_causal": True, "scale": 0.3}),
        ((40, 170), {"is_causal": True, "align": "bottom_right"}),
        ((170, 40), {"is_causal": True, "align": "bottom_right", "return_lse": True}),
        ((200, 200), {"is_causal": True, "window_size": (33, 5)}),
        ((200, 90), {"window_size": (10, 20), "align": "bottom_right"}),
        ((70, 70), {"window_size": (2**30 - 1, 2**30 - 1)}),
        ((70, 70), {"softcap": 2.0, "is_causal": True}),
        ((150, 150), {"document_ids": IDS}),
        ((150, 150), {"document_ids": IDS, "is_causal": True, "window_size": (20, -1), "return_lse": True}),
    ],
)
def test_options(place, lengths, options):
    if "document_ids" in options:
        options = options | {"document_ids": torch.tensor(IDS, device=place.device)}
    place.check(place.leaf(2, 2, lengths[0], 32), *(place.leaf(2, 1, lengths[1], 32) for _ in "kv"), **options)


@pytest.mark.parametrize("size", [2**40, sys.maxsize])
def test_a_window_of_any_size_beyond_the_keys_is_none(place, size):
    q, k = place.leaf(1, 1, 9, 16), place.leaf(1, 1, 5, 16)
    with place.mode():
        output = jg.attention(q, k, k, window_size=(size, size), align="bottom_right")
    assert_near(output, naive_attention(*wide(q, k, k)))


@pytest.mark.parametrize(("make", "align"), [(causal_upper_left, "top_left"), (causal_lower_right, "bottom_right")])
def test_torchs_causal_biases_are_causal_masks(place, make, align):
    def biased(q, k, v):
        with place.mode():
            return jg.attention(q, k, v, make(5, 9), softcap=3.0)

    oracle = functools.partial(naive_attention, is_causal=True, align=align, softcap=3.0)
    assert_same_function(biased, oracle, place.leaf(1, 2, 5, 16), *(place.leaf(1, 2, 9, 16) for _ in "kv"))


@pytest.mark.parametrize("length", [1, 90])
def test_sinks(place, length):
    tensors = [place.leaf(2, 3, length, 32) for _ in "qkv"]
    place.check(*tensors, place.leaf(3), is_causal=True, return_lse=True, ulps=3)


@pytest.mark.parametrize(
    ("heads", "dims"), [((9, 3), (31, 31)), ((5, 1), (80, 80)), ((1, 1), (192, 128)), ((1, 1), (512, 264))]
)
def test_odd_sizes(place, heads, dims):
    q, k, v = place.leaf(1, heads[0], 67, dims[0]), *(place.leaf(1, heads[1], 67, dim) for dim in dims)
    place.check(q, k, v, is_causal=True)


@pytest.mark.kernels
@pytest.mark.parametrize("dim", [64, 128, 256, 512])
@pytest.mark.parametrize("length", [1, 140])
def test_the_tile_sizes_of_smaller_cards(monkeypatch, settings, length, dim):
    patch_kernel_file(monkeypatch, "_shared/attention/tiles.py", target=lambda: TARGETS["sm86"])
    settings()
    place = Place(DEVICE, HALF, strict=True)
    mask = torch.randn(length, 150, device=DEVICE)
    place.check(place.leaf(1, 2, length, dim), *(place.leaf(1, 1, 150, dim) for _ in "kv"), attn_mask=mask)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(1, 4), (2, 1), (2, 4)], ids=str)
def test_a_tiled_bias_with_hidden_tiles_and_a_swamped_row(shape):
    """The last row of a tile is hidden where others are not. Eager attention weighs a swamped row's keys alike."""
    q, k, v, bias = leaf(2, 4, 70, 16), leaf(2, 2, 136, 16), leaf(2, 2, 136, 16), torch.randn(*shape, 70, 136)
    bias[..., 72:] = bias[..., 63, 8:] = -torch.inf
    bias[..., 5, :72] = torch.finfo(torch.float32).min
    bias = bias.to(DEVICE)

    def eager(q, k, v):
        scores = q @ k.repeat_interleave(2, 1).mT / 4
        return (scores + bias).softmax(-1) @ v.repeat_interleave(2, 1)

    assert strictly(jg.explain)(jg.attention, q, k, v, bias, enable_gqa=True).backward.endswith("backward_mask")
    assert_same_function(functools.partial(strictly(jg.attention), attn_mask=bias, enable_gqa=True), eager, q, k, v)


@pytest.mark.parametrize("wanted", ["q", "k", "v", "s"])
def test_one_gradient_alone(place, wanted):
    tensors = [place.leaf(1, 2, 40, 32) for _ in "qkv"] + [place.leaf(2)]
    place.check(*(t.requires_grad_(name == wanted) for name, t in zip("qkvs", tensors, strict=True)), ulps=3)


def test_only_the_lse_is_used(place):
    def function(q, k):
        with place.mode():
            return jg.attention(q, k, k.detach(), return_lse=True)[1]

    oracle = lambda q, k: naive_attention(q, k, k.detach(), return_lse=True)[1]  # noqa: E731
    assert_same_function(function, oracle, place.leaf(1, 2, 40, 32), place.leaf(1, 2, 40, 32))


def very_negative(place, lengths, dim, **options):
    q, k, v = (place.leaf(1, 2, length, dim).detach() for length in (lengths[0], lengths[1], lengths[1]))
    q[..., 0], k[..., 0] = 32.0, -3.75 * dim**0.5
    place.check(q, k.requires_grad_(), v.requires_grad_(), ulps=20 if q.itemsize == 4 else 1.5, **options)
    with place.mode():
        output = jg.attention(q.requires_grad_(), k, v, **options)
    assert torch.autograd.grad(output, q, torch.randn_like(output))[0].isfinite().all()


@pytest.mark.parametrize("options", [{}, {"window_size": (150, -1)}])
def test_very_negative_scores_in_a_tail_tile(place, options):
    very_negative(place, (192, 192), 64, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("disable", [0, 1])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("lengths", [(192, 192), (200, 200), (70, 200), (200, 70), (200, 256), (200, 128)])
def test_calls_that_go_to_torch_avoid_its_faults(settings, disable, is_causal, dim, lengths):
    settings(JG_DISABLE=disable)
    very_negative(Place("cuda", HALF, strict=False), lengths, dim, is_causal=is_causal)


@pytest.mark.parametrize(("rows", "columns", "batch"), [(0, 5, 1), (5, 0, 1), (5, 5, 0)])
def test_empty(place, rows, columns, batch):
    q, k = place.leaf(batch, 2, rows, 16), place.leaf(batch, 2, columns, 16)
    with place.mode():
        output, lse = jg.attention(q, k, k, return_lse=True)
    output.sum().backward()
    assert torch.equal(output, torch.zeros_like(q))
    assert torch.equal(q.grad, torch.zeros_like(q))
    assert lse.shape == q.shape[:3]
    assert (lse == -torch.inf).all()


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        ([5, 7, 140], [5, 7, 140], {"is_causal": True}),
        ([5, 7, 140], [5, 7, 140], {"return_lse": True}),
        ([0, 1, 0, 1], [0, 3, 0, 5], {"is_causal": True}),
        ([3, 90, 4], [0, 20, 100], {"is_causal": True, "window_size": (30, -1), "softcap": 3.0, "return_lse": True}),
    ],
)
@pytest.mark.parametrize("sinks", [False, True])
def test_packed_sequences_with_a_tail_of_nan(place, queries, keys, options, sinks):
    offsets = [[0, *itertools.accumulate(lengths)] for lengths in (queries, keys)]
    q, k, v = place.leaf(sum(queries) + 9, 2, 32), *(place.leaf(sum(keys) + 5, 1, 32) for _ in "kv")

    def function(q, k, v, sinks):
        cu_seq = [torch.tensor(each, dtype=torch.int32, device=place.device) for each in offsets]
        q, k, v = (
            t + F.pad(0 * t[:-n].detach(), (0, 0, 0, 0, 0, n), value=torch.nan) for t, n in ((q, 9), (k, 5), (v, 5))
        )
        with place.mode():
            return jg.varlen_attention(
                q, k, v, *cu_seq, max(queries), max(keys), enable_gqa=True, sinks=sinks, **options
            )

    oracle = functools.partial(naive_varlen, offsets_q=offsets[0], offsets_k=offsets[1], **options)
    assert_same_function(function, oracle, q, k, v, place.leaf(2) if sinks else None, ulps=3)


def test_packed_with_no_sequence(place):
    q, none = place.leaf(6, 2, 16), torch.zeros(1, dtype=torch.int32, device=place.device)
    with place.mode():
        output = jg.varlen_attention(q, q, q, none, none, 0, 0)
    assert torch.equal(output, torch.zeros_like(q))
    assert torch.equal(torch.autograd.grad(output.sum(), q)[0], torch.zeros_like(q))


@pytest.mark.kernels
def test_autocast_runs_in_its_dtype():
    q = leaf(1, 2, 40, 32, dtype=torch.float32)
    with torch.autocast(DEVICE, HALF), jg.strict():
        output = jg.attention(q, q, q.to(HALF), is_causal=True)
    assert output.dtype == HALF
    assert_near(output, naive_attention(*[q.double()] * 3, is_causal=True))


@pytest.mark.kernels
def test_the_output_keeps_a_transposed_layout():
    q = leaf(1, 40, 2, 32).transpose(1, 2)
    with jg.strict():
        assert jg.attention(q, q, q).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 8), (7, 8), (7, 4)],
        [(3, 5, 8), (3, 7, 8), (3, 7, 8)],
        [(2, 2, 3, 5, 8)] * 3,
        [(2, 3, 5, 8), (1, 3, 7, 8), (1, 3, 7, 8)],
        [(2, 3, 5, 8), (2, 1, 7, 8), (2, 1, 7, 8)],
        [(2, 1, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)],
        [(2, 3, 5, 8), (7, 8), (7, 8)],
    ],
)
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": -0.5}, {"attn_mask": torch.eye(1) > 0}])
def test_every_shape_that_torch_takes(shapes, options):
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    expected = F.scaled_dot_product_attention(*tensors, **options)
    torch.testing.assert_close(jg.attention(*tensors, **options), expected)
    torch.testing.assert_close(jg.attention(*tensors, **options, return_lse=True)[0], expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"softcap": 2.0}])
def test_masks_together_with_the_extras(device, options):
    place = Place(device, torch.float32, strict=False)
    tensors = [place.leaf(2, 2, 20, 8) for _ in "qkv"]
    mask = torch.rand(2, 1, 20, 20, device=device) > 0.4
    mask[0, 0, 3] = False
    place.check(*tensors, attn_mask=mask, **options)
    functions = (lambda q, k, v, m, f=f: f(q, k, v, attn_mask=m, **options) for f in (jg.attention, naive_attention))
    assert_same_function(*functions, *tensors, place.leaf(20, 20))


def blocks(place, *shape):
    """A boolean mask with empty, full and speckled tiles, and with a row that sees nothing."""
    mask = torch.rand(shape, device=place.device) > 0.3
    if len(shape) > 1 and min(shape[-2:]) > 1:
        mask[..., :64, -64:], mask[..., 64:, -64:], mask[..., 1, :] = False, True, False
    return mask


def additive(mask, dtype):
    return torch.randn(mask.shape, device=mask.device).to(dtype).masked_fill(~mask, -torch.inf)


@pytest.mark.parametrize("boolean", [True, False])
@pytest.mark.parametrize("shape", [(2, 2, 70, 72), (2, 1, 1, 72), (2, 70, 1), (70, 72), (72,)], ids=str)
def test_every_form_of_mask(place, shape, boolean):
    tensors, mask = [place.leaf(2, 2, 70, 16), *(place.leaf(2, 1, 72, 16) for _ in "kv")], blocks(place, *shape)
    place.check(*tensors, attn_mask=mask if boolean else additive(mask, tensors[0].dtype))


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "window_size": (40, -1), "softcap": 2.0},
        {"document_ids": IDS[:1], "return_lse": True},
    ],
)
def test_a_strided_mask_with_sinks_and_the_other_extras(place, options):
    if "document_ids" in options:
        options = options | {"document_ids": torch.tensor(IDS[:1], device=place.device)}
    mask = blocks(place, 150, 151)[:, 1:].T
    mask = additive(mask, torch.float32) if "softcap" in options else mask
    place.check(*(place.leaf(1, 1, 150, 16) for _ in "qkv"), place.leaf(1), attn_mask=mask, ulps=3, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bool, HALF, torch.float32])
@pytest.mark.parametrize("dim", [64, 512])
def test_the_fallback_takes_masks_that_torchs_kernel_does_not(settings, dim, dtype):
    settings(JG_DISABLE=1)
    place = Place("cuda", HALF, strict=False)
    tensors, whole = [place.leaf(2, 4, 72, dim), *(place.leaf(2, 2, 72, dim) for _ in "kv")], blocks(place, 72, 80)
    whole = whole if dtype == torch.bool else additive(whole, dtype)
    for mask in (None, whole[:, 1:73], whole[:, :72].T, whole[:, :1]):
        place.check(*tensors, attn_mask=mask)


@pytest.mark.kernels
@pytest.mark.parametrize("length", [1, 40])
def test_a_row_of_the_lowest_value_weighs_all_keys_alike(length):
    """As in eager attention. Its lse is that value, which says nothing of the number of keys."""
    q, k, v = leaf(1, 1, length, 16), leaf(1, 1, 70, 16), leaf(1, 1, 70, 16)
    mask = torch.zeros(length, 70, device=DEVICE)
    mask[0], mask[1:, :9] = torch.finfo(mask.dtype).min, torch.finfo(mask.dtype).min
    assert_same_function(
        strictly(functools.partial(jg.attention, attn_mask=mask)),
        lambda q, k, v: (q @ k.mT / 4 + mask).softmax(-1) @ v,
        *(q, k, v),
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("frozen", ["", "k", "qk"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_fallback_gives_such_rows_the_gradients_of_eager(settings, device, dtype, frozen, is_causal):
    settings(JG_DISABLE=1)
    tensors = [leaf(2, 2, 24, 16, dtype=dtype, device=device).requires_grad_(name not in frozen) for name in "qkv"]
    mask = torch.zeros(2, 1, 24, 24, dtype=dtype, device=device)
    mask[0, :, :9] = mask[0, ..., :9] = torch.finfo(dtype).min
    hidden = torch.full((24, 24), -torch.inf, device=device).triu(1) if is_causal else 0
    assert_same_function(
        functools.partial(jg.attention, attn_mask=mask, is_causal=is_causal),
        lambda q, k, v: (q @ k.mT / 4 + mask + hidden).softmax(-1) @ v,
        *tensors,
    )


@pytest.mark.kernels
@pytest.mark.parametrize("boolean", [True, False])
@pytest.mark.parametrize("length", [1, 40])
def test_empty_tiles_are_not_read(length, boolean):
    q, k, v = leaf(1, 1, length, 16), leaf(1, 1, 384, 16), leaf(1, 1, 384, 16)
    mask = torch.arange(384, device=DEVICE) >= 256
    mask = mask if boolean else additive(mask, HALF)

    def function(q, k, v):
        poison = F.pad(q.new_full((256, 1), torch.nan), (0, 0, 0, 128))
        return strictly(jg.attention)(q, k + poison, v + poison, mask)

    assert_same_function(function, functools.partial(naive_attention, attn_mask=mask), q, k, v)


@pytest.mark.kernels
def test_masks_that_no_kernel_takes_say_why():
    q = leaf(1, 2, 8, 16)
    assert "gradient of attn_mask" in jg.explain(jg.attention, q, q, q, leaf(8, 8)).reason
    for shape in ((3, 1, 8, 8), (1, 1, 1, 8, 8)):
        assert "broadcast the query" in jg.explain(jg.attention, q, q, q, leaf(*shape).detach()).reason


@pytest.mark.parametrize(
    ("lengths", "options", "mask"),
    [
        ((1, 300), {}, None),
        ((1, 300), {"return_lse": True}, (2, 1, 1, 300)),
        ((1, 70), {"is_causal": True, "align": "bottom_right", "softcap": 2.0}, (4, 1, 70)),
        ((5, 1030), {"is_causal": True, "align": "bottom_right", "window_size": (100, -1)}, (5, 1030)),
    ],
)
def test_few_queries_against_a_cache(place, lengths, options, mask):
    tensors = [place.leaf(2, 4, lengths[0], 16), *(place.leaf(2, 1, lengths[1], 16).detach() for _ in "kv")]
    sinks = place.leaf(4) if "return_lse" in options else None
    place.check(*tensors, sinks, attn_mask=mask and blocks(place, *mask), ulps=3, **options)


def test_the_fallback_works_in_blocks(monkeypatch):
    monkeypatch.setattr(reference, "SCORES_PER_BLOCK", 4000)
    monkeypatch.setattr(fallback, "MAX_MASK_ELEMENTS", 4000)
    place, saved = Place("cpu", torch.float64, strict=False), []
    tensors = [place.leaf(2, 1, 150, 4) for _ in "qkv"]
    place.check(*tensors, is_causal=True, document_ids=torch.tensor(IDS), attn_mask=torch.rand(150, 150) > 0.2)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        jg.attention(*tensors, softcap=5.0)
    assert max(t.numel() for t in saved) <= tensors[0].numel()


@pytest.mark.parametrize("options", [{}, {"softcap": 9.0}])
def test_dropout_is_unbiased_and_the_backward_sees_the_same_draw(options):
    q, v = torch.zeros(1, 1, 2000, 4), torch.ones(1, 1, 2000, 4, requires_grad=True)
    output = jg.attention(q, q, v, dropout_p=0.5, **options)
    output.sum().backward()
    assert output.std() > 0.01
    assert output.mean().item() == pytest.approx(1, abs=0.01)
    assert v.grad.sum().item() == pytest.approx(output.sum().item(), rel=1e-5)


Q, K = torch.ones(2, 4, 6, 8), torch.ones(2, 2, 6, 8)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"key": None}, TypeError, "key must be a tensor"),
        ({"query": torch.ones(8)}, ValueError, "query must have at least two axes"),
        ({"key": K, "value": K}, ValueError, "enable_gqa=True"),
        ({"key": Q[:, :3], "value": Q[:, :3], "enable_gqa": True}, ValueError, "not a multiple of key's 3"),
        ({"value": Q.double()}, TypeError, "value is torch.float64"),
        ({"key": Q[..., :4]}, ValueError, "key has head dimension 4"),
        ({"value": Q[:, :, :3]}, ValueError, "value has length 3"),
        ({"key": torch.ones(3, 4, 6, 8)}, ValueError, "differ in batch size"),
        ({"align": "top"}, ValueError, "align must be"),
        ({"window_size": 4}, TypeError, "window_size must be a pair"),
        ({"window_size": (1.5, 0)}, TypeError, r"window_size\[0\] must be an integer"),
        ({"window_size": (-2, 0)}, ValueError, "window_size takes"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p"),
        ({"sinks": torch.ones(2)}, ValueError, "sinks must hold one logit per query head"),
        ({"document_ids": torch.ones(2, 6)}, TypeError, "document_ids must be int32 or int64"),
        ({"document_ids": torch.ones(2, 5, dtype=torch.int64)}, ValueError, r"document_ids must be \[B, S\]"),
        ({"attn_mask": causal_lower_right(5, 6)}, ValueError, "attn_mask is for the lengths"),
        ({"attn_mask": causal_lower_right(6, 6), "is_causal": True}, ValueError, "neither is_causal nor align"),
        ({"attn_mask": torch.ones(5, 5) > 0}, ValueError, "attn_mask has shape"),
        ({"attn_mask": torch.ones(6, 6, dtype=torch.int64)}, TypeError, "attn_mask must be"),
    ],
)
def test_invalid_input_names_the_argument(change, error, words):
    with pytest.raises(error, match=words):
        jg.attention(**{"query": Q, "key": Q, "value": Q} | change)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"query": Q[..., :4, :]}, ValueError, "query"),
        ({"cu_seq_q": [0, 6]}, TypeError, "cu_seq_q must be a tensor"),
        ({"cu_seq_k": torch.tensor([0, 3, 6])}, ValueError, r"must both be \[N \+ 1\]"),
        ({"cu_seq_k": torch.tensor([0.0, 6.0])}, TypeError, "cu_seq_k must be int32"),
        ({"max_q": 2.5}, TypeError, "max_q must be an integer"),
        ({"max_k": 5}, RuntimeError, "longer than max_k"),
        ({"cu_seq_q": torch.tensor([0, 7]), "max_q": 7}, RuntimeError, "cu_seq_q must"),
        ({"cu_seq_k": torch.tensor([4, 2])}, RuntimeError, "cu_seq_k must"),
    ],
)
def test_invalid_packed_input_names_the_argument(change, error, words):
    q, offsets = torch.ones(6, 4, 8), torch.tensor([0, 6])
    valid = {"query": q, "key": q, "value": q, "cu_seq_q": offsets, "cu_seq_k": offsets, "max_q": 6, "max_k": 6}
    with pytest.raises(error, match=words):
        jg.varlen_attention(**valid | change)


def test_threads_on_the_fallback_leave_torchs_back_ends_as_they_were(monkeypatch):
    """Left to overlap, the first to enter would leave first, and the second would restore cuDNN as off."""
    attend, entered = F.scaled_dot_product_attention, threading.Event()

    def slow(*args, **kwargs):
        entered.set()
        time.sleep(0.1)
        return attend(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", slow)
    x = torch.randn(1, 1, 4, 8, dtype=torch.float64)
    call = functools.partial(jg.attention, x, x, x, torch.eye(4, dtype=torch.bool))
    (first := threading.Thread(target=call)).start()
    assert entered.wait(60)
    time.sleep(0.03)
    call()
    first.join()
    assert torch.backends.cuda.cudnn_sdp_enabled()
