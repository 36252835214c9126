"""Small models of the families that `jg.patch` is tested on, and the batches that they are given."""

import contextlib

import pytest
import torch

from justgoal_kernels.integrations.patch.deferred import Deferred
from justgoal_kernels.runtime.dispatch.modes import observed

transformers = pytest.importorskip("transformers")

VOCABULARY = 256
_WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_DENSE = {"rms_norm", "add_rms_norm", "glu", "linears", "attention", "linear_cross_entropy"}
NOT_OPS = {"gelu", "linears"}  # swaps that call torch
# The settings that reach each family's peculiarities, and the ops that it must run on.
FAMILIES = {
    "llama": ({}, _DENSE | {"rope"}),
    "mistral": ({"sliding_window": 8}, _DENSE | {"rope"}),
    "qwen2": (_WINDOWED | {"use_sliding_window": True}, _DENSE | {"rope"}),
    "qwen3": ({"tie_word_embeddings": True}, _DENSE | {"qk_norm_rope"}),
    "gemma2": (_WINDOWED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}, _DENSE | {"rope"}),
    "gemma3_text": (_WINDOWED, _DENSE | {"qk_norm_rope"}),
    "phi3": ({"partial_rotary_factor": 0.5}, _DENSE - {"linears"} | {"rope"}),
    "olmo2": ({}, _DENSE - {"add_rms_norm"} | {"rope"}),
    "gpt2": (
        {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
        {"layer_norm", "gelu", "attention", "linear_cross_entropy"},
    ),
    # Every token takes all experts, so that rounding cannot change its route.
    "gpt_oss": (_WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 4}, _DENSE - {"glu"} | {"rope", "moe"}),
}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
# Every token takes all experts, so that rounding cannot change its route.
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
HYBRIDS = {"qwen3_5_text": _LINEAR, "qwen3_5_moe_text": _LINEAR | _EXPERTS, "qwen3_next": _LINEAR | _EXPERTS}


def config(family, width=64, **changes):
    settings = {"vocab_size": VOCABULARY, "hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 4}
    settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.8 / width**0.5}
    if family != "gpt2":
        settings |= {"intermediate_size": 2 * width, "num_key_value_heads": 2, "head_dim": width // 4}
    if family.startswith("gemma"):
        settings |= {"query_pre_attn_scalar": width // 4}
    return transformers.AutoConfig.for_model(family, **settings | FAMILIES.get(family, [{}])[0] | changes)


def build(family, attention="eager", **changes):
    """In training mode. Vectors are random too, since a norm's weight of one would hide its being ignored."""
    torch.manual_seed(0)
    experts = {"experts_implementation": "eager"} if family == "gpt_oss" else {}
    model = transformers.AutoModelForCausalLM.from_config(
        config(family, **changes), attn_implementation=attention, **experts
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model.train()


def batch(layout="plain", length=24, device="cpu", seed=1):
    """No label is predicted from padding, where the attention back ends differ."""
    tokens = torch.randint(3, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(seed))
    mask, inputs, cut = torch.ones_like(tokens), {}, length // 3
    if layout == "packed":
        positions = [[*range(cut), *range(length - cut)], [*range(length - 5), *range(5)]]
        inputs["position_ids"] = torch.tensor(positions)
    elif layout != "plain":
        mask[0, {"left": slice(cut), "right": slice(-cut, None), "holes": slice(3, cut)}[layout]] = 0
        inputs["attention_mask"] = mask
    inputs |= {"input_ids": tokens, "labels": tokens.masked_fill(mask * mask.roll(1, 1) == 0, -100)}
    return {name: tensor.to(device) for name, tensor in inputs.items()} | {"use_cache": False}


def batches(count, *args):
    return [batch(*args, seed=seed) for seed in range(count)]


def step(model, inputs):
    """The loss, and every parameter's gradient."""
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def ops_of(model, inputs):
    """The names of our ops that a forward calls."""
    seen = []
    with observed(lambda op, args: seen.append(op.name)):
        model(**inputs)
    return seen


@contextlib.contextmanager
def attended_rows():
    """Gives a list, which gets the batch size and the length of each call of our attention, but for probes."""
    rows = []
    with observed(lambda op, args: op.name == "attention" and rows.append(tuple(args.query.shape[::2]))):
        yield rows


def is_lazy(logits):
    return isinstance(logits, Deferred) and not logits.is_made


def steps(model, inputs):
    """`step` on each batch, joined by parameter. On one batch, the error of a loss or of a few numbers is luck."""
    found = [step(model, each) for each in inputs]
    return {name: torch.cat([each[name].flatten() for each in found]) for name in found[0]}


def errors(found, truth):
    assert found.keys() == truth.keys()
    # Some gradients are zero but for rounding, such as that of a bias on the keys.
    floor = 1e-3 * torch.stack([value.float().norm() for value in truth.values()]).median()
    return {name: float((found[name].float() - value).norm() / (value.norm() + floor)) for name, value in truth.items()}


def assert_same_step(found, truth, tolerance=1e-4):
    wrong = {name: error for name, error in errors(found, truth).items() if not error <= tolerance}
    assert not wrong, wrong


def assert_as_close(patched, unpatched, truth, title=""):
    """The loss and each parameter's gradient have at most twice the unpatched error."""
    ours, theirs = errors(patched, truth), errors(unpatched, truth)
    ratios = sorted(((ours[name] / theirs[name], name) for name in truth), reverse=True)
    print(f"{title}: the worst ratios are", ", ".join(f"{ratio:.2f} ({name})" for ratio, name in ratios[:3]))
    wrong = {name: (ours[name], theirs[name]) for ratio, name in ratios if not ratio <= 2}
    assert not wrong, wrong
