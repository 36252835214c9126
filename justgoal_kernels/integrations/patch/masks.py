"""Describes transformers' causal masks by documents and a window, so that no dense one is built."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask
from transformers.utils import is_tracing


class CausalMask(NamedTuple):
    """For queries and keys of one length."""

    document_ids: Tensor | None
    window: int  # keys seen before the diagonal, or -1
    # Only in a trace, which cannot look at the padding:
    keys: Tensor | None = None  # [B, 1, 1, S], false at the padding
    gaps: Tensor | None = None  # on the CPU: whether any lies between tokens, which the ids do not show

    @property
    def ndim(self) -> int:
        """`generate` hands masks back to the model, which prepares those with two axes."""
        return 4

    def dense(self, length: int, device: torch.device) -> Tensor:
        seen = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).tril()
        seen = seen if self.window < 0 else seen.triu(-self.window)
        seen = seen if self.keys is None else seen & self.keys
        if (ids := self.document_ids) is None:
            return seen
        return seen & ((ids[:, :, None] == ids[:, None, :]) & (ids >= 0)[:, None, :])[:, None]


def _is_causal(function: Callable[..., Any], options: dict[str, Any]) -> bool:
    """Whether it is the causal mask, cut down only by windows, chunks or packing. Other overlays need vmap."""
    if function is causal_mask_function:
        return bool(options.get("allow_is_causal_skip", True))  # a model that forbids it needs a tensor
    special = options.get("use_vmap") or "allow_is_bidirectional_skip" in options
    return not special and function.__name__ == "and_mask"


def _documents(function: Callable[..., Any], batch: int, length: int, device: Any) -> Tensor:
    """A document starts wherever a token does not see the one before it."""
    rows, tokens = torch.arange(batch, device=device)[:, None], torch.arange(1, length, device=device)[None]
    joined = function(rows, rows.new_zeros(()), tokens, tokens - 1).expand(batch, -1)
    return F.pad((~joined).cumsum(-1, dtype=torch.int32), (1, 0))


def _confined(ids: Tensor | None, inside: Tensor) -> Tensor:
    return inside.int() - 1 if ids is None else ids.masked_fill(~inside, -1)


def describe(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Any = None,
    **options: Any,
) -> Any:
    """transformers' mask interface: a `CausalMask`, or else what its `sdpa` would get."""
    if isinstance(attention_mask, CausalMask):
        return attention_mask

    def dense() -> Any:
        return sdpa_mask(batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask, **options)

    fresh = all(isinstance(offset, int) and offset == 0 for offset in (q_offset, kv_offset))
    fits = attention_mask is None or attention_mask.shape == (batch_size, q_length)
    if not (fresh and fits and q_length == kv_length and q_length > 1 and _is_causal(mask_function, options)):
        return dense()
    size, ids = options.get("local_size"), None
    window = -1 if size is None or size >= q_length else size - 1
    chunked = size is not None and size != getattr(options.get("config"), "sliding_window", None)
    if chunked or not options.get("allow_is_causal_skip", True):
        ids = _documents(mask_function, batch_size, q_length, options.get("device", "cpu"))
    if attention_mask is not None:
        # Padding between tokens would split a sequence in two.
        starts = attention_mask[:, 0] + (attention_mask[:, 1:] & ~attention_mask[:, :-1]).sum(-1)
        whole = (starts <= 1).all()
        if is_tracing(attention_mask):
            before = attention_mask.cumsum(-1)
            inside = (before > 0) & (attention_mask | (before < before[:, -1:]))
            gaps = (~whole).cpu() if torch.compiler.is_compiling() else None
            return CausalMask(_confined(ids, inside), window, attention_mask[:, None, None], gaps)
        unbroken, full = torch.stack([whole, attention_mask.all()]).tolist()
        if not unbroken:
            return dense()
        ids = ids if full else _confined(ids, attention_mask)
    return None if ids is None and window < 0 else CausalMask(ids, window)
