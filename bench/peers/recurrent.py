"""The peers of linear attention, and of the convolution and the norm around it."""

import functools
import gc
import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import justgoal_kernels as jg
from justgoal_kernels.ops.recurrent.delta_gates import delta_gates
from justgoal_kernels.runtime.specs.definition import OPS

from .contest import Contest, Function, Peer, always, compiled, imported


def allow_fla_backward() -> None:
    """Before Triton 3.7.1, flash-linear-attention refuses this backward on Hopper, since it may be miscompiled.

    It can still be timed.
    """
    vars(importlib.import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True


def keep_rule_uncompiled() -> None:
    """Has a compiled Qwen3.5 layer call the delta rule that an eager one calls.

    While torch 2.11 compiles, it claims to be exporting. transformers then passes over flash-linear-attention, and its
    own loop is unrolled, which takes minutes and more memory than an H100 has.
    """
    names = vars(importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5"))
    names["torch_chunk_gated_delta_rule"] = torch.compiler.disable(names["torch_chunk_gated_delta_rule"])


def forget_tunings() -> None:
    """flash-linear-attention keeps what it tuned on the first length that it saw, for every other length."""
    from triton.runtime import Autotuner

    for each in gc.get_objects():
        if issubclass(type(each), Autotuner):
            each.cache.clear()
            each.cache_results = False


def _fla_rule(inputs: Any) -> Function:
    allow_fla_backward()
    library = importlib.import_module("fla.ops")
    rule = library.chunk_kda if inputs.g.ndim == 4 else library.chunk_gated_delta_rule
    return lambda a: rule(*a[:5], use_qk_l2norm_in_kernel=a.qk_l2norm)[0]


def _our_step(inputs: Any) -> Function:
    """Like each contender that updates a state, on a copy of its own."""
    options = {"initial_state": inputs.initial_state.clone(), "qk_l2norm": True, "sigmoid_beta": True}
    return lambda a: jg.gated_delta_rule(*a[:5], A_log=a.A_log, dt_bias=a.dt_bias, update_state=True, **options)[0]


def _torch_step(inputs: Any) -> Function:
    state = inputs.initial_state.clone()
    return lambda a: OPS["delta_step"].fallback(a._replace(initial_state=state))


def fla_options(A_log: Tensor, dt_bias: Tensor) -> dict[str, Any]:
    """Those with which it normalises q and k and computes both gates itself."""
    switches = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "output_final_state")
    return dict.fromkeys(switches, True) | {"A_log": A_log, "dt_bias": dt_bias.flatten()}


def _fla_step(inputs: Any, transposed: bool = False) -> Function:
    """It can hold its state either way round."""
    library, options = importlib.import_module("fla.ops"), fla_options(inputs.A_log, inputs.dt_bias)
    rule = library.fused_recurrent_kda if inputs.g.ndim == 4 else library.fused_recurrent_gated_delta_rule
    state = inputs.initial_state.mT.contiguous() if transposed else inputs.initial_state
    return lambda a: rule(*a[:3], g=a.g, beta=a.beta, initial_state=state, state_v_first=transposed, **options)[0]


def _flashinfer_step(form: str, inputs: Any) -> Function | None:
    """Its three kernels for a float32 state. Each is given its output, which it would otherwise fill with zeros."""
    if inputs.g.ndim == 4 or (form == "mtp" and len(inputs.q) == 1):  # it fails to compile for a single token
        return None
    from flashinfer import gdn_decode

    state = inputs.initial_state if form == "decode" else inputs.initial_state.mT
    state = state.clone(memory_format=torch.contiguous_format)
    options = {"A_log": inputs.A_log, "dt_bias": inputs.dt_bias, "output": torch.empty_like(inputs.v)}
    if form == "mtp":
        slots = torch.arange(len(state), dtype=torch.int32, device=state.device)
        options |= {"initial_state_indices": slots, "disable_state_update": False}
    rule = getattr(gdn_decode, f"gated_delta_rule_{form}")
    return lambda a: rule(*a[:3], state, a=a.g, b=a.beta, use_qk_l2norm=True, **options)[0]


STEP_PEERS: dict[str, Peer] = {
    "jg": _our_step,
    "fla": _fla_step,
    "fla transposed": functools.partial(_fla_step, transposed=True),
    "flashinfer": functools.partial(_flashinfer_step, "decode"),
    "flashinfer transposed": functools.partial(_flashinfer_step, "decode_pretranspose"),
    "flashinfer mtp": functools.partial(_flashinfer_step, "mtp"),
}


def _fla_gates(inputs: Any) -> Function:
    family, name = ("kda", "fused_kda_gate") if inputs.g.ndim == 4 else ("gated_delta_rule", "fused_gdn_gate")
    gate = getattr(importlib.import_module(f"fla.ops.{family}.gate"), name)
    return lambda a: (gate(a.g, a.A_log, a.dt_bias.flatten()), a.beta.sigmoid())


CONTESTS = {
    "gated_rms_norm": Contest(
        {
            "jg": always(lambda a: jg.gated_rms_norm(a.input, a.gate, a.weight, a.eps)),
            "torch": always(lambda a: F.rms_norm(a.input, a.weight.shape, a.weight, a.eps) * F.silu(a.gate)),
            "compile": compiled("gated_rms_norm"),
            "fla": imported(
                "fla.modules.norm.fused_norm_gate",
                lambda m, a: m.rms_norm_gated(a.input, a.gate, a.weight, None, eps=a.eps),
            ),
        },
        {"rows": 64, "width": 128},
        "rows",
    ),
    "causal_conv1d": Contest(
        {
            "jg": always(lambda a: jg.causal_conv1d(a.input, a.weight, activation="silu")),
            "torch": always(OPS["causal_conv1d"].fallback),
            "compile": compiled("causal_conv1d"),
            "fla": imported(
                "fla.modules.causal_conv1d.ops", lambda m, a: m.causal_conv1d(a.input, a.weight, activation="silu")[0]
            ),
        },
        {"length": 16, "channels": 512},
        "batch",
    ),
    "gated_delta_rule": Contest(
        {
            "jg": always(lambda a: jg.gated_delta_rule(*a[:5], qk_l2norm=a.qk_l2norm)[0]),
            "torch": always(OPS["gated_delta_rule"].fallback),
            "fla": _fla_rule,
        },
        {"length": 16, "heads": 2, "key_heads": 2},
        "length",
    ),
    "delta_gates": Contest(
        {
            "jg": always(lambda a: delta_gates(*a)),
            "torch": always(OPS["delta_gates"].fallback),
            "compile": compiled("delta_gates"),
            "fla": _fla_gates,
        },
        {"length": 16, "heads": 8},
        "length",
    ),
    "delta_step": Contest(
        {"jg": _our_step, "torch": _torch_step, "fla": _fla_step}, {"batch": 1, "heads": 2, "key_heads": 2}, "batch"
    ),
}
