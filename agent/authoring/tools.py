"""The model's tools. Even file edits run in the sandbox, so no path that a model names is opened outside it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .budget import Budget
from .sandbox import Sandbox
from .transcript import Block

MAX_SECONDS = 900
_MAX_FILE = 2**20


def _tool(name: str, description: str, **arguments: str) -> Block:
    properties = {key: {"type": "string", "description": text} for key, text in arguments.items()}
    schema = {"type": "object", "properties": properties, "required": list(arguments)}
    return {"name": name, "description": description, "input_schema": schema}


_PATH = "Relative to the workspace."
SCHEMAS = [
    _tool(
        "shell",
        f"Runs a command in a new bash, in the workspace, for at most {MAX_SECONDS} s. Long output loses its middle. "
        "Only the workspace and $HOME outlast the command.",
        command="The command line.",
    ),
    _tool("write_file", "Creates or replaces a text file.", path=_PATH, content="The whole text."),
    _tool(
        "edit_file",
        "Replaces one piece of a text file.",
        path=_PATH,
        old="Text that occurs exactly once.",
        new="What takes its place.",
    ),
    _tool(
        "submit",
        "Takes candidates/ through the whole gate, held-out cases included, and returns the verdicts. "
        "You may submit again; the fastest kernel that passed is kept.",
    ),
]


class _Failure(Exception):
    """A call went wrong in a way that the model can mend."""


class Tools:
    def __init__(self, sandbox: Sandbox, workspace: Path, budget: Budget, submit: Callable[[], str]) -> None:
        self._sandbox, self._workspace, self._budget, self.submit = sandbox, workspace, budget, submit

    def _bash(self, script: str, *arguments: str, **options: Any) -> str:
        seconds = min(MAX_SECONDS, self._budget.left().seconds)
        command = ["bash", "-c", script, "bash", *arguments]
        try:
            code, output = self._sandbox.run(
                command, self._workspace, seconds, watch=lambda _: self._budget.tick(), **options
            )
        except (ValueError, OSError) as error:  # a NUL byte, or an overlong command
            raise _Failure(f"the command could not start: {error}") from None
        if code != 0:
            raise _Failure(f"{output}\n[{f'killed after {seconds:.0f} s' if code is None else f'exit code {code}'}]")
        return output

    def shell(self, command: str) -> str:
        return self._bash(command) or "[no output]"

    def write_file(self, path: str, content: str) -> str:
        self._bash('mkdir -p -- "$(dirname -- "$1")" && cat > "$1"', path, stdin=content.encode(errors="replace"))
        return f"wrote {path}"

    def edit_file(self, path: str, old: str, new: str) -> str:
        text = self._bash('cat < "$1"', path, limit=_MAX_FILE)
        if len(text.encode()) > _MAX_FILE or "\ufffd" in text:
            raise _Failure(f"{path} is not UTF-8 text of at most {_MAX_FILE} bytes")
        if (count := text.count(old)) != 1:
            raise _Failure(f"`old` occurs {count} times in {path}, and must occur once")
        return self.write_file(path, text.replace(old, new))

    def call(self, name: str, arguments: Any) -> tuple[str, bool]:
        """The result, and whether it is a failure."""
        known = {tool["name"]: tool["input_schema"]["required"] for tool in SCHEMAS}
        try:
            if name not in known:
                raise _Failure(f"there is no tool {name!r}; the tools are {', '.join(known)}")
            given = arguments if isinstance(arguments, dict) else {}
            if missing := [key for key in known[name] if not isinstance(given.get(key), str)]:
                raise _Failure(f"{name} needs a string for {', '.join(missing)}")
            return getattr(self, name)(*(given[key] for key in known[name])), False
        except _Failure as failure:
            return str(failure), True
