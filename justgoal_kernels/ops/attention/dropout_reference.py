"""The meaning of attention with dropout, in plain torch. Its mask is a function of the seeds that it is given."""

from typing import Any, NamedTuple

from torch import Tensor

from ...runtime.specs.definition import Tensors
from . import reference


class Forward(NamedTuple):
    """query is [B, H, Sq, D], key [B, Hk, Sk, D] and value [B, Hk, Sk, Dv], with H a multiple of Hk.

    seeds holds random int32, first [B, H, Sq] for the queries and then [B, Hk, Sk] for the keys. A query with the seed
    r keeps its weight on a key with the seed c if 2 r c + r + c, wrapped to int32, is at least
    int(dropout_p * 2**32) - 2**31. Kept weights are divided by 1 - dropout_p, with 0 < dropout_p < 1. The lse is that
    of all weights.

    The last axis has stride 1, the row stride is below 2**23, and other strides are free. Query i sees key j when
    -left <= j - (i + shift) <= right, where a limit of -1 is no limit, and shift is Sk - Sq if bottom_right, else 0.
    document_ids [B, S] also confines it to its run of equal ids, and id -1 sees nothing. Padding and any document may
    hold NaN or infinity, also in the incoming gradients, which must reach no other document. softcap is 0 for none.
    sinks is [H].

    attn_mask is [B or 1, H or 1, Sq or 1, Sk or 1] in any strides. A boolean one also hides the keys where it is False.
    Any other, in float32 or the query's dtype, is added to the capped scores in float32; it may hold -inf, and the
    lowest finite number.

    Fills output [B, H, Sq, Dv], in free strides, and lse [B, H, Sq], contiguous float32, in natural logarithms. A row
    that sees nothing has zero output, and its lse is the sink or -inf.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    sinks: Tensor | None
    document_ids: Tensor | None
    seeds: Tensor
    scale: float
    left: int
    right: int
    bottom_right: bool
    softcap: float
    dropout_p: float
    return_lse: bool


class Backward(NamedTuple):
    """The forward's inputs and outputs, with grad_output in free strides and grad_lse contiguous or None.

    Fills grad_query, grad_key and grad_value, in free strides, and grad_sinks. An output that is not wanted is None;
    grad_key and grad_value are wanted together. Rows that see nothing, or that nothing sees, get zeros. Where an
    additive attn_mask has put a row's lse below SWAMPED, that row's weights are divided by their sum.
    """

    grad_output: Tensor
    grad_lse: Tensor | None
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    sinks: Tensor | None
    document_ids: Tensor | None
    seeds: Tensor
    output: Tensor
    lse: Tensor
    scale: float
    left: int
    right: int
    bottom_right: bool
    softcap: float
    dropout_p: float
    return_lse: bool
    need_query: bool
    need_key: bool
    need_value: bool
    need_sinks: bool


def without_seeds(a: Forward | Backward) -> Any:
    """The same call, as inputs of `attention`."""
    kind = reference.Forward if isinstance(a, Forward) else reference.Backward
    values = a._asdict() | {"cu_seq_q": None, "cu_seq_k": None, "max_q": 0, "max_k": 0}
    return kind._make([values[name] for name in kind._fields])


def kept(a: Forward | Backward, rows: slice) -> Tensor:
    """[B, H, rows, Sk]: the weights that are not dropped.

    The rule multiplies the odd numbers 2 r + 1 and 2 c + 1, modulo 2**33. Those form a group, so for uniform seeds any
    weights that close no loop of rows and columns are independent. It costs a kernel one multiply-add for each.
    """
    queries, keys = a.query.shape[:3], a.key.shape[:3]
    of_queries, of_keys = a.seeds.long().split([queries.numel(), keys.numel()])
    r = of_queries.view(queries)[:, :, rows, None]
    c = of_keys.view(keys).repeat_interleave(queries[1] // keys[1], 1)[:, :, None]
    return ((2 * r + 1) * c + r).int() >= int(a.dropout_p * 2**32) - 2**31


def _dropout(a: Forward | Backward) -> reference.Dropout:
    return reference.Dropout(lambda weights, rows: weights * kept(a, rows), 1 - a.dropout_p)


def forward(a: Forward) -> tuple[Tensor, Tensor]:
    return reference.forward(without_seeds(a)._replace(dropout_p=0.0), dropout=_dropout(a))


def backward(a: Backward) -> Tensors:
    return reference.backward(without_seeds(a), _dropout(a))
