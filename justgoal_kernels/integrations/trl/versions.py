"""All that is assumed of TRL's insides. Checked against 1.20 and 1.21.

A trainer gives its model a forward of TRL's own, with `add_fused_lm_head`. Called with `fused_lm_head=True`, that runs
the backbone and then a chunked head, which it finds among its globals. TRL is never imported here.
"""

import inspect
from collections.abc import Iterator
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

FUSED = "fused_lm_head"  # the keyword that asks for TRL's head
IGNORE_INDEX = -100
_FORWARD = "trl.trainer.utils", "_fused_forward"
_HEAD, _HEAD_MODULE = "_ChunkedLogProbFunction", "trl.kernels.chunked_logprob"
_COMPACTS = "_use_triton"  # where it says so, the forward selects the scored rows itself, and waits for the GPU
_TILE_ROWS = 4096
_OPTIONS = {"self", "args", "kwargs", FUSED, "labels", "shift_labels", "num_items_in_batch"}
_OPTIONS |= {"support_ids", "score_ids", "router_aux_loss_coef"}


class HeadInputs(NamedTuple):
    """Those of TRL's head, for N tokens."""

    hidden: Tensor  # [N, H]
    weight: Tensor
    bias: Tensor | None
    targets: Tensor  # [N], each a class
    temperature: float
    chunk_size: int
    softcap: float | None
    logit_scale: float  # ahead of the cap
    outputs: tuple[str, ...]  # the results that are wanted
    support_ids: Tensor | None  # [N, K]
    score_ids: Tensor | None  # [N, K]
    vocab_size: int | None = None  # the rows of a padded head that are scored; 1.20 does not pass it


class HeadResults(NamedTuple):
    log_probs: Tensor
    entropy: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None
    score_log_probs: Tensor | None = None


def is_fused_forward(function: Any) -> bool:
    if not isinstance(function, FunctionType):
        return False
    return (function.__globals__.get("__name__"), function.__code__.co_name) == _FORWARD


def unknown_options(forward: FunctionType) -> set[str]:
    return set(inspect.signature(forward, follow_wrapped=False).parameters) - _OPTIONS


def own_head(forward: FunctionType) -> Any:
    """The autograd function that the forward would apply now, or None if that is not TRL's."""
    head = forward.__globals__.get(_HEAD)
    steps = (getattr(head, name, None) for name in ("forward", "backward"))
    return head if all(getattr(step, "__globals__", {}).get("__name__") == _HEAD_MODULE for step in steps) else None


def with_head(forward: FunctionType, head: Any) -> FunctionType:
    """The same code with other globals. It gives `head` the rows of all tokens, and zeroes the ignored results."""
    names = forward.__globals__ | {_HEAD: SimpleNamespace(apply=head), _COMPACTS: lambda device: False}
    copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def scored_positions(options: dict[str, Any]) -> Tensor | None:
    """For the keyword arguments of a call: True for each row that TRL scores, among those that its head is given."""
    if isinstance(shifted := options.get("shift_labels"), Tensor):
        return shifted != IGNORE_INDEX
    labels = options.get("labels")
    return labels[:, 1:] != IGNORE_INDEX if isinstance(labels, Tensor) and labels.ndim == 2 else None


def tile_logits(a: HeadInputs) -> int:
    """How many logits TRL's head holds at once."""
    return min(len(a.hidden), _TILE_ROWS) * a.chunk_size


def is_partitioned(weight: Tensor) -> bool:
    """By DeepSpeed's ZeRO-3. Only TRL's head gathers it again for the backward."""
    return hasattr(weight, "ds_id")


def stand_in_model(backbone: Any, head: nn.Module) -> Any:
    return SimpleNamespace(base_model=backbone, get_output_embeddings=lambda: head)


def _cells(forward: FunctionType) -> dict[str, CellType]:
    return dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))


def outputs_of(forward: FunctionType) -> tuple[str, ...]:
    """The results that it asks of its head."""
    return () if (cell := _cells(forward).get("outputs")) is None else tuple(cell.cell_contents)


def fallback_cell(forward: FunctionType) -> CellType | None:
    """It holds what the model's forward was before, which serves the calls that do not ask for TRL's head."""
    return _cells(forward).get("original_forward")


def running_trainers() -> Iterator[Any]:
    """Those with a method on the stack. A model holds no reference to its trainer."""
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith("trl.") and frame.f_code.co_varnames[:1] == ("self",):
            if isinstance(getattr(owner := frame.f_locals.get("self"), "model", None), nn.Module):
                yield owner
        frame = frame.f_back


def reference_of(trainer: Any) -> nn.Module | None:
    return reference if isinstance(reference := getattr(trainer, "ref_model", None), nn.Module) else None
