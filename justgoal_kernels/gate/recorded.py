"""A recorded shape as a shape class of its own: its name, its cases, and values for its tensors."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from ..runtime.plans.plan import span
from ..runtime.specs.cases import Case, Draw
from ..runtime.specs.definition import OPS
from ..runtime.stored.fingerprint import digest
from ..runtime.stored.shapes import Shape, inputs_of, signature

_LABELS, _RUNS, _OFFSETS = "target", "document_ids", {"cu_seq_q": ("query", "max_q"), "cu_seq_k": ("key", "max_k")}
_PACKING, _ENDS, _EXPERTS = "cu_seqlens", "offs", "top_k_index"
_INTEGERS = (_LABELS, _RUNS, _PACKING, _ENDS, _EXPERTS, *_OFFSETS)
_PROJECTIONS = ("linear_weight", "gate_weight", "up_weight", "down_weight", "gate_up_proj", "down_proj")
# The mean and the deviation of what is no activation.
_PARAMETERS = dict.fromkeys(("weight", "q_weight", "k_weight", "bias", "linear_bias"), (0.5, 1.0))
_PARAMETERS |= {"sinks": (1.0, 2.0), "cos": (0.0, 0.7), "sin": (0.0, 0.7), "exp_avgs": (0.0, 0.3)}
_CONSTANTS = {"lr_tensor": (0.3,), "eps": (1e-7,), "grad_scale": (3.0, 1024.0), "steps": (0, 1, 7, 999, 20000)}


def name_of(shape: Shape) -> str:
    op = OPS[shape["op"]]
    return "shape-" + digest([op.name, signature(op, op.forward, inputs_of(shape)), *shape["gradients"]])[:8]


def specs_of(shape: Shape) -> list[str]:
    return ["forward", "backward"] if shape["gradients"] else ["forward"]


def general_class(shape: Shape) -> str:
    return OPS[shape["op"]].classify(inputs_of(shape))


def obstacle(shape: Shape) -> str | None:
    """Why this shape can have no kernel, if it cannot."""
    op, args = OPS[shape["op"]], inputs_of(shape)
    if (reason := op.classify(args)) not in op.classes:
        return reason
    if unserved := [name for name in shape["gradients"] if name not in op.differentiable]:
        return f"no kernel gives the gradient of {unserved[0]}"
    for name, tensor in zip(op.forward.tensor_names(args), op.forward.split(args)[0], strict=True):
        if tensor is not None and not tensor.is_floating_point() and name not in _INTEGERS:
            return f"the gate cannot make up values for {name}"
    return None


def cases_for(shape: Shape, name: str) -> list[Case]:
    """The held-out cases have other values, and lack each incoming gradient that training may leave out."""
    op = OPS[shape["op"]]
    usual = next(case.graded for case in op.cases if case.kind == "timed")
    graded = (0, 1) if shape["inputs"].get("return_lse") else usual[: op.results]
    frozen = tuple(sorted(op.differentiable - set(shape["gradients"])))
    case = functools.partial(Case, frozen=frozen, graded=graded, shape=shape)
    found = [case(name, "timed", {}), case(f"{name} again", "parity", {})]
    if "found_inf" in shape["inputs"]:
        found.append(case(f"{name} skipped", "parity", {"found_inf": 2.0}))
    for field, title in ((_LABELS, "ignored labels"), (_EXPERTS, "experts of other ranks")):
        if field in shape["inputs"]:
            found.append(case(f"{name} {title}", "parity", {"ignored": 0.3}))
    for index, result in enumerate(op.forward.outputs[: op.results]):
        if op.backward and len(graded) > 1 and index in graded and op.backward.types[f"grad_{result}"] is not Tensor:
            found.append(case(f"{name} no grad_{result}", "parity", {}, graded=tuple(set(graded) - {index})))
    return found


def _lengths(draw: Draw, count: int, total: int, longest: int) -> list[int]:
    """Uneven lengths within both bounds."""
    lengths = [min(total // count + (index < total % count), longest) for index in range(count)]
    for index in range(count):
        other = draw.random.randrange(count)
        moved = draw.random.randint(0, min(lengths[other], longest - lengths[index]))
        lengths[index] += moved
        lengths[other] -= moved
    return lengths


def _document_ids(draw: Draw, like: Tensor) -> Tensor:
    ids: list[int] = []
    while len(ids) < like.numel():
        run = draw.random.choice([1, 64, *(draw.random.randint(1, like.shape[-1]) for _ in range(3))])
        ids += [draw.random.choice([0, 1, 2, 3, -1] if ids else [0])] * run
    return draw.integers(ids[: like.numel()], like.dtype).view(like.shape)


def _values(draw: Draw, args: Any, name: str, like: Tensor, packings: dict[Any, list[int]]) -> Tensor:
    shape, dtype, loss = like.shape, like.dtype, _LABELS in args._fields
    if name == _LABELS:
        classes = len(args.linear_weight) if "linear_weight" in args._fields else args.input.shape[-1]
        return draw.labels(shape, classes, draw.params.get("ignored", 0.0), args.ignore_index).to(dtype)
    if name == _RUNS:
        return _document_ids(draw, like)
    if name == _PACKING:
        tokens = args[0].shape[1]
        return draw.integers([0, *itertools.accumulate(_lengths(draw, len(like) - 1, tokens, tokens))], dtype)
    if name == _ENDS:
        rows = len(args.mat_a) if args.mat_b.ndim == 3 else args.mat_b.shape[args.mat_a.ndim - 2]
        return draw.integers(list(itertools.accumulate(_lengths(draw, len(like), rows, rows))), dtype)
    if name == _EXPERTS:
        return draw.labels(shape, len(args.down_proj), draw.params.get("ignored", 0.0), len(args.down_proj)).to(dtype)
    if name in _OFFSETS:  # queries and keys that agree in every bound are most likely packed alike
        bounds = (len(like) - 1, len(getattr(args, _OFFSETS[name][0])), getattr(args, _OFFSETS[name][1]))
        return draw.integers([0, *itertools.accumulate(packings.setdefault(bounds, _lengths(draw, *bounds)))], dtype)
    if name in _CONSTANTS or name == "found_inf":
        value = draw.random.choice(_CONSTANTS.get(name) or [draw.params.get(name, 0.0)])
        return torch.full(shape, value, dtype=dtype, device=draw.device)
    if name == "exp_avg_sqs" or (name == "weight" and loss):
        return draw.normal(shape, dtype, 1.0, 0.3).abs_()
    if "beta" in args._fields and name in ("g", "beta", "k"):  # values under which a recurrent state stays bounded
        values = draw.normal(shape, dtype)
        return {"g": -0.03 * values.exp(), "beta": values.sigmoid(), "k": values * shape[-1] ** -0.5}[name]
    if name in _PROJECTIONS:
        return draw.normal(shape, dtype, std=shape[-1] ** -0.5)
    return draw.normal(shape, dtype, *_PARAMETERS[name]) if name in _PARAMETERS else draw.data(shape, dtype)


def laid_out(values: Tensor, like: Any) -> Tensor:
    """The values, in the strides of `like`."""
    if values.stride() == like.stride():
        return values
    tensor = values.new_zeros(span(like.shape, like.stride())).as_strided(like.shape, like.stride())
    once = tuple(slice(1 if step == 0 else None) for step in like.stride())
    tensor[once] = values[once]
    return tensor


def example(draw: Draw, shape: Shape) -> Any:
    """The forward's inputs. Varying numbers are not recorded, so they come from one of the op's own cases."""
    op, args = OPS[shape["op"]], inputs_of(shape)
    packings: dict[Any, list[int]] = {}

    def fill(name: str, like: Any) -> Any:
        if isinstance(like, list):
            return [fill(name, each) for each in like]
        return None if like is None else laid_out(_values(draw, args, name, like, packings), like)

    values = {name: fill(name, getattr(args, name)) for name in op.forward.tensors}
    if op.forward.varying:
        own = Draw(next(case for case in op.cases if case.kind == "parity"), "meta", 0)
        values |= zip(op.forward.varying, op.forward.numbers(op.example(own, **own.params)), strict=True)
    return args._replace(**values)
