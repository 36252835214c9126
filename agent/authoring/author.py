"""Who writes the kernels, and all that they get beyond the brief."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.stored.files import read_text
from justgoal_kernels.runtime.stored.fingerprint import digest

from ..forecast.triage import Triage
from .model import Model, checked
from .tools import SCHEMAS


@dataclass(frozen=True)
class Command:
    """Another coding agent, and what it needs to reach its own model."""

    line: str
    model: str | None = None  # for the record: nothing can check it
    network: bool = False
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Author:
    driver: Model | Command
    notes: str = ""
    tools: Mapping[str, bytes] = field(default_factory=dict)  # programs, by name
    mounts: tuple[Path, ...] = ()
    triage: Triage | None = None

    @property
    def model(self) -> str | None:
        return self.driver.name if isinstance(self.driver, Model) else self.driver.model

    @property
    def machinery(self) -> list[str]:
        """How it departs from the goal alone. A command line may hold a secret, so only its hash is kept."""
        parts = [f"command {digest([self.driver.line])[:8]}"] if isinstance(self.driver, Command) else []
        parts += [f"notes {digest([self.notes])[:8]}"] if self.notes else []
        parts += [self.triage.label] if self.triage else []
        return parts + [f"tool {name} {digest([data.hex()])[:8]}" for name, data in sorted(self.tools.items())]

    @property
    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        return {"model": self.model, "machinery": self.machinery}

    def checked(self) -> "Author":
        """Tries each server that it needs, so that a bad key, model or account shows before any work."""
        if self.triage:
            self.triage.check()
        return replace(self, driver=checked(self.driver, SCHEMAS)) if isinstance(self.driver, Model) else self


def read_notes(path: Path | None) -> str:
    if path is None:
        return ""
    text = read_text(path).strip()
    if not text or "\0" in text:
        raise UsageError(f"{path} is {'not text' if text else 'empty'}")
    return text


def read_tools(paths: list[Path]) -> dict[str, bytes]:
    tools = {}
    for path in paths:
        if not (path.is_file() and os.access(path, os.X_OK)):
            raise UsageError(f"--tool takes an executable file, and {path} is none")
        if path.name in tools:
            raise UsageError(f"two tools are named {path.name}")
        tools[path.name] = data = path.read_bytes()
        if data.startswith(b"#!") and data.partition(b"\n")[0].endswith(b"\r"):
            raise UsageError(f"{path} has Windows line endings, so it cannot run")
    return tools


def read_variables(names: list[str]) -> dict[str, str]:
    if any("=" in name for name in names):
        raise UsageError("--pass-env takes only a name; set the variable in your environment")
    if missing := [name for name in names if name not in os.environ]:
        raise UsageError(f"--pass-env names {missing[0]}, which is not set")
    return {name: os.environ[name] for name in names}
