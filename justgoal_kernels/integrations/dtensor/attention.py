"""Attention on shards. Ranks that share a sequence trade it for heads, attend, and trade back (DeepSpeed-Ulysses).

Each rank then sees whole sequences, so masks, documents and windows need nothing of their own.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...ops.attention.api import run
from ...runtime.dispatch.dispatcher import Dispatcher
from .exchange import exchange
from .split import Axes, Split, shard_sizes

_HEADS, _SEQUENCE = "heads", "sequence"
_DENSE: Axes = {"batch": -4, _HEADS: -3, _SEQUENCE: -2}
_PACKED: Axes = {_HEADS: -2, _SEQUENCE: -3}
_LSE: Axes = {"batch": -3, _HEADS: -2, _SEQUENCE: -1}


class _Share(NamedTuple):
    """The heads that one rank works on."""

    queries: range
    keys: range


def _balanced(whole: range, parts: int) -> list[range]:
    return [whole[part * len(whole) // parts : (part + 1) * len(whole) // parts] for part in range(parts)]


def _deal(heads: int, key_heads: int, ranks: int) -> list[_Share]:
    """Each rank gets whole groups of query heads. If those are too few, it gets part of one, and a copy of its key."""
    group, shares = heads // key_heads, []
    parts = min(key_heads, ranks)
    for keys, holders in zip(_balanced(range(key_heads), parts), _balanced(range(ranks), parts), strict=True):
        queries = range(keys.start * group, keys.stop * group)
        shares += [_Share(part, keys) for part in _balanced(queries, len(holders))]
    return shares


class _AttentionSplit(Split):
    """Divides the sequence wherever the exchange leaves every rank a query head."""

    def __init__(self, args: Any, axes: Axes) -> None:
        self._places = axes
        others: dict[str, Axes] = {
            "attn_mask": {"batch": -4, _HEADS: -3},
            "sinks": {_HEADS: 0},
            "document_ids": {"batch": 0},
        }
        super().__init__(args, dict.fromkeys(("query", "key", "value"), axes) | others)

    def _divides(self, axis: Hashable, index: int) -> bool:
        if axis != _SEQUENCE and not super()._divides(axis, index):
            return False
        axes = [*self.axes, axis]
        return _SEQUENCE not in axes or (self._is_regular() and self._has_enough_heads(axes))

    def _is_regular(self) -> bool:
        """Whether keys and values have the same heads, and neither a sequence nor the query's heads can broadcast."""
        q, k, v = self._args[:3]
        heads, sequence = self._places[_HEADS], self._places[_SEQUENCE]
        if min(q.ndim, k.ndim, v.ndim) < 3 or min(q.size(heads), q.size(sequence), k.size(sequence)) < 2:
            return False
        return k.size(heads) == v.size(heads) > 0

    def _has_enough_heads(self, axes: Sequence[Hashable]) -> bool:
        """Looks at every rank's share, since all must come to the same answer."""
        heads, key_heads = (tensor.size(self._places[_HEADS]) for tensor in self._args[:2])
        counts = {heads}
        for ranks in itertools.compress(self.mesh.shape, [axis == _HEADS for axis in axes]):
            counts = {size for count in counts for size in shard_sizes(count, ranks)}
        held = {(count, max(count * key_heads // heads, 1)) for count in counts}
        for ranks in reversed([*itertools.compress(self.mesh.shape, [axis == _SEQUENCE for axis in axes])]):
            if min(held)[0] < ranks:
                return False
            held = {(len(share.queries), len(share.keys)) for each in held for share in _deal(*each, ranks)}
        return True


class _Trade:
    """The exchange along one dimension of the mesh. `lengths` are those of its ranks' queries and keys."""

    def __init__(self, local: Any, axes: Axes, group: Any, lengths: tuple[list[int], list[int]]) -> None:
        self._axes, self._group, (self._query_lengths, self._key_lengths) = axes, group, lengths
        self._shares = _deal(local.query.size(axes[_HEADS]), local.key.size(axes[_HEADS]), group.size())

    def to_heads(self, local: Any) -> Any:
        queries, keys = zip(*self._shares, strict=True)
        own, mask = queries[self._group.rank()], local.attn_mask
        if mask is not None and mask.ndim > 2 and mask.size(-3) > 1:
            mask = mask.narrow(-3, own.start, len(own))
        return local._replace(
            query=self._scatter_heads(local.query, queries, self._query_lengths),
            key=self._scatter_heads(local.key, keys, self._key_lengths),
            value=self._scatter_heads(local.value, keys, self._key_lengths),
            attn_mask=mask,
            sinks=None if local.sinks is None else local.sinks[own.start : own.stop],
        )

    def _scatter_heads(self, tensor: Tensor, heads: Sequence[range], lengths: list[int]) -> Tensor:
        """A key head may go to several ranks. Autograd then adds up their gradients."""
        distinct = list(dict.fromkeys(heads))
        pieces = dict(zip(distinct, tensor.split(list(map(len, distinct)), self._axes[_HEADS]), strict=True))
        return exchange([pieces[each] for each in heads], self._axes[_SEQUENCE], lengths, self._group)

    def to_sequence(self, result: Tensor, axes: Axes) -> Tensor:
        pieces = result.split(self._query_lengths, axes[_SEQUENCE])
        return exchange(pieces, axes[_HEADS], [len(share.queries) for share in self._shares], self._group)


def attend(dispatcher: Dispatcher, args: Any) -> Sequence[Tensor] | None:
    """None leaves the call to torch."""
    axes = _DENSE if args.cu_seq_q is None else _PACKED
    split = _AttentionSplit(args, axes)
    if args.dropout_p and split.dims(None):  # only DTensor's own random state gives replicas one mask
        return None
    local, trades = split.local_inputs(), []
    lengths = (split.nested_sizes(_SEQUENCE, tensor.size(axes[_SEQUENCE])) for tensor in (args.query, args.key))
    # A later dimension of the mesh cuts the shards of an earlier one, so its pieces are joined first.
    for index, queries, keys in reversed([*zip(split.dims(_SEQUENCE), *lengths, strict=True)]):
        trades.append(_Trade(local, axes, split.mesh.get_group(index), (queries, keys)))
        local = trades[-1].to_heads(local)
    results = []
    outputs = run(*dispatcher.op.forward.split(local))
    for result, places in zip(outputs, [axes, _LSE][: 1 + args.return_lse], strict=False):
        for trade in reversed(trades):
            result = trade.to_sequence(result, places)
        results.append(split.result(result, places))
    return results
