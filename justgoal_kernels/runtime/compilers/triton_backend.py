"""Triton as a plain compiler: its cubins go through the same cache and launcher as CUDA's.

That needs no GPU to compile and no C compiler to launch, and costs less host time than `kernel[grid](...)`.
"""

import functools
import re
import struct
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton

from ..._compat import ASTSource, GPUTarget
from ..errors import KernelError
from ..plans.plan import Number, Param, Step, Tiles, View, pointer
from .cache import Binary, backend_hash, key_of

_ELEMENTS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64", "bool": "i1"}
_ELEMENTS |= {"uint8": "u8", "int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64"}
_ELEMENTS |= {"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}
_STRUCT_CODES = {"i32": "i", "i64": "q", "fp32": "f"}
TENSOR_MEMORY_COLUMNS = 512  # of an SM, from sm_100 on
_BACKEND = backend_hash(__file__)
_compiling = threading.Lock()  # Triton's knobs are global


def _type_of(value: Any, declared: str = "") -> Any:
    if value is None:
        return "constexpr"
    if isinstance(value, View):
        return "*" + _ELEMENTS[value.dtype]
    if isinstance(value, Tiles):
        return f"tensordesc<{_ELEMENTS[value.view.dtype]}{list(value.block)}>"
    if isinstance(value, tuple):
        return tuple(_type_of(item) for item in value)
    if isinstance(value, Number) and value.integer:
        return "i64"
    if isinstance(value, float | Number) or declared == "fp32":
        return "fp32"
    return "i32" if -(2**31) <= value < 2**31 and declared != "i64" else "i64"


def _leaves(value: Any, kind: Any, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any, str]]:
    if isinstance(kind, tuple):
        for index, (item, item_kind) in enumerate(zip(value, kind, strict=True)):
            yield from _leaves(item, item_kind, (*path, index))
    else:
        yield path, value, kind


def _declared_sizes(ptx: str, name: str) -> list[int]:
    """The bytes of each parameter of a kernel, from lines such as `.param .align 64 .b8 name[128]`."""
    if (entry := re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*)\)", ptx)) is None:
        return []
    params = re.findall(r"\.param\b[^,]*?\.[bsuf](\d+)\b[^,\[]*(?:\[(\d+)\])?", entry[1])
    return [int(bits) // 8 * int(count or 1) for bits, count in params]


def _size_of(param: Param) -> int:
    return {"pointer": 8, "number": 4, "integer": 8, "map": 128}.get(param[0]) or struct.calcsize(param[0])


def _require_launchable(meta: Any) -> None:
    """Triton's own launcher would provide for these, or refuse them."""
    if meta.global_scratch_size:
        raise KernelError(f"{meta.name} makes tensor descriptors on the device; pass them with tiles() instead")
    if (columns := meta.tmem_size or 0) > TENSOR_MEMORY_COLUMNS:
        raise KernelError(f"{meta.name} needs {columns} columns of tensor memory, of {TENSOR_MEMORY_COLUMNS}")
    if meta.profile_scratch_size or meta.num_ctas != 1 or meta.launch_cooperative_grid:
        raise KernelError(f"{meta.name} needs a profiler's buffer, a cluster or a cooperative launch")


@dataclass(frozen=True)
class TritonProgram:
    function: Any
    grid: Sequence[int]
    args: Mapping[str, Any]
    options: Mapping[str, Any]
    capability: int

    @functools.cached_property
    def _signature(self) -> dict[str, Any]:
        return {
            param.name: "constexpr" if param.is_constexpr else _type_of(self.args[param.name], param.annotation)
            for param in self.function.params
        }

    @functools.cached_property
    def _flat(self) -> list[tuple[tuple[int, ...], Any, str]]:
        named = enumerate(self._signature.items())
        return [leaf for index, (name, kind) in named for leaf in _leaves(self.args[name], kind, (index,))]

    @functools.cached_property
    def _specialisation(self) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Constants, and what is known to be aligned: pointers to 16 bytes, integers to 8 (16 bytes of halves)."""
        constants, aligned = {}, {}
        for path, value, kind in self._flat:
            if kind == "constexpr":
                constants[path] = value
            elif self.function.params[path[0]].do_not_specialize:
                continue
            elif isinstance(value, View) and value.offset * value.itemsize % 16 == 0:
                aligned[path] = [["tt.divisibility", 16]]
            elif kind in ("i32", "i64") and not isinstance(value, Number) and value % 8 == 0:
                aligned[path] = [["tt.divisibility", 8]]
        return constants, aligned

    @functools.cached_property
    def key(self) -> str:
        source = triton.__version__, self.function.cache_key, _BACKEND
        return key_of(source, self._signature, self._specialisation, sorted(self.options.items()), self.capability)

    def _compiler_inputs(self) -> tuple[ASTSource, GPUTarget, dict[str, Any]]:
        source = ASTSource(self.function, self._signature, *self._specialisation)
        options = {
            "enable_fp_fusion": True,  # as the gate saw it; the default follows the environment and Triton's version
            **self.options,
            "sanitize_overflow": False,  # or `debug` would check every integer operation
        }
        return source, GPUTarget("cuda", self.capability, 32), options

    def code(self) -> list[str]:
        """The options and Triton's IR after inlining. They decide the cubin, and take a small part of its time."""
        from ..._compat import make_backend, triton_ir  # running a kernel needs neither

        source, target, options = self._compiler_inputs()
        backend, context = make_backend(target), triton_ir.context()
        parsed, stages = backend.parse_options(options), dict[str, Any]()
        backend.add_stages(stages, parsed, source.language)
        triton_ir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(parsed)
        module = source.make_ir(target, parsed, functions, backend.get_module_map(), context)
        text = stages["ttir"](module, {}).str_nodebug()
        unusual = options.items() - {("enable_fp_fusion", True)}
        return [repr((target, sorted(unusual))), text.replace(f"@{source.name}(", "@kernel(")]

    def build(self) -> Binary:
        # Triton's own cache would hold a second copy, with no check for damage.
        with _compiling, tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            compiled = triton.compile(*self._compiler_inputs())
            cubin, ptx, meta = compiled.asm["cubin"], compiled.asm["ptx"], compiled.metadata
        _require_launchable(meta)
        maps = [(list(each["block_size"]), each["swizzle"]) for each in meta.tensordesc_meta or ()]
        binary = Binary(cubin, {"name": meta.name, "threads": 32 * meta.num_warps, "shared": meta.shared, "maps": maps})
        # How Triton lays out arguments is no public interface, so any version may change it.
        ours, declared = list(map(_size_of, self.step(binary)["params"])), _declared_sizes(ptx, meta.name)
        if ours != declared:
            raise KernelError(
                f"Triton {triton.__version__} gave {meta.name} parameters of {declared} bytes, "
                f"where this release passes {ours}"
            )
        return binary

    def step(self, binary: Binary) -> Step:
        header = binary.header
        maps = iter(header["maps"])
        params: list[Param] = []
        for _, value, kind in self._flat:
            if kind == "constexpr":
                continue
            if isinstance(value, View):
                params.append(pointer(value))
            elif isinstance(value, Number):
                params.append(value.param)
            elif isinstance(value, Tiles):
                params.append(("map", value.view, *next(maps)))
                params += [("i", size) for size in value.view.shape] + [("q", step) for step in value.view.stride]
            else:
                params.append((_STRUCT_CODES[kind], value))
        params += [("q", 0), ("q", 0)]  # Triton appends two scratch pointers
        return Step(
            binary=self.key,
            name=header["name"],
            grid=self.grid,
            threads=header["threads"],
            shared=header["shared"],
            overlap=bool(self.options.get("launch_pdl")),
            params=params,
        )
