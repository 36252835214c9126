"""Attention on sequences that are sharded over the ranks."""

from functools import partial

import support
import torch
from support import DEVICE, HALF, assert_near, leaf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard

import justgoal_kernels as jg

from .compare import assert_sharded, spread, traffic, whole

R, HEADS, SEQUENCE = Replicate(), Shard(1), Shard(2)


def operands(heads, key_heads, length, key_length=None, at=SEQUENCE, dtype=torch.float64, batch=1):
    """Query, key, value and sinks. The value has a head dimension of its own."""
    shapes = (heads, length, 16), (key_heads, key_length or length, 16), (key_heads, key_length or length, 32)
    return *[(leaf(batch, *shape, dtype=dtype), at) for shape in shapes], (leaf(heads, dtype=dtype), None)


def assert_attends(mesh, pairs, *, result=SEQUENCE, most=None, **options):
    """On the kernels in half precision, and on the fallback in float64."""
    options |= {"enable_gqa": True, "return_lse": True}

    def attend(q, k, v, sinks):
        return jg.attention(q, k, v, sinks=sinks, **options)

    oracle, strict = partial(support.naive_attention, **options), pairs[0][0].dtype == HALF
    assert_sharded(mesh, attend, oracle, *pairs, result=result, most=most, strict=strict)


def check_a_sharded_sequence_on_the_kernels(mesh):
    """Shards are uneven, and both a document and the window cross their border."""
    ids = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 2, -1]], device=DEVICE)
    pairs = operands(2 * mesh.size(), mesh.size(), 9, dtype=HALF)
    assert_attends(mesh, pairs, is_causal=True, window_size=(3, 0), document_ids=ids)


def check_every_way_to_deal_heads(mesh):
    """One key head for all, uneven parts of a group, and uneven numbers of groups."""
    ranks = mesh.size()
    for heads, key_heads in ((2 * ranks + 1, 1), (6 * ranks, 2), (2 * ranks + 2, ranks + 1), (ranks + 1, ranks + 1)):
        assert_attends(mesh, operands(heads, key_heads, 5), is_causal=True)


def check_masks_and_two_lengths(mesh):
    pairs = operands(8, 2, 5, 7, batch=2)
    assert_attends(mesh, pairs, is_causal=True, align="bottom_right", softcap=2.0)
    assert_attends(mesh, pairs, attn_mask=torch.rand(5, 7, device=DEVICE) > 0.3)
    (q, _), (k, _), value, _ = pairs
    assert_sharded(
        mesh,
        partial(jg.attention, enable_gqa=True),
        lambda q, k, v, bias: support.naive_attention(q, k, v, attn_mask=bias),
        *((q, SEQUENCE), (k, R), value, (leaf(8, 5, 7, dtype=q.dtype), Shard(1))),
        result=SEQUENCE,
        strict=False,
    )


def check_packed_sequences_across_ranks(mesh):
    bounds, options = [0, 2, 2, 8], {"is_causal": True, "enable_gqa": True, "return_lse": True}
    offsets = torch.tensor(bounds, device=DEVICE)
    assert_sharded(
        mesh,
        lambda q, k, v, sinks: jg.varlen_attention(q, k, v, offsets, offsets, 6, 6, sinks=sinks, **options),
        lambda *inputs: support.naive_varlen(*inputs, bounds, bounds, **options),
        *[(leaf(9, heads, 8, dtype=torch.float64), Shard(0)) for heads in (4, 2, 2)],
        (leaf(4, dtype=torch.float64), Shard(0)),
        result=Shard(0),
        strict=False,
    )


def check_memory_falls_with_the_ranks(mesh):
    """Nothing is gathered, and a rank keeps for the backward what one process would for its share of the heads."""

    def kept_bytes(*inputs):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.untyped_storage().nbytes()), int):
            jg.attention(*inputs, is_causal=True)
        return sum(sizes)

    alone = [leaf(1, 2 * mesh.size(), 4 * mesh.size(), 16) for _ in "qkv"]
    shards = [spread(tensor, mesh, SEQUENCE) for tensor in alone]
    with jg.strict():
        assert kept_bytes(*shards) * mesh.size() == kept_bytes(*alone)
        with traffic("_c10d_functional::all_to_all") as exchanged, torch.no_grad():
            jg.attention(*shards, is_causal=True)
    assert exchanged == [alone[0].numel() // mesh.size()] * 4
    pairs = [(tensor.double(), SEQUENCE) for tensor in alone]
    sizes = assert_sharded(mesh, jg.attention, support.naive_attention, *pairs, most=exchanged[0], strict=False)
    assert len(sizes) == 8


def check_a_sequence_with_too_few_heads_is_gathered(mesh):
    assert_attends(mesh, operands(1, 1, 5), result=R, is_causal=True)
    q, k, _, _ = operands(4, 2, 5)
    value = leaf(1, 1, 5, 16, dtype=torch.float64), SEQUENCE
    attend = partial(jg.attention, enable_gqa=True)
    assert_sharded(mesh, attend, support.naive_attention, q, k, value, result=R, strict=False)


def check_a_sequence_on_two_mesh_dimensions(mesh):
    grid = init_device_mesh(DEVICE, (mesh.size() // 2, 2) if mesh.size() > 1 else (1, 1))
    for at in ([Shard(0), SEQUENCE], [HEADS, SEQUENCE], [SEQUENCE, HEADS], [SEQUENCE, SEQUENCE]):
        assert_attends(grid, operands(12, 2, 7, at=at, batch=3), result=at, is_causal=True)


def check_a_sharded_sequence_in_other_modes(mesh):
    q, k, v = (tensor for tensor, _ in operands(4, 1, 6)[:3])
    attend, oracle = (partial(f, is_causal=True, enable_gqa=True) for f in (jg.attention, support.naive_attention))
    with torch.inference_mode():
        assert_near(whole(attend(*(spread(tensor, mesh, SEQUENCE) for tensor in (q, k, v)))), oracle(q, k, v))
    for function in (
        partial(torch.utils.checkpoint.checkpoint, attend, use_reentrant=False),
        torch.compile(attend, fullgraph=True, backend="aot_eager"),
    ):
        assert_sharded(mesh, function, oracle, *[(t, SEQUENCE) for t in (q, k, v)], result=SEQUENCE, strict=False)
