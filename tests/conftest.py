import contextlib

import pytest
import torch
from support import DEVICE

import justgoal_kernels as jg
from justgoal_kernels.runtime import dispatch


def pytest_configure():
    if DEVICE == "cpu":
        import fast_interpreter

        fast_interpreter.install()


def pytest_addoption(parser):
    parser.addoption("--examples", type=int, help="how many random calls each op gets; default: 40 on a GPU, or 2")
    parser.addoption("--all-models", action="store_true", help="patch every model of transformers, not a sample")


def pytest_generate_tests(metafunc):
    if "example" in metafunc.fixturenames:
        metafunc.parametrize("example", range(metafunc.config.option.examples or (40 if DEVICE == "cuda" else 2)))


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
        dispatch.reload()

    yield apply
    monkeypatch.undo()
    dispatch.reload()


@pytest.fixture(params=["fallback", pytest.param("kernels", marks=pytest.mark.kernels)])
def device(request, settings):
    """The test runs once with every call sent to torch, and once with none."""
    settings(JG_DISABLE=int(request.param == "fallback"))
    with jg.strict() if request.param == "kernels" else contextlib.nullcontext():
        yield DEVICE or "cpu"


@pytest.fixture
def searches(monkeypatch):
    """The positions in which transformers has looked for packing, which waits for the GPU."""
    masking, searched = pytest.importorskip("transformers.masking_utils"), []
    search = masking.find_packed_sequence_indices
    monkeypatch.setattr(masking, "find_packed_sequence_indices", lambda ids: searched.append(ids) or search(ids))
    return searched
