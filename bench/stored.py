"""A benchmark's two files: `--out` with the suffix .json holds the run, and with .md its tables."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from justgoal_kernels.gate.stages import require_gpu
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.stored import records
from justgoal_kernels.runtime.stored.files import write_atomically, write_record

FORMAT = 1


def add_out(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("--out", type=Path, default=Path("build", name), help="the path of the files, without a suffix")


def add_options(parser: argparse.ArgumentParser, name: str) -> None:
    """`--out`, and the two ways to use a run that is there."""
    add_out(parser, name)
    parser.add_argument("--update", action="store_true", help="keep what the JSON has and this run does not measure")
    parser.add_argument("--report-only", action="store_true", help="write the tables from the JSON; needs no GPU")


def new_run() -> dict[str, Any]:
    require_gpu()
    from justgoal_kernels.gate.device import machine

    return {"machine": machine()}


def read(out: Path, shape: Any) -> dict[str, Any]:
    """`shape` is a TypedDict of the keys that the run must have."""
    return dict(records.read(out.with_suffix(".json"), shape, FORMAT))


def read_to_update(out: Path, shape: Any) -> dict[str, Any]:
    run = read(out, shape)
    if (gpu := run["machine"]["gpu"]) != require_gpu().name:
        path = out.with_suffix(".json")
        raise UsageError(f"{path} was measured on another GPU ({gpu}), so --update would mix two cards")
    return run


def save(out: Path, run: Mapping[str, Any]) -> None:
    write_record(out.with_suffix(".json"), {"format": FORMAT, **run})


def publish(out: Path, tables: str) -> None:
    print(tables)
    write_atomically(out.with_suffix(".md"), tables.encode())
