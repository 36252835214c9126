"""A benchmark's stored run: a JSON file, with its tables beside it."""

import argparse
from collections.abc import Mapping
from importlib import metadata, util
from pathlib import Path
from typing import Any

import torch

from justgoal_kernels.gate.stages import require_gpu
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.stored import records
from justgoal_kernels.runtime.stored.files import write_atomically, write_record

FORMAT = 1
_SETTING = {"gpu": "GPU", "torch": "torch", "triton": "Triton", "transformers": "transformers"}


def json_path(out: str) -> Path:
    """A dot in the name, as in `h100-torch2.14`, starts no suffix."""
    path = Path(out)
    return path.with_suffix(".json") if path.suffix in (".json", ".md") else path.with_name(f"{path.name}.json")


def add_out(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("--out", type=json_path, default=f"build/{name}", help="the files' path, without a suffix")


def add_options(parser: argparse.ArgumentParser, name: str) -> None:
    """`--out`, and the two ways to use a run that is there."""
    add_out(parser, name)
    parser.add_argument("--update", action="store_true", help="keep what the JSON has and this run does not measure")
    parser.add_argument("--report-only", action="store_true", help="write the tables from the JSON; needs no GPU")


def new_run() -> dict[str, Any]:
    require_gpu()
    from justgoal_kernels.gate.device import machine

    return {"machine": machine()}


def machine_for_models(cpu_will_do: bool) -> dict[str, Any]:
    if util.find_spec("transformers") is None:
        raise UsageError('this benchmark needs transformers: pip install ".[hf]"')
    versions = {name: metadata.version(name) for name in ("torch", "transformers")}
    if cpu_will_do and not torch.cuda.is_available():
        return {"gpu": None, **versions}
    return dict(new_run()["machine"]) | versions


def read(path: Path, shape: Any) -> dict[str, Any]:
    """`shape` is a TypedDict of the keys that the run must have."""
    return dict(records.read(path, shape, FORMAT))


def read_to_update(path: Path, shape: Any, machine: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The tables name one GPU and one version of each library, so a run with others is refused."""
    run, machine = read(path, shape), machine or new_run()["machine"]
    for key, title in _SETTING.items():
        if (earlier := run["machine"].get(key)) != machine.get(key):
            raise UsageError(f"{path} was measured with another {title} ({earlier}), so --update would mix the two")
    return run


def save(path: Path, run: Mapping[str, Any]) -> None:
    write_record(path, {"format": FORMAT, **run})


def publish(path: Path, tables: str) -> None:
    print(tables)
    write_atomically(path.with_suffix(".md"), tables.encode())
