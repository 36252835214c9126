"""Loads a plan onto a GPU and replays it through the CUDA driver.

Everything but addresses and the stream is packed once, so a call costs its allocations and one driver call per step.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver as cu
from torch import Tensor

from . import cache
from .definition import Tensors
from .errors import KernelError
from .plan import Param, Plan, Step, View

# What Inductor's generated code uses: each is several times cheaper than its public form.
_empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_current_device = torch._C._cuda_getDevice
_current_stream = torch._C._cuda_getCurrentRawStream

_MAP_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def checked(result: Sequence[Any]) -> Any:
    if result[0]:
        raise KernelError(f"the CUDA driver answered {result[0].name}")
    return result[1] if len(result) > 1 else None


def driver_version() -> int:
    return int(checked(cu.cuDriverGetVersion()))


def _ensure_context(device: int) -> None:
    """A thread that has made no CUDA call yet, such as autograd's, has no context."""
    if not int(checked(cu.cuCtxGetCurrent())):
        checked(cu.cuCtxSetCurrent(checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(device))))))
    _thread.has_context = True


@functools.cache
def _module(key: str, device: int) -> Any:
    if (binary := cache.load(key)) is None:
        raise KernelError(f"binary {key} has vanished from the compile cache")
    return checked(cu.cuModuleLoadData(binary.cubin))


@functools.cache
def _function(key: str, name: str, device: int) -> Any:
    """The function, allowed all the shared memory there is."""
    status, function = cu.cuModuleGetFunction(_module(key, device), name.encode())
    if status:
        raise KernelError(f'cannot find the extern "C" kernel {name!r}: {status.name}')
    attribute = cu.CUfunction_attribute
    static = checked(cu.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
    most = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    dynamic = checked(cu.cuDeviceGetAttribute(most, checked(cu.cuDeviceGet(device)))) - static
    checked(cu.cuFuncSetAttribute(function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
    return function


class _TensorMap:
    """A TMA descriptor, encoded once and pointed at each call's buffer."""

    def __init__(self, view: View, box: Sequence[int], swizzle: int) -> None:
        self.buffer, self._offset = view.buffer, view.offset * view.itemsize
        self._memory = ctypes.create_string_buffer(256)
        self.address = (ctypes.addressof(self._memory) + 127) & ~127
        self._view, self._box, self._swizzle = view, box, swizzle
        self._map: Any = None
        self._base = 0
        # Drivers up to 13.1 set a bit that lets the hardware read past the end of a tensor under 128 KiB.
        extent = sum((size - 1) * step for size, step in zip(view.shape, view.stride, strict=True)) * view.itemsize
        self._clear_bit = extent < 2**17 and driver_version() <= 13010
        self._flags = ctypes.c_uint64.from_address(self.address + 8)

    def _encode(self, address: int) -> None:
        view = self._view
        encoded = checked(
            cu.cuTensorMapEncodeTiled(
                getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_MAP_TYPES[view.itemsize]}"),
                len(view.shape),
                address,
                [cu.cuuint64_t(size) for size in reversed(view.shape)],
                [cu.cuuint64_t(step * view.itemsize) for step in reversed(view.stride[:-1])],
                [cu.cuuint32_t(size) for size in reversed(self._box)],
                [cu.cuuint32_t(1)] * len(view.shape),
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cu.CUtensorMapSwizzle(self._swizzle),
                cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        ctypes.memmove(self.address, encoded.getPtr(), 128)
        self._map = cu.CUtensorMap(_ptr=self.address)

    def point_at(self, base: int) -> None:
        if base != self._base:
            if self._map is None:
                self._encode(base + self._offset)
            else:
                checked(cu.cuTensorMapReplaceAddress(self._map, base + self._offset))
            if self._clear_bit:
                self._flags.value &= ~(1 << 21)
            self._base = base


class Executable:
    """Call it with a spec's tensors to get its outputs."""

    def __init__(self, plan: Plan, device: int) -> None:
        self._device, self._copies = device, plan["copies"]
        self._outputs = slice(plan["inputs"], plan["inputs"] + plan["outputs"])
        views = [view and View(*view) for view in plan["buffers"]]
        self._buffers = [v and (tuple(v.shape), tuple(v.stride), getattr(torch, v.dtype)) for v in views]

        # Every step's pointer parameters refer to this one table, which a call fills with a single pack.
        params = [param for step in plan["steps"] for param in step["params"]]
        self._pointers = sorted({(param[1], param[2]) for param in params if param[0] == "pointer"})
        self._table = ctypes.create_string_buffer(8 * len(self._pointers) + 8)
        self._pack = struct.Struct(f"{len(self._pointers)}Q").pack_into
        self._maps: list[_TensorMap] = []
        self._alive: list[Any] = []
        self._stream = 0
        self._lock = threading.Lock()
        with torch.cuda.device(device):
            _ensure_context(device)
            self._steps = [self._load(step) for step in plan["steps"]]

    def _address(self, param: Param) -> int:
        if param[0] == "pointer":
            return ctypes.addressof(self._table) + 8 * self._pointers.index((param[1], param[2]))
        if param[0] == "map":
            self._maps.append(_TensorMap(View(*param[1]), *param[2:]))
            return self._maps[-1].address
        self._alive.append(ctypes.create_string_buffer(struct.pack(*param), 8))
        return ctypes.addressof(self._alive[-1])

    def _load(self, step: Step) -> tuple[Any, Any, int]:
        function = _function(step["binary"], step["name"], self._device)
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = step["grid"]
        config.blockDimX, config.blockDimY, config.blockDimZ = step["threads"], 1, 1
        config.sharedMemBytes = step["shared"]
        if step["overlap"]:
            attribute = cu.CUlaunchAttribute()
            attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        addresses = (ctypes.c_void_p * len(step["params"]))(*map(self._address, step["params"]))
        self._alive.append(addresses)
        return config, function, ctypes.addressof(addresses)

    def __call__(self, tensors: Tensors) -> list[Tensor | None]:
        if _current_device() != self._device:
            with torch.cuda.device(self._device):
                return self(tensors)
        buffers: list[Any] = [*tensors, *[buffer and _empty(*buffer) for buffer in self._buffers]]
        for index in self._copies:
            buffers[index] = buffers[index].clone(memory_format=torch.contiguous_format)
        self.launch(buffers)
        return buffers[self._outputs]

    def launch(self, buffers: Sequence[Any]) -> None:
        """Runs the steps on the current stream, with buffers that are laid out as the plan says."""
        if not _thread.has_context:
            _ensure_context(self._device)
        stream = _current_stream(self._device)
        with self._lock:
            self._pack(self._table, 0, *[buffers[index].data_ptr() + offset for index, offset in self._pointers])
            for tensor_map in self._maps:
                tensor_map.point_at(buffers[tensor_map.buffer].data_ptr())
            if stream != self._stream:
                self._stream = stream
                for config, _, _ in self._steps:
                    config.hStream = cu.CUstream(stream)
            for config, function, addresses in self._steps:
                result = cu.cuLaunchKernelEx(config, function, addresses, 0)
                if result[0]:
                    checked(result)
