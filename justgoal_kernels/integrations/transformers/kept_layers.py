"""Spends the memory that the padding would have taken on the last layers' activations, which are then not recomputed.

An unpatched backward recomputes one layer at a time, on all positions of the batch. If the packed row is n times as
short, n layers save no more than that one does.
"""

from typing import Any

import torch
from torch import nn

from ... import _compat
from ..patch import spare
from ..patch.fastpath import Known, SitePath, note
from ..patch.fp8 import settings as fp8
from ..patch.guards import PLAN
from ..patch.probe import Refused
from . import calls, masks, replay, versions
from .packing import Packing
from .rows import rows_of

PART = "kept_layers"


def _require_room(backbone: Any, layers: list[nn.Module], device: str) -> None:
    """Raises `Refused` unless what these layers save shrinks with the row, and nothing else needs their checkpoints."""
    if spare.is_claimed():
        raise Refused("an earlier forward holds the spare memory")
    casts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != backbone.dtype
    if casts or fp8.is_on(backbone.__dict__[PLAN].skip):
        raise Refused("each layer would keep cast or quantised copies of its weights")
    if _compat.saved_tensors_hooks(True) or any(map(_compat.is_managed_by_fsdp, layers)):
        raise Refused("saved-tensor hooks or FSDP manage its memory")
    if any((versions.checkpoint_options(layer) or {}).get("use_reentrant") is not False for layer in layers):
        raise Refused("its layers are checkpointed in another way than torch's non-reentrant one")


def _chosen(backbone: Any, packing: Any) -> list[nn.Module]:
    """A graph's pool is not shared with the head, so graphs have no memory to spare. Raises `Refused`."""
    if not (isinstance(packing, Packing) and packing.lean_head and torch.is_grad_enabled()) or replay.is_running():
        return []
    checkpointed = [layer for layer in calls.layers_of(backbone) if versions.is_checkpointed(layer)]
    if layers := checkpointed[::-1][: packing.shape.numel() // packing.mask.numel()]:
        _require_room(backbone, layers, packing.mask.device.type)
        note(backbone, PART, None)
    return layers


def _around(forward: Any, known: Known) -> Any:
    def keeping_layers(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            layers = [] if torch.compiler.is_compiling() else _chosen(self, rows_of(kwargs.get("attention_mask")))
        except Refused as refusal:
            note(self, PART, str(refusal))
            layers = []
        if not layers:
            return forward(self, *args, **kwargs)
        with versions.without_checkpoints(layers):
            output = forward(self, *args, **kwargs)
        output["last_hidden_state"] = spare.claiming(output["last_hidden_state"])
        return output

    return keeping_layers if calls.parameters(known) else None


# PEFT's own code for adapted experts keeps a copy of their weights.
PATH = SitePath(PART, (), masks.makers, also=("attention", "masks", "padding", "experts"), around=_around)
