"""Branches of a graph. Streams are stood in for by a log of what ran on each, and of what each waited for."""

import contextlib
import weakref

import pytest
import torch

from justgoal_kernels.ops.lora import gemms
from justgoal_kernels.ops.lora.node import project
from justgoal_kernels.ops.lora.operands import Adapter, Projection, Quantised
from justgoal_kernels.runtime import branches


class Stream:
    def __init__(self, name, log):
        self.name, self.log = name, log

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")


@pytest.fixture
def log(monkeypatch):
    log = []
    current = [Stream("main", log)]

    @contextlib.contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: current[-1])
    with branches.allowed(Stream("side", log)):
        yield log


def where(_=None):
    return torch.cuda.current_stream().name


@torch.no_grad()
def test_a_branch_starts_after_earlier_work_and_holds_its_arguments_until_it_has_ended(log):
    with branches.Branch() as branch:
        alive = weakref.ref(argument := torch.ones(1))
        assert branch.run(where, argument) == "side"
        del argument
        assert alive() is not None and where() == "main" and log == ["side waits for main"]
    assert alive() is None and log[1:] == ["main waits for side"]


def test_nothing_branches_where_autograd_records_and_an_unused_branch_is_not_joined(log):
    assert branches.side_by_side(where, [1, 2]) == ["main", "main"]
    with torch.no_grad():
        assert branches.side_by_side(where, [1]) == ["main"] and not log
        assert branches.side_by_side(where, [1, 2, 3]) == ["main", "side", "side"]


def adapted(weight):
    return Projection(
        weight, None, [Adapter(torch.randn(2, 8).requires_grad_(), torch.randn(4, 2).requires_grad_(), 1)]
    )


def test_adapters_get_their_gradients_on_a_branch_that_has_ended_when_they_are_returned(log, monkeypatch):
    places, plain = [], gemms._factor_gradient
    monkeypatch.setattr(gemms, "_factor_gradient", lambda *args: places.append(where()) or plain(*args))
    outputs = project(torch.randn(3, 8, requires_grad=True), [adapted(torch.randn(4, 8)) for _ in range(2)])
    assert log == ["side waits for main", "main waits for side"]
    sum(outputs).sum().backward()
    assert places == ["side"] * 3 and log[2:] == ["side waits for main"] * 3 + ["main waits for side"]


def test_quantised_weights_are_expanded_one_at_a_time(log):
    project(torch.randn(3, 8), [adapted(Quantised((4, 8), lambda: torch.randn(4, 8))) for _ in range(2)])
    assert not log
