"""Compiles `.cu` files: with NVRTC at first use, or with ninja and nvcc ahead of time. Both fill the same entry."""

import functools
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import KernelError
from ..plans.plan import Number, Param, Step, Tiles, View, pointer
from ..stored.files import cache_dir, locked, read_text, write_atomically
from ..stored.fingerprint import digest, file_hash
from ..stored.sources import headers_of
from . import cache
from .cache import Binary
from .cubin import function_sections

_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "float", torch.int32: "int", torch.int64: "i64"}
_TYPES |= dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2), "unsigned char")
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # the driver's codes, by the bytes in a block's row
_BACKEND = cache.backend_hash(__file__)


class CudaSource:
    """A `.cu` file as it was when its kernel was loaded."""

    def __init__(self, path: Path) -> None:
        self.path, self.text = path, read_text(path)
        self.headers = headers_of(path, self.text)
        named = {"": self.text, **self.headers}
        self.hash = digest(f"{name} {file_hash('.cu', text)}" for name, text in named.items())

    def write_headers(self, folder: Path) -> Path:
        """Returns the folder to search for them, for a compiler that reads files."""
        for name, text in self.headers.items():
            write_atomically(folder / self.hash / name, text.encode())
        return folder / self.hash


def _param(value: Any) -> Param:
    if isinstance(value, Tiles):
        view = value.view
        is_operand = view.itemsize == 2 or view.dtype.startswith("float8")  # of tensor cores
        return ("map", view, value.block, _SWIZZLES.get(value.block[-1] * view.itemsize, 0) if is_operand else 0)
    if isinstance(value, View):
        return pointer(value)
    if isinstance(value, Number):
        return value.param
    if isinstance(value, float):
        return ("f", value)
    if value is None or isinstance(value, int):
        return ("q", value or 0)
    raise KernelError(f"a CUDA kernel takes tensors, tiles(), None, integers and floats, not {type(value).__name__}")


@dataclass(frozen=True)
class CudaProgram:
    source: CudaSource
    name: str
    grid: Sequence[int]
    args: Sequence[Any]
    threads: int
    shared: int
    overlap: bool
    defines: Mapping[str, Any]
    capability: int

    @property
    def arch(self) -> str:
        return f"{self.capability}a" if self.capability >= 90 else str(self.capability)

    @property
    def _macros(self) -> str:
        """They head the source: on the command line they would also apply to the compiler's own headers."""
        values = {name: _TYPES[v] if isinstance(v, torch.dtype) else int(v) for name, v in self.defines.items()}
        return "".join(f"#define {name} {value}\n" for name, value in sorted(values.items()))

    @property
    def text(self) -> str:
        return f"{self._macros}#line 1\n{self.source.text}"

    @functools.cached_property
    def key(self) -> str:
        return cache.key_of(self.source.hash, self._macros, self.arch, _cuda_major(), _BACKEND)

    def code(self) -> list[str]:
        """The function's sections of a fresh cubin. The cache may hold that of nvcc, or of another NVRTC."""
        return function_sections(self.build().cubin, self.name)

    def build(self) -> Binary:
        from cuda.bindings import nvrtc

        headers = self.source.headers
        _, program = nvrtc.nvrtcCreateProgram(
            self.text.encode(),
            self.source.path.name.encode(),
            len(headers),
            [text.encode() for text in headers.values()],
            [name.encode() for name in headers],
        )
        try:
            options = [b"-std=c++17", f"-arch=sm_{self.arch}".encode()]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            if status:
                log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
                nvrtc.nvrtcGetProgramLog(program, log)
                raise KernelError(log.rstrip(b"\0").decode(errors="replace") or status.name)
            cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, cubin)
        finally:
            nvrtc.nvrtcDestroyProgram(program)
        return Binary(bytes(cubin), {"compiler": "nvrtc"})

    def step(self, binary: Binary) -> Step:
        return Step(
            binary=self.key,
            name=self.name,
            grid=self.grid,
            threads=self.threads,
            shared=self.shared,
            overlap=self.overlap,
            params=[_param(value) for value in self.args],
        )


def nvrtc_version() -> str:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return f"{major}.{minor}"


def _cuda_major() -> str:
    """A driver that runs this torch loads cubins of the same major version."""
    return (torch.version.cuda or "").partition(".")[0]


def find_tool(name: str) -> str | None:
    folders = [Path(sys.executable).parent, os.environ.get("PATH", "")]
    folders.append(Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda") / "bin")
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def toolchain() -> tuple[str, str] | None:
    """ninja, and an nvcc of torch's CUDA major version."""
    ninja, nvcc = find_tool("ninja"), find_tool("nvcc")
    if not (ninja and nvcc):
        return None
    version = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    return (ninja, nvcc) if f"release {_cuda_major()}." in version else None


def build_ahead(programs: Iterable[CudaProgram], ninja: str, nvcc: str, jobs: int) -> None:
    """Builds the programs that the cache lacks. Keys cover the headers, so a changed header rebuilds its users."""
    missing = {program.key: program for program in programs if cache.load(program.key) is None}
    if not missing:
        return
    folder = cache_dir() / "build"
    lines = ["rule nvcc", "  command = $nvcc -cubin $flags -o $out $in"]
    with locked(cache_dir() / "locks" / "build"):
        folder.mkdir(parents=True, exist_ok=True)
        for key, program in missing.items():
            (folder / f"{key}.cu").write_text(program.text, encoding="utf-8")
            headers = program.source.write_headers(folder.absolute())
            flags = ["-std=c++17", f"-gencode=arch=compute_{program.arch},code=sm_{program.arch}", f"-I{headers}"]
            lines.append(f"build {key}.cubin: nvcc {key}.cu")
            lines.append("  nvcc = " + shlex.quote(nvcc).replace("$", "$$"))
            lines.append("  flags = " + shlex.join(flags).replace("$", "$$"))
        (folder / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")
        done = subprocess.run([ninja, "-C", folder, f"-j{jobs}"], capture_output=True, text=True, check=False)
        if done.returncode:
            raise KernelError(f"nvcc failed:\n{done.stdout[-4000:]}{done.stderr[-1000:]}")
        for key in missing:
            cache.store(key, Binary((folder / f"{key}.cubin").read_bytes(), {"compiler": "nvcc"}))
        shutil.rmtree(folder)
