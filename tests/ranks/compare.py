"""Compares a call on DTensors with an oracle on the whole tensors."""

import contextlib
import math

import torch
import torch.distributed as dist
from support import assert_near, wide
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, distribute_tensor

import justgoal_kernels as jg

COLLECTIVES = ("_c10d_functional::all_", "_c10d_functional::reduce_", "_dtensor::shard_dim_alltoall")


def listed(placements):
    return [placements] if isinstance(placements, Placement) else placements


def spread(tensor, mesh, placements):
    """None leaves the tensor plain. Every rank has drawn the same one."""
    if placements is None:
        return tensor
    shared = distribute_tensor(tensor.detach(), mesh, listed(placements), src_data_rank=None)
    return shared.requires_grad_(tensor.requires_grad)


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.is_cuda and dist.get_backend() == "gloo":  # its all-gather for DTensors crashes on a GPU's memory
        return gathered_on_the_cpu(tensor)
    return tensor.full_tensor()


def gathered_on_the_cpu(tensor):
    mesh, local = DeviceMesh.from_group(tensor.device_mesh.get_group(), "cpu"), tensor.to_local().detach().cpu()
    copy = DTensor.from_local(local, mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())
    return copy.full_tensor().to(tensor.device)


@contextlib.contextmanager
def traffic(names=COLLECTIVES):
    """The number of elements that this rank hands to each collective whose name starts so."""
    sizes = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        yield sizes
    events = profile.profiler.kineto_results.events()
    sizes += [math.prod(event.shapes()[0]) for event in events if event.name().startswith(names)]


def assert_sharded(mesh, function, oracle, *pairs, result=None, most=None, strict=True, ulps=3):
    """Checks the outputs, and the gradients for uneven incoming ones. `pairs` are (tensor, placements).

    `result` is the first output's placements, and `most` bounds the elements in any one collective of either pass.
    """
    inputs = [spread(tensor, mesh, placements) for tensor, placements in pairs]
    exact = [wide(tensor)[0] if tensor.is_floating_point() else tensor for tensor, _ in pairs]
    wanted = [index for index, tensor in enumerate(inputs) if tensor.requires_grad]
    truths = truth if isinstance(truth := oracle(*exact), tuple) else (truth,)
    grads = [torch.randn_like(truth) for truth in truths]
    watch = contextlib.nullcontext() if most is None else traffic()
    with watch as sizes, jg.strict() if strict else contextlib.nullcontext():
        outputs = output if isinstance(output := function(*inputs), tuple) else (output,)
        pairs = zip(grads, outputs, strict=True)
        incoming = [spread(grad.to(y.dtype), mesh, getattr(y, "placements", None)) for grad, y in pairs]
        found = torch.autograd.grad(outputs, [inputs[index] for index in wanted], incoming)
    assert result is None or list(outputs[0].placements) == listed(result), outputs[0].placements
    assert most is None or max(sizes, default=0) <= most, sizes
    for index, gradient in zip(wanted, found, strict=True):
        assert getattr(gradient, "placements", None) == getattr(inputs[index], "placements", None)
    truths += torch.autograd.grad(truths, [exact[index] for index in wanted], grads)
    for value, truth in zip(outputs + found, truths, strict=True):
        assert_near(whole(value), truth, ulps, inputs[0].dtype)
    return sizes
