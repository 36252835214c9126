"""Runs a backbone on a padded batch's tokens alone, as one row of documents, where labels leave the rest unread."""

import contextlib
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from ..graphs import presumption
from ..patch.fastpath import Known, SitePath, note
from ..patch.probe import Refused
from . import calls, masks
from .implementations import SMALL_ROW, has_kernel
from .packing import Packing, kept_positions, packed_length
from .padding_probe import form_of, makeup_of, verdict_of
from .rows import OnHost, Rows, rows_of

PART = "padding"
_packed_last: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _require_plain_call(backbone: Any, given: dict[str, Any], rows: Rows, host: OnHost) -> None:
    if rows.images:
        raise Refused("it was given images")
    calls.require_plain_arguments(backbone, given)
    if not ((host.mask == 0) | (host.mask == 1)).all():
        raise Refused("its attention_mask holds other values than 0 and 1")


def _makeup_ahead(backbone: Any) -> Hashable:
    """Ahead of the wait, while the GPU still has work, for a backbone whose latest batch was packed. Or else None."""
    with contextlib.suppress(Refused):  # which matters only if this batch has padding too
        return makeup_of(backbone) if backbone in _packed_last and presumption.unconfirmed() is None else None
    return None


def _packing(
    backbone: Any, forward: Any, given: dict[str, Any], rows: Rows, host: OnHost, makeup: Hashable
) -> Packing | None:
    """None where too little would be dropped. Raises `Refused` where the padding may be needed."""
    kept = kept_positions(host, keep_holes=False)
    if packed_length(kept) >= kept.numel():
        return None
    _require_plain_call(backbone, given, rows, host)
    form, (batch, length) = form_of(given, kept.shape, rows.mask.device), kept.shape
    if (presumed := presumption.unconfirmed()) is None:
        verdict = verdict_of(backbone, forward, form, makeup)
    else:
        verdict = presumed.findings.verdict_of(backbone, forward, form)
    if verdict.refusal:
        raise Refused(verdict.refusal)
    if length > verdict.longest_without_holes:
        kept = kept_positions(host, keep_holes=True)
    if (count := packed_length(kept)) >= kept.numel():
        return None
    if count > SMALL_ROW and count**2 > batch * length**2 and not has_kernel(rows.mask, backbone.dtype):
        raise Refused("no attention kernel takes this dtype and device, and torch's would be slower on one long row")
    packing = Packing(host, kept, rows.mask.device)
    packing.lean_head = rows.lean_head
    return packing


def _around(forward: Any, known: Known) -> Any:
    if (names := calls.parameters(known)) is None:
        return None

    def without_padding(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (given := calls.arguments(names, args, kwargs)) is None:
            return forward(self, *args, **kwargs)
        rows, packing = rows_of(given.get("attention_mask")), None
        if rows is not None and not isinstance(rows, Packing):
            makeup = _makeup_ahead(self)
            _packed_last.discard(self)
            try:
                if (host := rows.on_host()) is None:
                    raise Refused("a graph is being captured or traced")
                if not host.mask.all():
                    calls.require_our_masks(known)
                    packing = _packing(self, forward, given, rows, host, makeup)
            except Refused as refusal:
                note(self, PART, str(refusal))
        if packing is None:
            return forward(self, *args, **kwargs)
        note(self, PART, None)
        _packed_last.add(self)
        return packing.outputs(forward(self, **packing.inputs(given) | {"use_cache": False}))

    return without_padding


PATH = SitePath(PART, (), masks.makers, also=("attention", "masks"), around=_around)
