"""Makes the inputs of `attention` from a case's settings."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.specs.cases import Draw
from .reference import Forward


def _document_ids(draw: Draw, batch: int, length: int, dtype: torch.dtype) -> Tensor:
    """Runs of every size, with ids that recur, and padding on the left, inside and on the right."""
    samples: list[list[int]] = []
    for _ in range(batch):
        ids: list[int] = []
        for run in itertools.cycle(draw.random.sample([0, 1, -1, 0, 2, -1, 1], 7)):
            if len(ids) >= length:
                break
            ids += [run] * draw.random.choice([1, 5, 64, draw.random.randint(1, 200), draw.random.randint(1, length)])
        samples.append([3, 3, *ids][:length] if len(samples) == 0 else ids[:length])
    return draw.integers(samples, dtype)


def _mask(draw: Draw, pattern: str, sizes: Sequence[int], dtype: torch.dtype, hidden: float) -> Tensor:
    """A mask of these four sizes. An additive one holds `hidden` where a boolean one is False.

    "padding" hides up to half of the keys on the left, and "causal padding" the future too. "blocks" has empty, full
    and speckled blocks that fit no tile, and a first row that sees nothing. "bias" hides nothing.
    """
    batch, heads, length, key_length = sizes
    if draw.device == "meta":
        return torch.empty(sizes, dtype=dtype, device="meta")
    if pattern == "bias":
        return draw.normal(sizes, dtype)
    rows, keys = torch.arange(length, device=draw.device)[:, None], torch.arange(key_length, device=draw.device)
    if pattern == "blocks":
        edge = min(150, max(length, key_length) // 4 + 1)
        blocks = draw.normal((batch, heads, length // edge + 1, key_length // edge + 1), torch.float32, 0.0, 10.0)
        seen = blocks[:, :, rows // edge, keys // edge] + draw.normal(sizes, torch.float32) > 0
        seen[..., -1] |= key_length > 1
        seen[..., 0, :] &= length == 1
        values = draw.normal(sizes, torch.float32)
    else:
        padding = draw.integers([key_length * (index + 1) // (2 * batch) for index in range(batch)], torch.int64)
        seen = (keys >= padding[:, None, None, None]).expand(sizes)
        seen = seen & (keys <= rows + key_length - length) if pattern == "causal padding" else seen.contiguous()
        values = torch.zeros((), device=draw.device)
    return seen if dtype == torch.bool else values.to(dtype).masked_fill(~seen, hidden)


def example(
    draw: Draw,
    batch: int = 2,
    length: int = 1024,
    key_length: int | None = None,
    heads: int = 4,
    key_heads: int = 2,
    dim: int = 128,
    value_dim: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    left: int = -1,
    right: int = 0,
    bottom_right: bool = False,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: torch.dtype | None = None,
    documents: torch.dtype | None = None,
    sequences: Sequence[int] | int | None = None,
    key_sequences: Sequence[int] | None = None,
    tail: int = 0,
    score_shift: float = 0.0,
    return_lse: bool = False,
    mask: str | None = None,
    mask_axes: str = "b1qk",
    mask_dtype: torch.dtype = torch.bool,
    lowest: bool = False,
    spoiled_padding: bool = False,
) -> Forward:
    """`sequences` packs sequences of these lengths, or so many of random lengths, followed by `tail` rows of NaN.

    `mask` names a pattern of `_mask`. `mask_axes` ends "bhqk", with 1 for each axis that is broadcast. With `lowest`
    an additive mask hides keys by its lowest finite value, as transformers does, rather than by -inf.
    With `spoiled_padding`, the rows whose document id is -1 hold NaN and infinity.
    """
    offsets: list[Tensor | None] = [None, None]
    longest = [0, 0]
    shapes = [(batch, heads, length), (batch, key_heads, length if key_length is None else key_length)]
    if sequences is not None:
        lengths = (
            [draw.random.randint(1, length) for _ in range(sequences)] if isinstance(sequences, int) else sequences
        )
        both = (lengths, key_sequences or lengths)
        offsets = [draw.integers([0, *itertools.accumulate(each)], torch.int32) for each in both]
        longest = [max(each) for each in both]
        shapes = [(sum(each) + tail, count) for each, count in zip(both, (heads, key_heads), strict=True)]  # type: ignore[misc]
    query, key = draw.data((*shapes[0], dim), dtype), draw.data((*shapes[1], dim), dtype)
    value = draw.data((*shapes[1], value_dim or dim), dtype)
    scale = dim**-0.5 if scale is None else scale
    if score_shift:
        query[..., 0], key[..., 0] = 16.0, score_shift / scale / 16
    if tail:
        query[-tail:] = key[-tail:] = value[-tail:] = torch.nan
    attn_mask = None
    if mask:
        full = zip((*query.shape[:3], key.shape[2]), mask_axes.rjust(4, "1"), strict=True)
        sizes = [1 if axis == "1" else size for size, axis in full]
        attn_mask = _mask(draw, mask, sizes, mask_dtype, torch.finfo(mask_dtype).min if lowest else -torch.inf)
        attn_mask = attn_mask.view(sizes[4 - len(mask_axes) :])
        attn_mask = attn_mask.mT.contiguous().mT if draw.layout == "transposed" else attn_mask
    args = Forward(
        query=query,
        key=key,
        value=value,
        attn_mask=attn_mask,
        sinks=None if sinks is None else draw.normal((heads,), sinks, 1.0, 2.0),
        document_ids=None if documents is None else _document_ids(draw, batch, length, documents),
        cu_seq_q=offsets[0],
        cu_seq_k=offsets[1],
        max_q=longest[0],
        max_k=longest[1],
        scale=scale,
        left=left,
        right=right,
        bottom_right=bottom_right or sequences is not None,
        softcap=softcap,
        dropout_p=0.0,
        return_lse=return_lse,
    )
    if spoiled_padding and args.document_ids is not None and draw.device != "meta":
        for tensor, junk in ((query, torch.inf), (key, torch.nan), (value, -torch.inf)):
            tensor.masked_fill_(args.document_ids[:, None, :, None] == -1, junk)
    return args
