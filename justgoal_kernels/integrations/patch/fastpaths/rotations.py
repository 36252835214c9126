"""The ways in which models write a rotary embedding, and the probe that finds which one a call computes."""

import ast
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._compat import any_autocast
from ....ops.rotary.rope import rope
from .. import probe
from ..probe import Refused, noise

_WHAT = "a rotation of heads by cos and sin, or by complex angles"
_AXES = (("BHSD", "BSW"), ("BHSD", "SW"), ("BSHD", "BSW"), ("BSHD", "SW"), ("BSHD", "S1W"), ("SHD", "SW"))
_BATCH, _LENGTH, _DIM = 2, 5, 16  # of the probe's heads


class Rotation(NamedTuple):
    """Of q and k as [B, H, S, D], by cos and sin as [B or 1, S, width]."""

    interleaved: bool
    channels: int  # that one value of cos turns
    promotes: bool = False  # a wider cos widens the results

    def run(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return rope(q, k, cos, sin, rotary_dim=self.channels * cos.shape[-1], interleaved=self.interleaved)

    def takes(self, q: Any, k: Any, cos: Any, sin: Any) -> bool:
        """Whether the tensors are like those of the probe."""
        if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(cos, Tensor)):
            return False
        if (q.ndim, k.ndim, cos.ndim) != (4, 4, 3) or q.dtype != k.dtype or cos.shape != sin.shape:
            return False
        (batch, _, length, dim), (rows, positions, _) = q.shape, cos.shape
        if (batch, length, dim) != (k.shape[0], k.shape[2], k.shape[3]) or positions != length:
            return False
        # Under autocast, attention would narrow the widened results again.
        return (rows == 1 or rows == batch) and (q.dtype == cos.dtype or not self.promotes or any_autocast())


class Arguments(NamedTuple):
    """How a forward calls the function. Its operands are all that it does not spell as a constant keyword."""

    positional: int
    keywords: tuple[str, ...] = ()
    constants: tuple[tuple[str, Any], ...] = ()

    @staticmethod
    def of(call: ast.Call) -> "Arguments | None":
        if any(isinstance(arg, ast.Starred) for arg in call.args) or not all(each.arg for each in call.keywords):
            return None
        given = {str(each.arg): each.value for each in call.keywords}
        constants = {name: node.value for name, node in given.items() if isinstance(node, ast.Constant)}
        keywords = tuple(name for name in given if name not in constants)
        return Arguments(len(call.args), keywords, tuple(constants.items()))

    def operands(self, args: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        return [*args, *[keywords[name] for name in self.keywords]]

    def call(self, function: Any, *operands: Any) -> Any:
        """Those that are missing at the end are None."""
        given = [*operands, *[None] * (self.positional + len(self.keywords) - len(operands))]
        keywords = dict(zip(self.keywords, given[self.positional :], strict=True))
        return function(*given[: self.positional], **keywords, **dict(self.constants))


class Layout(NamedTuple):
    """A call's operands: the heads, then the tables, and then only None."""

    heads: int = 2  # q and k, or one of them
    tables: tuple[str, ...] = ("cos", "sin")
    axes: str = "BHSD"
    table_axes: str = "BSW"  # or "SW", or "S1W"

    @property
    def ranks(self) -> tuple[int, int]:
        return len(self.axes), len(self.table_axes)

    def heads_first(self, x: Tensor) -> Tensor:
        if self.axes == "BHSD":
            return x
        return (x if self.axes == "BSHD" else x.unsqueeze(0)).transpose(1, 2)

    def as_given(self, x: Tensor) -> Tensor:
        if self.axes == "BHSD":
            return x
        return x.transpose(1, 2) if self.axes == "BSHD" else x.transpose(1, 2).squeeze(0)

    def cos_and_sin(self, tables: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.tables == ("complex",):
            tables = torch.view_as_real(tables[0].resolve_conj()).unbind(-1)
        elif self.tables == ("sin", "cos"):
            tables = tables[::-1]
        if self.table_axes == "BSW":
            return tables
        return [each.unsqueeze(0) if self.table_axes == "SW" else each.transpose(0, 1) for each in tables]

    def fits(self, table: Any, x: Tensor) -> bool:
        if not (isinstance(table, Tensor) and table.ndim == len(self.table_axes) and table.device == x.device):
            return False
        kind = table.is_complex() if self.tables == ("complex",) else table.is_floating_point()
        return kind and (self.table_axes != "S1W" or table.shape[1] == 1)


class Form(NamedTuple):
    """How a call comes down to a `Rotation`."""

    arguments: Arguments
    layout: Layout
    rotation: Rotation
    first_half: bool = False  # of each table is all that it reads
    unzips: bool = False  # it reads pairs of neighbours, and writes them as two halves
    trailing: bool = False  # the last channels turn
    partial: bool = True  # it takes tables that leave some channels as they are
    cuts_tables: bool = False  # it takes tables for more positions than the heads have
    others: tuple["Form", ...] = ()  # for operands with other numbers of axes, which it may take too

    @property
    def is_plain(self) -> bool:
        """Whether the call is the rotation's own, `f(q, k, cos, sin)`."""
        same = self.arguments == Arguments(4) and self.layout == Layout()
        return same and not (self.first_half or self.unzips or self.trailing or self.cuts_tables)

    def fitted(self, operands: Sequence[Any]) -> "Form":
        """This form, or the one of its `others` whose layout has the operands' numbers of axes."""
        x, table = operands[0], operands[self.layout.heads]
        if isinstance(x, Tensor) and isinstance(table, Tensor):
            for other in self.others:
                if other.layout.ranks == (x.ndim, table.ndim):
                    return other
        return self

    def standard(self, operands: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor, Tensor] | None:
        """q, k, cos and sin, or None for operands that are not like those of the probe."""
        layout, count = self.layout, self.layout.heads + len(self.layout.tables)
        heads, tables = operands[: layout.heads], operands[layout.heads : count]
        if any([each is not None for each in operands[count:]]):
            return None
        if not all([isinstance(x, Tensor) and x.ndim == len(layout.axes) and x.is_floating_point() for x in heads]):
            return None
        if not all([layout.fits(table, heads[0]) for table in tables]):
            return None
        q, (cos, sin) = layout.heads_first(heads[0]), layout.cos_and_sin(tables)
        # The op takes two tensors, so a lone one brings one of its heads again.
        k = layout.heads_first(heads[1]) if layout.heads == 2 else q.detach()[:, :1]
        if self.cuts_tables:
            cos, sin = cos[:, : q.shape[2]], sin[:, : q.shape[2]]
        if self.first_half:
            cos, sin = cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]
        turning = self.rotation.channels * cos.shape[-1]
        fits = turning == q.shape[3] or (self.partial and 0 < turning < q.shape[3])
        return (q, k, cos, sin) if fits and turning % 2 == 0 and self.rotation.takes(q, k, cos, sin) else None

    def results(self, q: Tensor, k: Tensor) -> Any:
        return self.layout.as_given(q) if self.layout.heads == 1 else (self.layout.as_given(q), self.layout.as_given(k))

    def run(self, *operands: Any) -> Any:
        """The call's result, or None for operands that are not like those of the probe."""
        if (tensors := self.standard(operands)) is None:
            return None
        q, k, cos, sin = tensors
        if self.unzips:
            q, k = _unzipped(q), _unzipped(k)
        if not self.trailing:
            return self.results(*self.rotation.run(q, k, cos, sin))
        kept = q.shape[3] - self.rotation.channels * cos.shape[-1]
        (q_kept, q), (k_kept, k) = [x.split([kept, x.shape[3] - kept], -1) for x in (q, k)]
        q, k = self.rotation.run(q, k, cos, sin)
        return self.results(torch.cat([q_kept, q], -1), torch.cat([k_kept, k], -1) if self.layout.heads == 2 else k)


def _unzipped(x: Tensor) -> Tensor:
    """The even channels, and then the odd ones."""
    return x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)


def _layouts(operands: int) -> Iterator[Layout]:
    for heads, tables in itertools.product((2, 1), (("cos", "sin"), ("complex",), ("sin", "cos"))):
        if heads + len(tables) <= operands:
            yield from (Layout(heads, tables, *axes) for axes in _AXES)


def _draw(layout: Layout, width: int, positions: int = _LENGTH) -> list[Tensor]:
    """No two axes are equally long, so that a function cannot take one for another."""
    batch = _BATCH if "B" in layout.axes else 1
    heads = [layout.as_given(noise(batch, count, _LENGTH, _DIM)).contiguous() for count in (6, 3)[: layout.heads]]
    shape = [{"B": batch, "S": positions, "1": 1, "W": width}[axis] for axis in layout.table_axes]
    if layout.tables == ("complex",):
        return [*heads, torch.complex(noise(*shape), noise(*shape))]
    return [*heads, noise(*shape), noise(*shape)]


def _forms(arguments: Arguments, layout: Layout) -> Iterator[Form]:
    """The plainest first."""
    for trailing, unzips in ((False, False), (False, True), (True, False)):
        for interleaved, (channels, first_half) in itertools.product(
            (False, True), ((1, False), (2, False), (2, True))
        ):
            yield Form(arguments, layout, Rotation(interleaved, channels), first_half, unzips, trailing)


def _difference(form: Form, function: Any, operands: list[Tensor]) -> str | None:
    return "results" if form.standard(operands) is None else probe.difference(form.run, function, operands)


def _with_limits(form: Form, function: Any, samples: list[list[Tensor]]) -> Form:
    """Finds what else the function takes, and the dtype of its results."""
    count, width = form.layout.heads, samples[0][-1].shape[-1]
    longer = _draw(form.layout, width, _LENGTH + 2)
    cuts = probe.accepts(function, *longer) and not _difference(form._replace(cuts_tables=True), function, longer)
    halves = [*(x.bfloat16() for x in samples[0][:count]), *samples[0][count:]]
    keeps_dtype = probe.accepts(function, *halves) and function(*halves)[0].dtype == torch.bfloat16
    partial = any([form._replace(partial=False).standard(operands) is None for operands in samples])
    return form._replace(rotation=form.rotation._replace(promotes=not keeps_dtype), partial=partial, cuts_tables=cuts)


def confirm(function: Any, arguments: Arguments) -> Form:
    """The op must agree with the function at every width of the tables that the function takes. Raises `Refused`."""
    function = functools.partial(arguments.call, function)
    layouts = list(_layouts(arguments.positional + len(arguments.keywords)))
    if not layouts:
        raise Refused(f"it has too few arguments for {_WHAT}")

    @functools.cache
    def samples(layout: Layout) -> list[list[Tensor]]:
        drawn = (_draw(layout, width) for width in (_DIM, _DIM // 2, _DIM // 4))
        return [operands for operands in drawn if _gives_heads(function, operands, layout.heads)]

    def candidates() -> Iterator[Form]:
        for layout in filter(samples, layouts):
            yield from _forms(arguments, layout)
        if not any(map(samples, layouts)):
            function(*_draw(layouts[0], _DIM))  # for the report, which quotes its error

    def trials(form: Form) -> Iterator[str | None]:
        return (_difference(form, function, operands) for operands in samples(form.layout))

    form = probe.first_match(candidates(), trials, _WHAT)
    alike = (form._replace(layout=each) for each in layouts if each[:2] == form.layout[:2])
    others = [] if form.is_plain else [each for each in alike if each.layout.ranks != form.layout.ranks]
    agreeing = [form, *(each for each in others if samples(each.layout) and not any(trials(each)))]
    first, *rest = (_with_limits(each, function, samples(each.layout)) for each in agreeing)
    return first._replace(others=tuple(rest))


def _gives_heads(function: Any, operands: list[Tensor], count: int) -> bool:
    """Whether the function takes the operands, and returns a tensor, or for q and k a tuple of two."""
    try:
        result = function(*(each.clone() for each in operands))
    except Exception:
        return False
    return isinstance(result, Tensor) if count == 1 else type(result) is tuple and len(result) == count
