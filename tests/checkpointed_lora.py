"""A checkpointed model with LoRA, and its padded batches, as TRL's SFTTrainer makes them."""

import copy

import torch
from families import build
from trl_runs import peft, trl

import justgoal_kernels as jg

LAYERS = 3


def pair(options=None, checkpoints=None, **changes):
    """Patched and not, as SFTTrainer prepares them for LoRA, and the report."""
    plain = build("llama", "sdpa", **{"width": 32, "num_hidden_layers": LAYERS} | changes)
    report, models = jg.patch(patched := copy.deepcopy(plain), **options or {}), []
    for model in (patched, plain):
        trl.trainer.utils.add_fused_lm_head(model)
        model.gradient_checkpointing_enable({"use_reentrant": False} | (checkpoints or {}))
        torch.manual_seed(3)
        models.append(peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)))
    return *(model.train() for model in models), report


def inputs(lengths=(24, 4, 4, 4), device="cpu"):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(3, 256, mask.shape, generator=torch.Generator().manual_seed(0))
    tensors = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
    return {name: each.to(device) for name, each in tensors.items()} | {"fused_lm_head": True}
