"""Every private name of torch and Triton that the package uses, each with what stands in if a release drops it.

Where a name is there, it is exported as it is, so that it costs nothing. A missing one costs speed, never the import:
a public form takes its place, or an answer that turns its fast path off.
"""

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable, Sequence
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from packaging.version import InvalidVersion, Version
from torch import Tensor
from torch.autograd import forward_ad

CHECKED = {"torch": ("2.11", "2.16"), "triton": ("3.6", "3.9")}  # the tests run on these minor versions

NAMES: dict[str, bool] = {}  # whether each was found, as "module:attribute"


@functools.cache
def same_minor(first: str | None, second: str) -> bool:
    try:
        return Version(first or "").release[:2] == Version(second).release[:2]
    except InvalidVersion:
        return False


def is_checked(package: str, version: str) -> bool:
    return any(same_minor(minor, version) for minor in CHECKED[package])


def _find(name: str, otherwise: Any = None) -> Any:
    try:
        found, NAMES[name] = pkgutil.resolve_name(name), True
    except (ImportError, AttributeError):
        found, NAMES[name] = otherwise, False
    return found


def _require(name: str) -> Any:
    """For a name that is looked up when it is needed, and has no stand-in. A kernel then gives way to torch."""
    if (found := _find(name)) is None:
        package = name.partition(":")[0].partition(".")[0]
        raise ImportError(f"{package} has no {name}; this release was checked with {' and '.join(CHECKED[package])}")
    return found


# What dispatch must know of a call before it may give raw addresses to a kernel. Without one, all calls go to torch.

NEEDED_FOR_KERNELS: list[str] = []


def _for_kernels(name: str, otherwise: Any) -> Any:
    NEEDED_FOR_KERNELS.append(name)
    return _find(name, otherwise)


class _Absent:
    """Stands for a class. Nothing is an instance of it."""


modes_active = _for_kernels("torch:_C._len_torch_dispatch_stack", lambda: 0)
without_modes = _for_kernels("torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext)
functorch_active = _for_kernels("torch:_C._are_functorch_transforms_active", lambda: False)
graph_task_id = _for_kernels("torch:_C._current_graph_task_id", lambda: -1)  # -1 outside a backward pass
is_zero_tensor = _for_kernels("torch:Tensor._is_zerotensor", lambda tensor: False)
_forward_ad: Any = forward_ad
if _for_kernels("torch.autograd.forward_ad:_current_level", None) is None:
    _forward_ad = SimpleNamespace(_current_level=-1)
LACKING_FOR_KERNELS = [name for name in NEEDED_FOR_KERNELS if not NAMES[name]]


def forward_ad_active() -> bool:
    return _forward_ad._current_level >= 0


# Without these, what a compiler traces goes to torch.

FakeTensor = _find("torch._subclasses.fake_tensor:FakeTensor", _Absent)
FunctionalTensor = _find("torch._subclasses.functional_tensor:FunctionalTensor", _Absent)


def size_hint(size: torch.SymInt) -> int | None:
    """A symbolic size's value in the call that is being compiled, read without adding a guard."""
    return getattr(getattr(size, "node", None), "hint", None)


# Cheaper forms of public functions.


def _storage_is_readable(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def _reduction(size_average: bool | None, reduce: bool | None) -> str:
    return "none" if reduce is False else "sum" if size_average is False else "mean"


def _assert_now(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _each_norm(tensors: Sequence[Tensor], order: int, dtype: torch.dtype) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map_only(kind, function, item) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_map_only(kind, function, item) for item in tree)
    return function(tree) if isinstance(tree, kind) else tree


empty_strided_cuda = _find(
    "torch:_C._dynamo.guards._empty_strided_cuda",
    lambda shape, stride, dtype: torch.empty_strided(shape, stride, dtype=dtype, device="cuda"),
)
current_device = _find("torch:_C._cuda_getDevice", torch.cuda.current_device)
current_raw_stream = _find(
    "torch:_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
any_autocast = _find(
    "torch:_C._is_any_autocast_enabled", lambda: any(map(torch.is_autocast_enabled, ("cuda", "cpu", "xpu", "mps")))
)
set_grad_enabled = _find("torch:_C._set_grad_enabled", torch.set_grad_enabled)
jit_tracing = _find("torch:_C._is_tracing", torch.jit.is_tracing)
has_storage = _find("torch:_C._has_storage", _storage_is_readable)
flash_sdp_enabled = _find("torch:_C._get_flash_sdp_enabled", torch.backends.cuda.flash_sdp_enabled)
disable_dynamo = _find("torch:_disable_dynamo", torch.compiler.disable)  # the public one imports Dynamo at once
legacy_reduction = _find("torch.nn._reduction:legacy_get_string", _reduction)
assert_async = _find("torch:_assert_async", _assert_now)
cpu_has_bfloat16 = _find("torch:cpu._is_avx512_bf16_supported", lambda: False)
foreach_norm = _find("torch:_foreach_norm", _each_norm)
foreach_copy = _find("torch:_foreach_copy_", _copy_each)
tree_map_only = _find("torch.utils._pytree:tree_map_only", _map_only)


# Fast paths that are simply left out.

_TensorGuards = _find("torch:_C._dynamo.guards.TensorGuards")
_FUSED_ADAMW = [_find(f"torch:{name}") for name in ("_fused_adamw_", "_foreach_add_", "_foreach_sub_", "_foreach_div")]
fused_adamw, foreach_add, foreach_sub, foreach_div = _FUSED_ADAMW
HAS_FUSED_ADAMW = all(_FUSED_ADAMW)
# With this attribute, GradScaler leaves unscaling to an optimizer. Under another name it would do that itself.
SUPPORTS_AMP_SCALING = "_step_supports_amp_scaling"
COMPILE_POOL = "torch._inductor.compile_worker.subproc_pool"  # whose threads wait there from the first compile on


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """torch.compile's check that tensors are like these, or else one that never holds."""
    if _TensorGuards is None:
        return lambda *others: False
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


_HAS_NODE_CLASS = _find("torch.autograd.function:Function._backward_cls") is not None


def node_class(function: Any) -> type:
    """The type of the `grad_fn` that an autograd.Function gives."""
    return function._backward_cls if _HAS_NODE_CLASS else _Absent


def bare_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the wrappers that serve torch.func and other spellings of backward."""
    if not _HAS_NODE_CLASS:
        return function.apply
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


@functools.cache
def async_collective_tensor() -> Any:
    """Looked up late, since importing it is slow."""
    return _find("torch.distributed._functional_collectives:AsyncCollectiveTensor", _Absent)


def _blocking_all_to_all(flat: Tensor, expected: list[int], sent: list[int], group: Any) -> Tensor:
    received = flat.new_empty(sum(expected))
    torch.distributed.all_to_all_single(received, flat, expected, sent, group)
    return received


def all_to_all(flat: Tensor, expected: list[int], sent: list[int], group: Any) -> Tensor:
    """The functional form, which compilers can trace. Its result may still be under way."""
    collective = _find("torch.distributed._functional_collectives:all_to_all_single", _blocking_all_to_all)
    return collective(flat, expected, sent, group)


# For overrides of torch's ops, which are left out unless compilers can be told of them.

_frames = [
    _find(f"torch:_C._dynamo.eval_frame.{name}")
    for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP", "_FrameAction.DEFAULT")
]
_settings = _find("torch.compiler.config:_config")
_UNSET = _find("torch.utils._config_module:_UNSET_SENTINEL")
destroy_library = _find("torch.library:Library._destroy")
_HAS_DISPATCH_CACHE = _find("torch:ops.aten.rms_norm.default._dispatch_cache") is not None
CAN_OVERRIDE = _HAS_DISPATCH_CACHE and all(each is not None for each in (*_frames, _settings, _UNSET, destroy_library))


def hide_from_dynamo(code: CodeType, and_callees: bool = True) -> None:
    """Dynamo starts no graph at this code, at no cost in each call. It still traces it as part of another's."""
    set_strategy, strategy, skip, default = _frames
    if all(each is not None for each in _frames):
        set_strategy(code, strategy(skip, skip if and_callees else default))


def invalidate_compiled(overloads: Sequence[Any], tag: str | None) -> None:
    """Drops what compilers know of these ops, and adds `tag` to the keys of their caches on disk."""
    for overload in overloads:
        overload._dispatch_cache.clear()
    # Assigning the tag would reach only this thread in newer torch, and would hide the user's own.
    setting = _settings["cache_key_tag"]
    setting.env_value_force = _UNSET
    if tag:
        setting.env_value_force = f"{torch.compiler.config.cache_key_tag}[{tag}]"
    if dynamo := sys.modules.get("torch._dynamo"):
        getattr(dynamo, "reset_code_caches", torch.compiler.reset)()


# For the patch. Where it cannot be told, the answer is that there are hooks or modes, which leaves a model's own code.

_UNKNOWN = {"unknown": None}
saved_tensors_hooks = _find("torch:_C._autograd._top_saved_tensors_default_hooks", lambda ignore_is_tracing: _UNKNOWN)
function_modes = _find("torch.overrides:_get_current_function_mode_stack", lambda: [_UNKNOWN])
DeviceContext = _find("torch.utils._device:DeviceContext", _Absent)
function_mode_count = _find("torch:_C._len_torch_function_stack", lambda: 1)
builtin_linear = _find("torch:_C._nn.linear")
builtin_sdpa = _find("torch:_C._nn.scaled_dot_product_attention")
_after_forward, _before_forward, _after_backward, _before_backward = (
    _find(f"torch.nn.modules.module:_global_{kind}_hooks", _UNKNOWN)
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)
_exclude = _find("torch:_C._SetExcludeDispatchKeyGuard")
_keys = _find("torch:_C.DispatchKey")
CAN_RESTORE_AUTOGRAD = _exclude is not None and _keys is not None


def has_hooks(module: Any) -> bool:
    """Whether calling the module runs a hook, its own or a global one."""
    try:
        own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    except AttributeError:
        return True
    return bool(own or _after_forward or _before_forward or _after_backward or _before_backward)


def has_global_hooks() -> bool:
    return bool(_after_forward or _before_forward or _after_backward or _before_backward)


def all_hooks(module: Any) -> list[Any]:
    """All that `has_hooks` looks for."""
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    tables = [getattr(module, f"_{kind}_hooks", _UNKNOWN) for kind in kinds]
    tables += [_after_forward, _before_forward, _after_backward, _before_backward]
    return [hook for table in tables for hook in table.values()]


def is_compiled(module: Any) -> bool:
    """By its own `compile()`, or as the wrapper that `torch.compile` returns."""
    return module.__dict__.get("_compiled_call_impl") is not None or "_orig_mod" in module._modules


def is_managed_by_fsdp(module: Any) -> bool:
    """Both versions mark every module whose parameters they shard."""
    return "_is_fsdp_managed_module" in module.__dict__


def is_plain_call(state: dict[str, Any]) -> bool:
    """From a module's `__dict__`, quickly: it has no forward of its own, and neither `has_hooks` nor `is_compiled`."""
    try:
        if state["_forward_hooks"] or state["_forward_pre_hooks"] or state["_backward_hooks"]:
            return False
        if state["_backward_pre_hooks"] or _after_forward or _before_forward or _after_backward or _before_backward:
            return False
    except KeyError:
        return False
    return not ("forward" in state or "_compiled_call_impl" in state or "_orig_mod" in state["_modules"])


def forward_hooks(module: Any) -> Any:
    """All that may read the module's result."""
    return [*getattr(module, "_forward_hooks", _UNKNOWN).values(), *_after_forward.values()]


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of, if that can be read."""
    return getattr(tensor, "_base", None)


def version_of(tensor: Tensor) -> int | None:
    """The count of changes in place, or None if it cannot be read."""
    return getattr(tensor, "_version", None)


_storage_use_count = _find("torch:_C._storage_Use_Count")


def storage_users(tensor: Tensor) -> int | None:
    """A count that grows by one with each tensor on the same memory, or None if it cannot be read."""
    storage = tensor.untyped_storage()
    return _storage_use_count(storage._cdata) if _storage_use_count and hasattr(storage, "_cdata") else None


def saves_through_hooks(node: Any) -> bool:
    """Whether a node's first saved tensor went through a pack hook."""
    try:
        return bool(node._raw_saved_tensors[0].unpack_hook)
    except AttributeError:
        return True


class Checkpoint(NamedTuple):
    """A call of torch's non-reentrant `checkpoint`."""

    frame: Any  # the same object in its forward and its recomputation; it lives as long as what they saved
    recomputing: bool
    saved: int  # the number of tensors so far, in this pass
    saves_left: int | None = None  # until the recomputation is stopped, if it will be


def _closed_over(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def current_checkpoint() -> Checkpoint | None:
    """The one that a tensor would be saved for now. None for one with a `context_fn`, which may replay ops."""
    hooks = saved_tensors_hooks(True)
    if not isinstance(hooks, tuple) or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    try:
        pack: Any = getattr(hooks[0], "__wrapped__", hooks[0])
        recomputing = "frame" not in pack.__code__.co_freevars
        frame = _closed_over(pack, "target_frame_ref")() if recomputing else _closed_over(pack, "frame")
        if type(_closed_over(frame.recompute_fn, "recompute_context")) is not contextlib.nullcontext:
            return None
        if not recomputing:
            return Checkpoint(frame, False, len(frame.weak_holders))
        saved = frame.recomp_counter[_closed_over(pack, "gid")]
        return Checkpoint(frame, True, saved, len(frame.weak_holders) - saved if frame.early_stop else None)
    except (AttributeError, TypeError, ValueError):
        return None


@contextlib.contextmanager
def autograd_restored() -> Any:
    """Inside a library op, which runs below autograd, lets it record again. It needs `CAN_RESTORE_AUTOGRAD`."""
    with _exclude(_keys.AutogradFunctionality, False), _exclude(_keys.ADInplaceOrView, False):
        yield


# For tensors that are made when they are read. Without one of these, logits and masks are made at once.

_LAZY = [
    _find("torch:Tensor._make_wrapper_subclass"),
    _find("torch:_C._disabled_torch_function_impl"),
    _find("torch.utils._mode_utils:no_dispatch"),
    _find("torch:_C._AutoDispatchBelowADInplaceOrView"),
    _find("torch:ops.aten._to_copy.default"),
]
make_wrapper_subclass, no_torch_function, no_dispatch, below_version_counters, to_copy = _LAZY
HAS_LAZY_TENSORS = all(each is not None for each in _LAZY)


# For CUDA graphs of a model's layers, which are left out without one of these. A build for CPUs has none of `_cuda_`.

storage_at = _find("torch:_C._construct_storage_from_data_pointer")
_ALLOCATOR: list[Any] = [
    _find(f"torch:_C._cuda_{name}") if torch.version.cuda else None
    for name in (
        "beginAllocateCurrentThreadToPool",
        "endAllocateToPool",
        "releasePool",
        "attach_out_of_memory_observer",
    )
]
begin_allocating_to_pool, end_allocating_to_pool, release_pool, observe_out_of_memory = _ALLOCATOR
foreach_mul = _find("torch:_foreach_mul")
no_subclass_functions = _find("torch:_C.DisableTorchFunctionSubclass", contextlib.nullcontext)
CAN_CAPTURE = all((storage_at, *_ALLOCATOR, foreach_mul))


# For compiling and for the gate. Importing the package must not load Triton or Dynamo, so these are found on first use.

_LATE = {
    "ASTSource": "triton.compiler:ASTSource",
    "GPUTarget": "triton.backends.compiler:GPUTarget",
    "make_backend": "triton.compiler:make_backend",
    "triton_ir": "triton._C.libtriton:ir",
    "interpreter_builder": "triton.runtime.interpreter:interpreter_builder",
    "triton_key": "triton.runtime.cache:triton_key",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "dynamo_config": "torch._dynamo:config",
    "cuda_sleep": "torch.cuda:_sleep",
}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _require(_LATE[name])
