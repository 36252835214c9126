"""Draws a valid call of an op from a seed, and checks it against an oracle in float64."""

import math

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .calls import CALLS
from .dice import Dice


def draw(name, seed, device, dtypes, **sizes):
    torch.manual_seed(seed)
    dice = Dice(f"{name} {seed}", device, dtypes, **sizes)
    return dice, CALLS[name](dice)


def tensors_in(*trees):
    return [each for each in tree_leaves(trees) if isinstance(each, torch.Tensor)]


def exact(tensor, noise=0.0):
    """In float64, with each value moved by up to this share of itself."""
    if not tensor.is_floating_point():
        return tensor
    moved = tensor.detach().double() * (1 + noise * (2 * torch.rand(tensor.shape, device=tensor.device) - 1))
    return moved.requires_grad_(tensor.requires_grad)


def with_gradients(outputs, inputs, grads):
    leaves = [each for each in tensors_in(inputs) if each.requires_grad]
    graded = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if grad is not None and y.requires_grad]
    if not graded:
        return [*outputs, *map(torch.zeros_like, leaves)]
    ys, gs = zip(*graded, strict=True)
    return [*outputs, *torch.autograd.grad(ys, leaves, gs, materialize_grads=True)]


def described(inputs):
    return tree_map_only(torch.Tensor, lambda t: f"{t.dtype}{list(t.shape)}{t.stride()}{'*' * t.requires_grad}", inputs)


def distance(value, truth):
    return float((value.detach().double() - truth.detach()).masked_fill(value == truth, 0).norm())


def check(dice, call, function):
    """Errors stay within a few ulp, plus what rounding the inputs would do. No input changes."""
    inputs = call.args, call.options
    outputs = tensors_in(function(*call.args, **call.options))
    grads = [dice.laid_out(torch.randn_like(y).masked_fill(y.isinf(), 0), shared=not y.isinf().any()) for y in outputs]
    if len(grads) > 1 and dice.flip(0.3):
        grads[dice.randrange(len(grads))] = None
    before = [each.detach().clone() for each in tensors_in(inputs, grads)]
    values = with_gradients(outputs, inputs, grads)
    assert all(map(torch.equal, before, tensors_in(inputs, grads)))

    def truths(noise):
        (args, options), incoming = tree_map_only(torch.Tensor, lambda t: exact(t, noise), (inputs, grads))
        return with_gradients(tensors_in(call.oracle(*args, **options)), (args, options), incoming)

    dtypes = [call.precision, *(each.dtype for each in before if each.is_floating_point())]
    ulp = max(1e-12, *(torch.finfo(dtype).eps for dtype in dtypes))
    for index, (value, truth, *moved) in enumerate(zip(values, *map(truths, (0, ulp, ulp, ulp)), strict=True)):
        assert value.shape == truth.shape, index
        size = float(truth.detach().nan_to_num(posinf=0, neginf=0).norm())
        # Where terms of order one cancel, the rounding of their sum is left, and in a result of zero that of each.
        floor = max(16 * min(ulp, torch.finfo(torch.float32).eps), ulp * (size < 1e-9)) * math.sqrt(value.numel())
        bound = 4 * (ulp * size + max(distance(each, truth) for each in moved)) + floor
        assert distance(value, truth) <= bound, f"value {index} of {len(values)}, for {described(inputs)}"
