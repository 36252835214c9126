"""The models that the benchmarks train and run: real shapes, random weights."""

from typing import Any, Literal, NamedTuple

import torch

from .peers.recurrent import allow_fla_backward, keep_rule_uncompiled

RANK = 16  # of the adapters
REAL_TOKENS = (1024, 310, 655, 190, 480, 870, 260, 540)  # in the rows of a padded batch


class Job(NamedTuple):
    """How a row departs from training every weight in bfloat16 on full rows."""

    adapters: Literal["linear", "experts"] | None = None  # the layers that get PEFT's LoRA
    nf4: bool = False
    float32: bool = False
    padded: bool = False
    checkpointing: bool = False


class Row(NamedTuple):
    title: str
    family: str
    sizes: tuple[int, int, int, int, int, int, int]  # as in _SIZES
    tied: bool = True
    batch: int = 2
    length: int = 4096
    window: int | None = None
    recurrent: tuple[int, int] | None = None  # the heads of its linear attention, and their dimension
    experts: tuple[int, int] | None = None  # how many there are, and how many a token takes
    period: int = 6  # with a window: every so many layers, one is global
    job: Job | None = None

    def doing(self, words: str, job: Job) -> "Row":
        shape: dict[str, Any] = {"batch": len(REAL_TOKENS), "length": max(REAL_TOKENS)} if job.padded else {}
        return self._replace(title=f"{self.title}, {words}", job=job, **shape)


_SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
_QWEN = (28, 1024, 3072, 16, 8, 128, 151936)
MODELS = {
    "qwen3": Row("Qwen3 0.6B", "qwen3", _QWEN),
    "llama-1b": Row("Llama 3.2 1B", "llama", (16, 2048, 8192, 32, 8, 64, 128256)),
    "gemma3": Row("Gemma 3 1B", "gemma3_text", (26, 1152, 6912, 4, 1, 256, 262144), window=512),
    "llama-8b": Row("Llama 3 8B, 8 layers", "llama", (8, 4096, 14336, 32, 8, 128, 128256), tied=False),
    "qwen3.5": Row("Qwen3.5 0.8B", "qwen3_5_text", (24, 1024, 3584, 8, 2, 256, 248320), recurrent=(16, 128)),
    "qwen3-moe": Row(
        "Qwen3 30B-A3B, 4 layers", "qwen3_moe", (4, 2048, 768, 32, 4, 128, 151936), tied=False, experts=(128, 8)
    ),
    "gpt-oss": Row(
        "gpt-oss 20B, 2 layers",
        "gpt_oss",
        (2, 2880, 2880, 64, 8, 64, 201088),
        False,
        window=128,
        experts=(32, 4),
        period=2,
    ),
    "qwen3-long": Row("Qwen3 0.6B, 1 x 32,768 tokens", "qwen3", _QWEN, batch=1, length=32768),
    "qwen3-short": Row("Qwen3 0.6B, 1 x 1024 tokens", "qwen3", _QWEN, batch=1, length=1024),
}


def tiny(row: Row) -> Row:
    return row._replace(
        title=f"{row.title} (tiny)",
        sizes=(2, 64, 128, 4, 2, 16, 256),
        length=32,
        window=row.window and 8,
        recurrent=row.recurrent and (2, 16),
        experts=row.experts and (4, 2),
    )


def model_of(row: Row, contender: str, device: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    settings: dict[str, Any] = dict(zip(_SIZES, row.sizes, strict=True))
    if row.experts:  # the families name these in different ways
        names = ("num_experts", "num_local_experts")[row.family == "gpt_oss"], "num_experts_per_tok"
        settings |= dict(zip(names, row.experts, strict=True)) | {"moe_intermediate_size": row.sizes[2]}
    if row.window:  # a shortened model keeps one layer of each kind
        period = min(row.period, row.sizes[0])
        kinds = ["sliding_attention" if (index + 1) % period else "full_attention" for index in range(row.sizes[0])]
        settings |= {"sliding_window": row.window, "layer_types": kinds}
    if row.recurrent:  # every fourth layer has softmax attention
        settings["full_attention_interval"] = min(4, row.sizes[0])
        for kind in ("key", "value"):
            settings[f"linear_num_{kind}_heads"], settings[f"linear_{kind}_head_dim"] = row.recurrent
        if device == "cuda" and not contender.startswith("jg"):  # transformers uses it where it is installed
            allow_fla_backward()
        if contender.startswith("compile"):
            keep_rule_uncompiled()
    config = AutoConfig.for_model(
        row.family, tie_word_embeddings=row.tied, max_position_embeddings=row.length, use_cache=False, **settings
    )
    # FlexAttention is torch.compile's best for windows. It has no backward on a CPU.
    attention = "flex_attention" if row.window and contender.startswith("compile") and device == "cuda" else None
    job = row.job or Job()
    dtype = torch.float32 if job.float32 else torch.bfloat16
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    return (_in_nf4(model, device) if job.nf4 else model).train()


def _in_nf4(model: Any, device: str) -> Any:
    from transformers import BitsAndBytesConfig

    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    weights = {"state_dict": model.state_dict(), "dtype": torch.bfloat16, "device_map": {"": device}}
    return type(model).from_pretrained(None, config=model.config, quantization_config=nf4, **weights)


def lora_config(job: Job) -> Any:
    from peft import LoraConfig

    if job.adapters == "experts":
        parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        return LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=[], target_parameters=parameters)
    return LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
