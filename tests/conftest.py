import contextlib
import ctypes
import struct
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import family_table
import pytest
import torch
from support import DEVICE

import justgoal_kernels as jg
from justgoal_kernels.runtime.dispatch import dispatcher


def pytest_configure():
    if DEVICE == "cpu":
        import fast_interpreter

        fast_interpreter.install()


def pytest_addoption(parser):
    parser.addoption("--examples", type=int, help="how many random calls each op gets; default: 40 on a GPU, or 2")
    parser.addoption("--all-models", action="store_true", help="patch every model of transformers, not a sample")
    parser.addoption("--family-table", type=Path, help="where the sweep over models writes its table of parts")


def pytest_generate_tests(metafunc):
    if "example" in metafunc.fixturenames:
        metafunc.parametrize("example", range(metafunc.config.option.examples or (40 if DEVICE == "cuda" else 2)))


def pytest_terminal_summary(terminalreporter):
    """Of the sweep over transformers' models."""
    properties = [dict(report.user_properties) for report in terminalreporter.stats.get("passed", ())]
    rows = dict(each["row"] for each in properties if "row" in each)
    if rows and (path := terminalreporter.config.option.family_table):
        path.write_text(family_table.page(rows, version("transformers")))
    if found := [each["unpadded"] for each in properties if "unpadded" in each]:
        terminalreporter.write_line(
            f"{sum(found)} of the {len(found)} model types that agree ran without their padding"
        )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE != "cuda":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("kernels") and DEVICE is None:
        pytest.skip("needs a GPU or TRITON_INTERPRET=1")
    torch.manual_seed(0)


@pytest.fixture
def settings(monkeypatch):
    """Sets environment variables and has dispatch read them again."""

    def apply(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        dispatcher.reload()

    yield apply
    monkeypatch.undo()
    dispatcher.reload()


@pytest.fixture(params=["fallback", pytest.param("kernels", marks=pytest.mark.kernels)])
def device(request, settings):
    """The test runs once with every call sent to torch, and once with none."""
    settings(JG_DISABLE=int(request.param == "fallback"))
    with jg.strict() if request.param == "kernels" else contextlib.nullcontext():
        yield DEVICE or "cpu"


@pytest.fixture
def pretend_driver(monkeypatch):
    """Runs plans on CPU tensors. After `expect(steps)`, `launched` gets the arguments that the driver would read."""
    from justgoal_kernels.runtime.plans import driver

    codes, pending, launched = {"pointer": "Q", "number": "f", "integer": "q"}, [], []

    def expect(steps):
        pending[:], launched[:] = steps, []

    def launch(config, function, addresses, extra):
        params = pending.pop(0)["params"]
        places = zip(params, (ctypes.c_void_p * len(params)).from_address(addresses), strict=True)
        launched.append([struct.unpack_from(codes.get(p[0], p[0]), ctypes.string_at(at, 8))[0] for p, at in places])
        return (0,)

    def empty(shape, stride, dtype):
        return torch.empty_strided(shape, stride, dtype=dtype)

    for name, fake in {"_launch": launch, "_function": mock.Mock(), "_ensure_context": mock.Mock()}.items():
        monkeypatch.setattr(driver, name, fake)
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    monkeypatch.setattr(driver._compat, "current_device", lambda: None)
    monkeypatch.setattr(driver._compat, "current_raw_stream", lambda device: 0)
    monkeypatch.setattr(driver._compat, "empty_strided_cuda", empty)
    return SimpleNamespace(expect=expect, launched=launched)


@pytest.fixture
def searches(monkeypatch):
    """The positions in which transformers has looked for packing, which waits for the GPU."""
    masking, searched = pytest.importorskip("transformers.masking_utils"), []
    search = masking.find_packed_sequence_indices
    monkeypatch.setattr(masking, "find_packed_sequence_indices", lambda ids: searched.append(ids) or search(ids))
    return searched
