"""Makes the result of a norm or a gated activation again in the backward pass, so that a linear layer need not keep it.

The op's own node keeps its operands anyway. So this costs one pass over memory, and frees a whole activation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.autograd import Direct, Wiring
from ...runtime.dispatch import DISPATCHERS, Dispatcher

MIN_BYTES = 2**24  # below this a step tends to be bound by the host, and there is little to free

saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks
Source = tuple[Callable[..., Tensor], Sequence[Any]]


@functools.cache
def _makers() -> dict[Wiring, Dispatcher]:
    """The op that makes a node's first result from the first two tensors that it saved."""
    names = {"glu": "glu", "rms_norm": "rms_norm", "add_rms_norm": "rms_norm"}
    return {DISPATCHERS[node].wiring: DISPATCHERS[op] for node, op in names.items()}


def pays(x: Tensor) -> bool:
    """Checkpointing and offloading keep nothing as it is."""
    return x.nbytes >= MIN_BYTES and not saving_hooks(True) and torch._C._current_graph_task_id() < 0


def source(x: Tensor) -> Source | None:
    """A function and its operands that give x again."""
    node: Any = x.grad_fn
    if not pays(x) or type(x.grad_fn) is not Direct._backward_cls or x.output_nr or x._version:
        return None
    if x._backward_hooks:  # FSDP hooks the results of a unit whose weights it frees
        return None
    try:
        if (op := _makers().get(node.route.wiring)) is None or node._raw_saved_tensors[0].unpack_hook:
            return None
        operands, scalars = node.saved_tensors[:2], node.route.scalars
    except RuntimeError:  # a backward pass has freed them, or one was changed in place
        return None
    return (lambda *tensors: op(tensors, scalars)[0], operands) if operands[0].dtype == x.dtype else None
