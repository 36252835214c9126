"""The code that is written out for a plan, on CPU tensors and a driver that launches nothing."""

import ctypes
from unittest import mock

import pytest
import torch

from justgoal_kernels.runtime.plans import driver
from justgoal_kernels.runtime.plans.plan import Plan, Product, View


def view(buffer, shape, stride, offset=0):
    return View(buffer, offset, shape, stride, "float32")


def plan_of(inputs, output, steps):
    return Plan(inputs=inputs, outputs=1, copies=[], updates=[], numbers=0, buffers=[output], steps=steps)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_products_take_windows_of_inputs_that_start_inside_their_storage(pretend_driver, mode):
    x, weight = torch.randn(5, 4)[1:].requires_grad_(), torch.randn(4, 4, requires_grad=True)
    whole = view(2, (4, 4), (4, 1))
    steps = [
        Product(view(0, (4, 4), (4, 1)), view(1, (4, 4), (1, 4)), whole, False),
        Product(view(0, (2, 4), (4, 1), 8), view(1, (4, 4), (4, 1)), view(2, (2, 4), (4, 1), 4), True),
        Product(view(0, (4, 4), (4, 1)), view(1, (4, 4), (4, 1)), view(2, (4, 4), (1, 4)), True),
    ]
    with mode():
        (output,) = driver.Executable(plan_of(2, whole, steps), None).run((x, weight))
    expected = x @ weight.T + (x @ weight).T
    expected[1:3] += x[2:] @ weight
    torch.testing.assert_close(output, expected)
    assert not output.requires_grad


def test_a_remembered_descriptor_points_at_its_own_calls_buffer(pretend_driver, monkeypatch):
    def point(descriptor, address):
        ctypes.c_uint64.from_address(descriptor).value = address
        return (0,)

    def encode(self, address):
        self._map = self.address
        point(self.address, address)

    def launch(config, function, addresses, extra):
        seen.append(ctypes.c_uint64.from_address(ctypes.c_void_p.from_address(addresses).value).value)
        return (0,)

    seen, replace = [], mock.Mock(wraps=point)
    monkeypatch.setattr(driver._TensorMap, "_encode", encode)
    monkeypatch.setattr(driver.cu, "cuTensorMapReplaceAddress", replace)
    for name, value in {"_launch": launch, "driver_version": lambda: 13000, "_MAX_MAPS": 2}.items():
        monkeypatch.setattr(driver, name, value)
    params = [("map", view(0, (2, 4), (4, 1), 4), (2, 4), 0)]
    step = {"binary": "", "name": "", "grid": (1, 1, 1), "threads": 1, "shared": 0, "overlap": False, "params": params}
    run = driver.Executable(plan_of(1, None, [step]), None).run
    first, second, third = (torch.zeros(3, 4) for _ in range(3))
    calls = [first, second, first, second, third, first]  # the third empties the table
    for tensor in calls:
        run((tensor,))
    assert seen == [tensor.data_ptr() + 16 for tensor in calls]
    assert replace.call_count == 3
