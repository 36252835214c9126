"""Runs torch's own samples and error inputs for some ops through the override, and prints the counts as JSON.

It is a program because importing torch's test suite changes global settings.
"""

import contextlib
import importlib.util
import json
import sys
import types
import unittest
import warnings

import torch
from support import DEVICE, HALF
from torch.utils._pytree import tree_leaves, tree_map_only

import justgoal_kernels as jg
from justgoal_kernels.integrations.override import override
from justgoal_kernels.runtime.dispatch.modes import observed


def find(name):
    if "expecttest" not in sys.modules and importlib.util.find_spec("expecttest") is None:
        # The suite needs it only as the base of a class that is not used here.
        sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase, ACCEPT=False)
    from torch.testing._internal.common_methods_invocations import op_db

    return next(info for info in op_db if info.name == f"nn.functional.{name}")


def run(info, sample, dtype=None):
    """The output, and the gradients for an uneven incoming one."""

    def fresh(tensor):
        cast = tensor.detach().to(dtype) if dtype and tensor.is_floating_point() else tensor.detach()
        return cast.requires_grad_(tensor.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, fresh, ((sample.input, *sample.args), sample.kwargs))
    torch.manual_seed(0)
    output = info(*args, **kwargs)
    leaves = [leaf for leaf in tree_leaves((args, kwargs)) if getattr(leaf, "requires_grad", False)]
    grad = (torch.arange(output.numel(), device=DEVICE) % 7 - 2.5).view(output.shape).to(output.dtype)
    return [output, *torch.autograd.grad(output, leaves, grad, materialize_grads=True)]


def reaches_kernel(info, sample, expected, strict):
    calls = []
    try:
        with observed(lambda *call: calls.append(call)), jg.strict() if strict else contextlib.nullcontext():
            found = run(info, sample)
    except jg.FallbackError:
        return False
    assert [(t.shape, t.dtype) for t in found] == [(t.shape, t.dtype) for t in expected[0]], sample
    for value, own, truth in zip(found, *expected, strict=True):
        if not calls:
            torch.testing.assert_close(value, own, equal_nan=True, msg=lambda text: f"{text}\n{sample}")
            continue
        assert torch.equal(value.isnan(), truth.isnan()), sample
        if calls[0][0].name == "dropout_attention":  # it drops other weights
            continue
        ours, torchs = ((t.double() - truth).nan_to_num().norm() for t in (value, own))
        # Sums of a few terms can cancel, so the floor is not relative to the result alone.
        floor = 4 * max(torch.finfo(value.dtype).eps, 1e-6) * max(truth.nan_to_num().norm(), 1)
        assert ours <= 3 * torchs + floor, f"an error of {ours:.3g}, beside torch's {torchs:.3g}: {sample}"
    return bool(calls)


def failure(info, sample):
    try:
        info(sample.input, *sample.args, **sample.kwargs)
    except Exception as error:
        return type(error), str(error)


def count(name):
    info = find(name)
    torch.manual_seed(0)
    samples = list(info.sample_inputs(DEVICE, HALF, requires_grad=True))
    expected = [(run(info, sample), run(info, sample, torch.float64)) for sample in samples]
    errors = [each.sample_input for each in info.error_inputs(DEVICE)] if info.error_inputs_func else []
    raised = [failure(info, sample) for sample in errors]
    with override():
        missed = [pair for pair in zip(samples, expected, strict=True) if not reaches_kernel(info, *pair, False)]
        forced = sum(reaches_kernel(info, *pair, True) for pair in missed)
        assert all(raised) and [failure(info, sample) for sample in errors] == raised
    kernels = len(samples) - len(missed)
    return {"samples": len(samples), "kernels": kernels, "kernels when strict": kernels + forced, "errors": len(errors)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps({name: count(name) for name in sys.argv[1:]}))
