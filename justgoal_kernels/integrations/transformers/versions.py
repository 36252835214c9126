"""All that is assumed of transformers' insides: its names, its keyword arguments and the text of its models.

Checked against 5.17 and 5.27. Whatever another version adds is unknown here, and so runs transformers' own code.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, GenerationMixin, masking_utils
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.loss import loss_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import ModelOutput, is_tracing, output_capturing

from ..patch.assumptions import is_library_code

__all__ = ["ALL_ATTENTION_FUNCTIONS", "ALL_EXPERTS_FUNCTIONS", "ModelOutput", "is_tracing", "loss_utils"]
__all__ += ["Cache", "CacheLayerMixin", "DynamicCache", "GenerationMixin", "LinearAttentionLayer"]


def _own(function: Any) -> Any:
    """Another library may have replaced it before this module was imported."""
    return function if is_library_code(function) else object()


# Keyword arguments that a model hands to all its layers, and that mean nothing to its sdpa or eager attention.
PASSED_ALONG = frozenset(
    {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep", "token_type_ids"}
    | {"output_attentions", "output_hidden_states", "output_router_logits"}
    | {"labels", "shift_labels", "ignore_index", "num_items_in_batch"}
    | {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
)
IMAGES = "pixel_values"  # how the names of the arguments for images and videos start

# Attention

SDPA, FLEX = _own(sdpa_attention_forward), _own(flex_attention_forward)
EAGER = "eager_attention_forward"  # each model's own, among its globals
ATTENTION_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
ATTENTION_OPTIONS = frozenset({"dropout", "scaling", "is_causal", "softcap", "s_aux", "sliding_window"})
# A sparse attention's choice of keys, for FlashAttention. The other functions get the same choice as their mask.
SELECTED_KEYS = "indices"
ATTENDS_TO_PIECES = re.compile(
    r"(?P<pieces>\w+) = \[torch\.split\((?P<x>\w+), (?P<lengths>\w+)\.tolist\(\), dim=2\) "
    r"for (?P=x) in \(\w+, \w+, \w+\)\]\n"
    r"(?P<outputs>\w+) = \[\w+\(self, (?P<piece>\w+, \w+, \w+), .*\)\[0\] "
    r"for \(?(?P=piece)\)? in zip\(\*(?P=pieces)\)\]\n"
    r"\w+ = torch\.cat\((?P=outputs), dim=1\)"
)


def reads_option(function: Any, name: str) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is None or name in (*code.co_varnames, *code.co_consts)


def attention_name(config: Any) -> str:
    """A config's attributes cost microseconds each."""
    return getattr(config, "__dict__", {}).get("_attn_implementation_internal") or "eager"


def registered_attention(name: str) -> Any:
    registry = ALL_ATTENTION_FUNCTIONS
    return registry._local_mapping.get(name) or registry._global_mapping.get(name)


def register_attention(name: str, attention: Callable[..., Any], mask: Callable[..., Any]) -> None:
    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, mask)  # without it, transformers would drop the padding


def collects_attention_weights() -> bool:
    return not torch.compiler.is_compiling() and "attentions" in (output_capturing._active_collector.get() or ())


def collects_outputs() -> bool:
    return bool(output_capturing._active_collector.get())


def is_output_collector(hook: Any) -> bool:
    """These hooks stay on a model once it has been asked for hidden states."""
    return getattr(hook, "__module__", None) == output_capturing.__name__


# Masks

CAUSAL_MASK_MAKERS = ("create_causal_mask", "create_sliding_window_causal_mask", "create_chunked_causal_mask")
RECURRENT_MASK_MAKER = "create_recurrent_attention_mask"  # gives the padding mask, or None if there is no padding
MASK_MAKER_OPTIONS = frozenset(
    {"config", "inputs_embeds", "attention_mask", "cache", "past_key_values", "position_ids", "layer_idx"}
    | {"allow_is_causal_skip"}
)
MASK_FUNCTIONS = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
OWN_MASKS = {
    "sdpa": _own(masking_utils.sdpa_mask),
    "eager": _own(masking_utils.eager_mask),
    "flex_attention": _own(masking_utils.flex_attention_mask),
}
causal_mask_function = masking_utils.causal_mask_function


def is_mask_maker(name: str, function: Any) -> bool:
    known = name in CAUSAL_MASK_MAKERS or name == RECURRENT_MASK_MAKER
    return known and inspect.unwrap(function).__globals__ is vars(masking_utils)


def _inner_code(name: str, *args: Any) -> Any:
    return getattr(masking_utils, name)(*args).__code__ if hasattr(masking_utils, name) else None


_AND = _inner_code("and_masks")
_BY_POSITIONS = _inner_code("remap_positions_for_packed_sequence", None, None)
_CUTS = (
    _inner_code("sliding_window_overlay", None),
    _inner_code("chunked_overlay", None, None),
    _inner_code("packed_sequence_mask_function", None),
)


def is_cut_causal_mask(function: Any) -> bool:
    """Whether a mask function is the causal one, cut down only by windows, chunks and packing."""
    code = getattr(function, "__code__", None)
    if code is not None and code is _BY_POSITIONS:
        return is_cut_causal_mask(inspect.getclosurevars(function).nonlocals["mask_function"])
    if code is _AND:
        (parts,) = inspect.getclosurevars(function).nonlocals.values()
        causal = [part for part in parts if getattr(part, "__code__", _AND) not in _CUTS]
        return bool(causal) and all(map(is_cut_causal_mask, causal))
    return function is causal_mask_function


_COUNT = (
    r"if position_ids is None:\n    (\w+) = \w+\.get_seq_length\(\) if \w+ is not None else 0\n"
    r"    position_ids = torch\.arange\(\w+\.shape\[1\], device=[\w.]+\) \+ \1\n"
)
COUNTS_POSITIONS = re.compile(_COUNT + r"    position_ids = position_ids\.unsqueeze\(0\)")
# For a model with three axes of positions. The optional fourth is the masks'.
COUNTS_POSITIONS_ON_AXES = re.compile(
    _COUNT + r"    position_ids = position_ids\.view\(1, 1, -1\)\.expand\(4, .*\nelif .*\n.*\n"
    r"if position_ids\.ndim == 3 and position_ids\.shape\[0\] == 4:\n"
    r"    (\w+) = position_ids\[0\]\n    position_ids = position_ids\[1:\]\nelse:\n    \2 = None"
)

# Backbones

TOKEN_INPUTS = ("input_ids", "inputs_embeds")
COLLECTED_OUTPUTS = ("output_hidden_states", "output_router_logits")
OUTPUT_OPTIONS = (*COLLECTED_OUTPUTS, "return_dict")
# A backbone only hands these along.
LOSS_ARGUMENTS = frozenset({"labels", "shift_labels", "ignore_index", "num_items_in_batch", "logits_to_keep"})
# The arguments of a call that may lose its padding.
UNPADDED_ARGUMENTS = LOSS_ARGUMENTS.union(
    TOKEN_INPUTS, OUTPUT_OPTIONS, ("attention_mask", "position_ids", "use_cache", "output_attentions")
)
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # a layer's attribute
_CHECKPOINT_OPTIONS = {"use_reentrant", "preserve_rng_state", "determinism_check", "early_stop"}
TOKEN_OUTPUTS = ("last_hidden_state", "hidden_states", "router_logits")
TRAINING_STATE = ("gradient_checkpointing", "_output_capturing_hooks_installed")  # attributes, false in a new model


def is_checkpointed(layer: nn.Module) -> bool:
    return layer.training and bool(vars(layer).get("gradient_checkpointing"))


def checkpoint_options(layer: nn.Module) -> dict[str, Any] | None:
    """None unless its checkpoint is torch's, and does nothing but recompute."""
    own = vars(layer).get(CHECKPOINT_FUNCTION)
    if type(own) is functools.partial and own.func is checkpoint and own.keywords.keys() <= _CHECKPOINT_OPTIONS:
        return own.keywords
    return None


@contextlib.contextmanager
def without_checkpoints(layers: Sequence[nn.Module]) -> Iterator[None]:
    """For layers that are checkpointed."""
    try:
        for layer in layers:
            vars(layer)["gradient_checkpointing"] = False
        yield
    finally:
        for layer in layers:
            vars(layer)["gradient_checkpointing"] = True


def tokens_in(given: dict[str, Any]) -> Any:
    """A backbone's ids or embeddings, among its arguments."""
    return next((given[name] for name in TOKEN_INPUTS if given.get(name) is not None), None)


def most_positions(config: Any) -> int | None:
    return getattr(config, "max_position_embeddings", None)


def query_width(config: Any) -> int:
    settings = vars(config)
    return (settings.get("num_attention_heads") or 0) * (settings.get("head_dim") or 0) or settings.get(
        "hidden_size", 0
    )


def is_model_code(function: Any) -> bool:
    return function.__globals__.get("__name__", "").startswith("transformers.models.")


# Generation

STEP_TENSORS = frozenset({*TOKEN_INPUTS, "position_ids", "token_type_ids", "per_layer_inputs"})
STEP_OPTIONS = frozenset({*OUTPUT_OPTIONS, "use_cache", "output_attentions", "logits_to_keep"})
# Whether a mask has the config's window: by its maker's name, and by its key in a dict of masks.
MAKER_SLIDES = {"create_causal_mask": False, "create_sliding_window_causal_mask": True}
LAYER_TYPE_SLIDES = {"full_attention": False, "sliding_attention": True}
CHECKS_LENGTHS = "_validate_generated_length"  # a model's method, which `generate` calls once it has settled them
CACHE_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer)
_CACHE_ATTRIBUTES = frozenset({"layers", "layer_class_to_replicate", "offloading", "_is_user_defined"})
_LAYER_METHODS = ("update", "get_seq_length", "get_mask_sizes", "update_conv_state", "update_recurrent_state")


class Limits(NamedTuple):
    """On the steps of a generation after its prefill."""

    least: int = 0
    most: int = 2**31
    beams: bool = False


def limits(config: Any = None, prompt_length: Any = None, *_: Any) -> Limits:
    """From the arguments of `CHECKS_LENGTHS`. They only guide the choice of sizes, and of when to capture."""
    if not (isinstance(prompt_length, int) and isinstance(getattr(config, "max_length", None), int)):
        return Limits()
    most = config.max_length - prompt_length - 1
    least = most if config.eos_token_id is None else (config.min_length or 0) - prompt_length - 1
    return Limits(0 if getattr(config, "is_assistant", False) else least, most, (config.num_beams or 1) > 1)


def is_plain_cache(cache: Any, *others: str) -> bool:
    known = _CACHE_ATTRIBUTES.issuperset(vars(cache).keys() - others)
    return known and not cache.offloading and is_library_code(cache.update.__func__)


def is_plain_layer(layer: Any) -> bool:
    methods = (getattr(layer, name) for name in _LAYER_METHODS if hasattr(layer, name))
    own = all(is_library_code(getattr(method, "__func__", method)) for method in methods)
    return own and not getattr(layer, "record_past", False)


def mask_window(config: Any, slides: bool) -> int | None:
    return getattr(config, "sliding_window", None) if slides else None


def window_of(layer: Any) -> int | None:
    """The layer keeps one key less than this."""
    return vars(layer).get("sliding_window")


def recurrent_states(layer: Any) -> list[tuple[dict[Any, Any], Any]]:
    """The table and the key of each tensor that a step changes in place."""
    tables = layer.conv_states, layer.recurrent_states
    found = [(table, key) for table in tables for key, state in table.items() if state is not None]
    counts = found and "cumulative_length_linear" in vars(layer)  # in 5.27, on the device
    return found + ([(vars(layer), "cumulative_length_linear")] if counts else [])


def cache_marks(layers: list[Any]) -> list[Any]:
    """What the layers keep on the host."""
    return [
        (
            len(state),
            state.get("cumulative_length"),
            state.get("record_past"),
            *state.get("has_previous_state", {}).values(),
        )
        for state in map(vars, layers)
    ]


def count_tokens(layers: list[Any], length: int) -> None:
    for layer in layers:
        if type(layer) is DynamicSlidingWindowLayer:
            layer.cumulative_length = length


# Hybrids

MASKS_BY_LAYER_TYPE = "causal_mask_mapping"  # the variable in a model's forward
RECURRENT_LAYER_TYPE = "linear_attention"
CACHE_VARIABLES = ("cache", "past_key_values")
FLASH_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")  # it needs all of them
PACKING_OPTIONS = ("cu_seq_lens_q", "cu_seqlens", "seq_idx")
RULE_OPTIONS = frozenset({"g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel"})
# 5.17 repeats the heads of q and k ahead of the rule, and 5.27 cuts the sequence for speculative decoding.
REPEATS_HEADS = re.compile(r"(\w+) = \1\.repeat_interleave\(self\.num_v_heads // self\.num_k_heads, dim=2\)")
JOINS_OUTPUTS = "torch.cat(all_outputs, dim=1)"
DECAY_PARAMETERS = ("A_log", "dt_bias")
COMPUTES_GATES = re.compile(
    r"(?P<beta>\w+) = (?P<b>\w+)\.sigmoid\(\)\n"
    r"(?P<g>\w+) = -self\.A_log\.float\(\)\.exp\(\) \* (?P<softplus>[\w.]+)\((?P<a>\w+)\.float\(\) \+ self\.dt_bias\)"
)
STORES_STATE = re.compile(
    r"if (?P<cache>\w+) is not None:\n"
    r"    (?P=cache)\.update_recurrent_state\((?P<state>\w+)(\.to\(torch\.float32\))?, self\.layer_idx\)"
)
_CACHES_STORE, _LAYERS_STORE = _own(Cache.update_recurrent_state), _own(LinearAttentionLayer.update_recurrent_state)


def _stores_with(owner: Any, store: Any) -> bool:
    name = "update_recurrent_state"
    return getattr(type(owner), name, None) is store and name not in owner.__dict__


def overwrites_state(cache: Any, module: Any, state: Any) -> bool:
    """Whether `STORES_STATE` only copies into this tensor. To roll back, a cache may first keep its old values."""
    if not _stores_with(cache, _CACHES_STORE):
        return False
    layer = cache.layers[module.layer_idx]
    return _stores_with(layer, _LAYERS_STORE) and not layer.record_past and layer.recurrent_states[0] is state


class Filters(NamedTuple):
    x: Tensor  # [B, C, S]
    weight: Tensor
    bias: Tensor | None
    cached: bool = False  # the function has a cache to update


CONVOLUTION_OPTIONS = ("activation", "weight", "bias")


def convolution_operands(args: tuple[Any, ...], options: dict[str, Any]) -> Filters | None:
    """5.17 passes x, the weight and the bias; 5.27 an nn.Conv1d, x, the cache and the layer's index."""
    args += tuple(options[name] for name in ("weight", "bias") if name in options)
    if len(args) == 4 and isinstance(conv := args[0], nn.Conv1d) and conv.dilation == (1,):
        return Filters(args[1], conv.weight.squeeze(1), conv.bias, args[2] is not None)
    return Filters(*args) if len(args) == 3 and isinstance(args[0], Tensor) else None


# Experts

OWN_EXPERTS = tuple(_own(ALL_EXPERTS_FUNCTIONS.get(name)) for name in ("auto", "grouped_mm", "batched_mm"))
BATCHED_EXPERTS = OWN_EXPERTS[-1]
EXPERT_STACKS = ("gate_up_proj", "down_proj")
EXPERTS_SIZES = {"num_experts": 4, "hidden_size": 8, "hidden_dim": 8}  # attributes, with their values in a probe
ROUTER_CHOICES = "top_k"  # an attribute
# Experts that run on a copy of all tokens each.
SCALES_COPIES = re.compile(
    r"\(?(?P<scores>\w+), \w+\)? = (?P<router>self\.\w+)\(\w+\)\n"
    r"(?P<copies>\w+) = \w+\.repeat\((?P=scores)\.shape\[1\], 1\)\n"
    r"(?P=copies) = (?P=copies) \* (?P=scores)\.transpose\(0, 1\)\.reshape\(-1, 1\)\n"
    r"(?P<results>\w+) = (?P<experts>self\.\w+)\((?P=copies)\)"
)
SUMS_RESULTS = "{results}.reshape({scores}.shape[1], -1, {results}.shape[-1]).sum(dim=0)"


def experts_name(config: Any) -> str | None:
    return config._experts_implementation


def experts_registry(forward: Any) -> Any:
    """The one that a forward looks into, if any. Quantised experts have one of their own."""
    if "experts_interface" not in getattr(getattr(forward, "__code__", None), "co_freevars", ()):
        return None
    return inspect.getclosurevars(forward).nonlocals["experts_interface"]


# Other linear layers, and checkpoints in the fine-grained FP8 format

CONV1D = "transformers.pytorch_utils.Conv1D"
FP8_FILE = "transformers.integrations.finegrained_fp8"
FP8_LINEAR = f"{FP8_FILE}.FP8Linear"
FP8_SCALE = "_scale_inv"  # after a weight's name. It multiplies.
# Its own kernels come from the hub, so no probe can run it. These are all the names that its forward may use.
FP8_LINEAR_NAMES = frozenset(
    {"weight", "element_size", "F", "linear", "bias", "fp8_linear", "weight_scale_inv", "block_size"}
    | {"activation_scale", "_deepgemm_disabled", "_apply_if_grad", "FP8LinearFunction"}
)
FP8_FUNCTIONS = ("fp8_linear", "finegrained_fp8_linear")  # that its layers and experts lead to
FP8_EXPERTS_REGISTRY = "ALL_FP8_EXPERTS_FUNCTIONS"


def is_fp8_experts(module: nn.Module) -> bool:
    return any([(cls.__module__, cls.__name__) == (FP8_FILE, "FP8Experts") for cls in type(module).__mro__])


def fp8_recipe(module: Any) -> tuple[list[int], str]:
    """The size of its weights' blocks, and how its inputs are scaled."""
    return list(module.block_size or ()), module.activation_scheme


# The loss

CAUSAL_LOSS = "ForCausalLMLoss"
BALANCING_LOSS = "load_balancing_loss_func"  # it leaves the padding out if it is given the mask
ADDS_BALANCE = re.compile(r"(?P<loss>\w+) \+= self\.[\w.]+ \* (?P<balance>\w+)\.to\((?P=loss)\.device\)")


def loss_options(function: Any) -> set[str]:
    """The named parameters of the causal loss, and of the function that it hands its `**kwargs` to."""
    signatures = (inspect.signature(each).parameters.values() for each in (function, loss_utils.fixed_cross_entropy))
    return {each.name for names in signatures for each in names if each.kind is not each.VAR_KEYWORD} - {
        "source",
        "target",
    }
