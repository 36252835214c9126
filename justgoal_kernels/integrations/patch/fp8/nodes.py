"""What the patch saves around the dense FP8 ops: the copy of their input, and a checkpoint's last GEMM."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...._compat import bare_apply, current_checkpoint
from ....runtime.dispatch.dispatcher import DISPATCHERS, Dispatcher
from ....runtime.dispatch.explain import call_of
from ....runtime.dispatch.modes import state
from ....runtime.dispatch.routing import validate
from ....runtime.plans.trace import meta_inputs
from .. import checkpointing, recompute
from ..guards import is_plain_training

_FEWEST_ROWS = {"down_weight": 16, "down_data": 16, "down_scale": 1}  # that the kernels take


def _outputs(dispatcher: Dispatcher, args: Any) -> tuple[Any, ...]:
    """All that the op's forward fills, outside autograd."""
    with torch.no_grad(), torch.autocast(args.input.device.type, enabled=False):
        return tuple(dispatcher.forward(*dispatcher.op.forward.split(args), state.strict))


class _Recomputing(torch.autograd.Function):
    """An op's own node, but for its `held_input`, which the backward makes from `source`."""

    @staticmethod
    def forward(ctx: Any, dispatcher: Dispatcher, args: Any, source: recompute.Source, *tensors: Any) -> Any:
        (ctx.make, kept), ctx.dispatcher, ctx.strict = source, dispatcher, state.strict
        outputs, ctx.scalars = _outputs(dispatcher, args), dispatcher.op.forward.split(args)[1]
        ctx.save_for_backward(*dispatcher.index_map.saved(tensors + outputs), *kept)
        ctx.set_materialize_grads(False)
        return outputs[: dispatcher.op.results]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        names, tensors = ctx.dispatcher.op.backward.tensors[len(grads) :], ctx.saved_tensors
        saved, x = list(tensors[: len(names)]), ctx.make(*tensors[len(names) :])
        saved[names.index("held_input")], needs = x, ctx.needs_input_grad[3:]
        with torch.autocast(x.device.type, enabled=False):
            return None, None, None, *ctx.dispatcher.index_map.gradients(grads, saved, ctx.scalars, needs, ctx.strict)


_apply = bare_apply(_Recomputing)


def recomputing(source: recompute.Source, function: Callable[..., Any], x: Tensor, *others: Any) -> Sequence[Tensor]:
    """The results of the op behind `function(x, *others)`, whose node keeps `source` in the place of a copy of x."""
    op, args = call_of(function, x, *others)
    dispatcher, (tensors, scalars) = DISPATCHERS[op.name], op.forward.split(args)
    if not args.keep_input or args.input is not x:
        with torch.autocast(x.device.type, enabled=False):
            return dispatcher(tensors, scalars)
    if state.observer:
        state.observer(op, args)
    validate(op, args)
    return _apply(dispatcher, args._replace(keep_input=False), source, *tensors)


def finish_recomputation(mlp: Callable[..., Any], x: Tensor, *others: Any) -> None:
    """Where `mlp(x, *others)` ends a checkpoint. Its backward does not read the output, so a few columns of it do."""
    if (checkpoint := current_checkpoint()) is None or not checkpoint.recomputing or not is_plain_training(x):
        return
    op, args = call_of(mlp, x, *others)
    dispatcher, tensors = DISPATCHERS[op.name], op.forward.split(args)[0]
    saved = dispatcher.index_map.saved((*tensors, *op.forward.allocate(meta_inputs(args))))
    if checkpointing.ends_after(sum([each is not None for each in saved])):
        few = {name: each[:rows] for name, rows in _FEWEST_ROWS.items() if (each := getattr(args, name)) is not None}
        outputs = _outputs(dispatcher, args._replace(**few, down_transposed=None))
        checkpointing.finish(*dispatcher.index_map.saved(tensors + outputs))
