"""Runs model-written commands under bubblewrap, with a cap on their time and output."""

import contextlib
import importlib.util
import itertools
import os
import select
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.stored.files import GENERATED, PACKAGE, ROOT

MAX_OUTPUT = 16_000  # bytes
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys", "/opt/nvidia")
_ETC = ("alternatives", "group", "ld.so.cache", "localtime", "nsswitch.conf", "passwd")
_ETC_FOR_NETWORK = ("hosts", "resolv.conf", "ssl/certs", "pki/tls/certs", "pki/ca-trust")
_VARIABLES = ("PATH", "LANG", "LD_LIBRARY_PATH", "LIBRARY_PATH")
_CUDA_VARIABLES = ("CUDA_HOME", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "TRITON_LIBCUDA_PATH")


class Result(NamedTuple):
    code: int | None  # None after a timeout
    output: str


def _sites() -> list[Path]:
    """The folders that this interpreter's libraries come from."""
    specs = filter(None, map(importlib.util.find_spec, ("torch", "triton", "numpy", "cuda")))
    found = [Path(folder).parent for spec in specs for folder in spec.submodule_search_locations or ()]
    return list(dict.fromkeys([*found, *map(Path, site.getsitepackages())]))


def _installation() -> list[Path]:
    """The system's programs, this Python and CUDA."""
    names = [*_SYSTEM, *(f"/etc/{name}" for name in _ETC), sys.prefix, sys.base_prefix]
    for variable in ("CUDA_HOME", "LD_LIBRARY_PATH"):
        names += filter(os.path.isabs, os.environ.get(variable, "").split(os.pathsep))
    libraries = [Path(sysconfig.get_path("stdlib")), *_sites()]
    return [*map(Path, names), Path(sys.executable).resolve().parents[1], *_sites(), *bytecode_of(libraries)]


def _bytecode_folder() -> Path | None:
    return Path(prefix).absolute() if (prefix := os.environ.get("PYTHONPYCACHEPREFIX")) else None


def bytecode_of(paths: Sequence[Path]) -> list[Path]:
    """Where PYTHONPYCACHEPREFIX puts these folders' bytecode. It holds that of the held-out cases too."""
    prefix = _bytecode_folder()
    return [prefix.joinpath(*path.parts[1:]) for path in _both_names(paths)] if prefix else []


def _both_names(paths: Sequence[Path]) -> list[Path]:
    return list(dict.fromkeys(name for path in paths if path.exists() for name in (path.absolute(), path.resolve())))


@dataclass(frozen=True)
class Sandbox:
    """What a command can reach. Paths are the same inside and outside. `enabled=False` keeps only the caps."""

    enabled: bool
    home: Path
    library: Path  # the folder that holds the `justgoal_kernels` to import
    writable: Sequence[Path] = ()
    readable: Sequence[Path] = ()
    hidden: Sequence[Path] = ()  # also where they lie inside the installation
    programs: Sequence[Path] = ()  # ahead of PATH
    network: bool = False
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)

    def _environment(self) -> dict[str, str]:
        kept = {name: os.environ[name] for name in (*_VARIABLES, *_CUDA_VARIABLES) if name in os.environ}
        path = [*self.programs, Path(sys.executable).parent, kept.get("PATH", os.defpath)]
        libraries = [self.library, *(folder for folder in _sites() if str(folder) not in site.getsitepackages())]
        if prefix := _bytecode_folder():
            kept["PYTHONPYCACHEPREFIX"] = str(prefix)
        return kept | {
            "PATH": os.pathsep.join(map(str, path)),
            "PYTHONPATH": os.pathsep.join(map(str, libraries)),
            "HOME": str(self.home),
            "TORCHINDUCTOR_CACHE_DIR": str(self.home / ".cache/inductor"),  # /tmp does not outlast a command
            **self.variables,
        }

    def _mounts(self) -> list[str]:
        network = [Path("/etc", name) for name in _ETC_FOR_NETWORK if self.network]
        shown = _both_names([*_installation(), *network])
        secrets = [ROOT, PACKAGE, GENERATED, *(each / PACKAGE.name for each in _sites()), *self.hidden]
        mounts = dict.fromkeys(shown, "--ro-bind")
        for path, secret in itertools.product(shown, _both_names([*secrets, *bytecode_of(secrets)])):
            if secret.is_relative_to(path.resolve()):  # under every name that it has: /lib is also /usr/lib
                mounts[path / secret.relative_to(path.resolve())] = "--tmpfs"
        mounts |= dict.fromkeys(_both_names(self.readable), "--ro-bind")
        mounts |= dict.fromkeys(_both_names([self.home, *self.writable]), "--bind")
        mounts |= dict.fromkeys(Path("/dev").glob("nvidia*"), "--dev-bind")
        arguments = ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        for path, kind in sorted(mounts.items()):  # parents first
            parent = next((each for each in path.parents if each in mounts), None)
            linked = parent and parent.resolve() / path.relative_to(parent) != path.resolve()
            # A link inside a mounted folder shows through already, and cannot be mounted on.
            if not (parent and linked and mounts[parent] != "--tmpfs"):
                arguments += [kind, str(path)] if kind == "--tmpfs" else [kind, str(path), str(path)]
        return arguments

    def _wrap(self, command: Sequence[str], folder: Path) -> list[str]:
        if not self.enabled:
            return list(command)
        if (program := shutil.which("bwrap")) is None:
            raise _unavailable("bwrap is not on the PATH")
        # Root would keep its capabilities, and with them could mount anything writable again.
        options = ["--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
        if self.network:
            options.append("--share-net")
        return [program, *options, *self._mounts(), "--chdir", str(folder), "--", *command]

    def run(
        self,
        command: Sequence[str],
        folder: Path,
        seconds: float,
        stdin: bytes = b"",
        limit: int = MAX_OUTPUT,
        watch: Callable[[bytes], None] = lambda _: None,
    ) -> Result:
        """Output beyond `limit` loses its middle. `watch` gets output as it comes, and is also called when idle."""
        deadline, output, dropped = time.monotonic() + seconds, bytearray(), 0
        with tempfile.TemporaryFile() as source:
            source.write(stdin)
            source.seek(0)
            process = subprocess.Popen(
                self._wrap(command, folder),
                cwd=folder,
                env=self._environment(),
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # no terminal to type into, and one group to kill
            )
        assert process.stdout is not None
        code = None
        try:
            while (left := deadline - time.monotonic()) > 0:
                ended = process.poll()
                ready = select.select([process.stdout], [], [], 0 if ended is not None else min(left, 0.5))[0]
                watch(chunk := os.read(process.stdout.fileno(), 2**16) if ready else b"")
                output += chunk
                if (excess := len(output) - limit) > 0:
                    del output[limit // 2 : limit // 2 + excess]
                    dropped += excess
                if not chunk and (code := ended) is not None:
                    break
                if ready and not chunk:  # it has closed its output
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(min(left, 0.5))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.stdout.close()
            process.wait()
        if dropped:
            output[limit // 2 : limit // 2] = f"\n[{dropped} bytes left out]\n".encode()
        return Result(code, output.decode(errors="replace"))


def _unavailable(cause: str) -> UsageError:
    return UsageError(
        f"there is no sandbox for model-written code ({cause}); "
        "install bubblewrap, or pass --no-sandbox to run that code with your own rights"
    )


def require() -> None:
    """Containers and hardened kernels often forbid the namespaces that bubblewrap needs, so this tries one."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        code, output = Sandbox(True, folder, folder).run([sys.executable, "-S", "-c", ""], folder, 60)
    if code != 0:
        raise _unavailable(" ".join(output.split()) or "bwrap failed")
