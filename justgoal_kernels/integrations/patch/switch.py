"""Moves a transformers model to our attention, where a probe shows that it computes what the model's eager one does."""

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from .attention import NAME
from .fusion import own_forward
from .masks import CausalMask
from .probe import agree, attempt, noise, twin
from .report import Report
from .swap import SWITCHED

_LENGTH = 7


class Switched(NamedTuple):
    """Unpickling one imports this module, and so registers the attention that the config names."""

    previous: str

    def undo(self, model: Any) -> None:
        if model.config._attn_implementation == NAME:
            model.config._attn_implementation_internal = self.previous


def _run(module: Any, implementation: str, mask: Any, x: torch.Tensor, table: Any) -> Any:
    module.config._attn_implementation_internal = implementation
    known = {"position_embeddings": table, "position_ids": torch.arange(_LENGTH)[None]}
    parameters = list(inspect.signature(module.forward).parameters.values())[1:]
    named = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and (p.default is p.empty or p.name in known)]
    return module(x, **{p.name: known.get(p.name) for p in named} | {"attention_mask": mask})[0]


def _confirmed(original: Any) -> bool:
    module, config = twin(original), original.config
    module.config = copy.copy(config)
    x, packed = noise(1, _LENGTH, config.hidden_size), CausalMask(torch.tensor([[0, 0, 1, 1, 1, 1, 1]]), 2)

    def eager(mask: CausalMask | None, table: Any) -> Any:
        seen = None if mask is None else mask.dense(_LENGTH, x.device)
        return _run(module, "eager", None if seen is None else seen.double().log().clamp(min=-1e30), x, table)

    # The width of cos is the model's business: take the first that its code accepts.
    dim = getattr(config, "qk_rope_head_dim", None) or getattr(module, "head_dim", None) or module.head_size
    for width in (dim, dim // 2, *range(2, dim, 2)):
        table = noise(1, _LENGTH, width), noise(1, _LENGTH, width)
        if (expected := attempt(eager, packed, table)) is not None:
            unmasked = eager(CausalMask(None, -1) if getattr(module, "is_causal", True) else None, table)
            pairs = ((packed, expected), (None, unmasked))
            return all(agree(_run(module, NAME, mask, x, table), truth, 1e-4) for mask, truth in pairs)
    return False


def _obstacle(owner: Any, layers: list[nn.Module]) -> str | None:
    if (current := owner.config._attn_implementation) not in ("eager", "sdpa", "flex_attention", NAME):
        return f"it was set to {current}"
    # Hybrid models disclaim serving back ends for their recurrent state, and yet take any attention with its own mask.
    hybrid = owner._supports_flash_attn and "linear_attention" in (getattr(owner.config, "layer_types", None) or ())
    if not ((owner._supports_attention_backend or hybrid) and owner._can_set_attn_implementation()):
        return "the model does not support other attention back ends"
    if owner.config.output_attentions:
        return "the config asks for attention weights"
    if not all(attempt(_confirmed, layer) for layer in layers):
        return "a probe could not confirm that ours computes the same"
    return None


def own_configs(model: nn.Module) -> None:
    """Other models may have been built from the same config object."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, memo)


def switch(model: nn.Module, report: Report) -> None:
    layers: dict[int, dict[str, nn.Module]] = {}
    for name, module in model.named_modules():
        if (forward := own_forward(module)) and "ALL_ATTENTION_FUNCTIONS" in forward.__code__.co_names:
            layers.setdefault(id(getattr(module, "config", None)), {})[name] = module
    owners = {id(module.config): module for module in model.modules() if isinstance(module, PreTrainedModel)}
    chosen = []
    for key, group in layers.items():
        reason = _obstacle(owners[key], list(group.values())) if key in owners else "patch the whole model to change it"
        chosen += [] if reason else [owners[key]]
        for name, module in group.items():
            report.add("attention", name, module, reason)
    if chosen:
        own_configs(model)
    for owner in chosen:
        vars(owner)[SWITCHED] = Switched(owner.config._attn_implementation)
        owner.config._attn_implementation_internal = NAME
