"""A tiny random model of any type in transformers' auto mappings, and batches for it."""

import copy

import torch
from families import VOCABULARY, batch, transformers
from transformers.models.auto import modeling_auto

CAUSAL = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_WITH_IMAGES = (
    "gemma3",
    "llava",
    "paligemma",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "glm4v",
)
_TEXT_ALONE = ("gemma4", "idefics3", "internvl", "llama4", "minimax_m3_vl", "mistral3", "mllama", "qwen4", "smolvlm")
VISION = [
    name for name in (*_WITH_IMAGES, *_TEXT_ALONE) if name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
]
IMAGE_TOKEN = VOCABULARY + 1
MAX_PARAMETERS = 30_000_000
_LAYERS = 4

# Each value goes to those of its names that a config has.
_SIZES = [
    (VOCABULARY + 8, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (
        64,
        "hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim emb_dim out_hidden_size lru_width "
        "attention_hidden_size embedding_dim projection_dim projector_hidden_size "
        "merged_hidden_size input_embedding_size output_embedding_size",
    ),
    (
        32,
        "intermediate_size ffn_dim n_inner d_ff d_inner dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
        "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
        "expert_ffn_hidden_size moe_shared_expert_intermediate_size dense_intermediate_size",
    ),
    (_LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"),
    (
        4,
        "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
        "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads "
        "index_n_heads index_block_size mm_tokens_per_image",
    ),
    (
        2,
        "num_key_value_heads num_kv_heads num_global_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts "
        "linear_num_key_heads index_topk_blocks",
    ),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts"),
    (
        16,
        "head_dim global_head_dim kv_channels qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank index_head_dim "
        "linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input image_size "
        "mamba_d_head mamba_head_dim num_position_embeddings",
    ),
    (
        8,
        "sliding_window attention_chunk_size qk_rope_head_dim rotary_dim index_topk state_size mamba_d_state "
        "ssm_state_size chunk_size mamba_chunk_size mamba_n_heads mamba_num_heads",
    ),
    (128, "max_position_embeddings n_positions mamba_d_ssm"),
    (0, "num_kv_shared_layers num_nextn_predict_layers pad_token_id"),
]
_SETTINGS = {name: value for value, names in _SIZES for name in names.split()}
_SETTINGS |= {"patch_size": 4, "bos_token_id": 1, "eos_token_id": 2, "is_decoder": True, "initializer_range": 0.1}
_SETTINGS |= dict.fromkeys(("image_token_id", "image_token_index"), IMAGE_TOKEN)
# Set even where the default is None.
_NEEDED = ("head_dim", "pad_token_id", "rotary_dim", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")
_NEEDED += ("num_key_value_heads",)
_LAYER_LISTS = ("deepstack_visual_indexes", "fullatt_block_indexes", "moe_layers")
_PECULIAR = {
    "mamba2": {"num_heads": 8},
    "marian": {"decoder_vocab_size": VOCABULARY + 8},
    "zaya": {"num_experts_per_tok": 1},
    "xlnet": {"d_head": 16},
    "xmod": {"default_language": "en_XX"},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
}


def _one_of_each_kind(values):
    """A list with an entry for each layer."""
    kinds = [value for index, value in enumerate(values) if value not in values[:index]]
    return (kinds * _LAYERS)[-_LAYERS:]


def _shrunk(config, changes):
    """The arguments of a small config of the same class."""
    settings, layers = config.to_dict(), getattr(config, "num_hidden_layers", None)
    for name, value in settings.items():
        if isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
            settings[name] = _shrunk(inner, changes)
        elif name in _SETTINGS and not isinstance(value, (list, dict)) and (value is not None or name in _NEEDED):
            settings[name] = _SETTINGS[name]
        elif name in _LAYER_LISTS:
            settings[name] = [1]
        elif name == "per_layer_config":
            settings[name] = {}
        elif isinstance(value, (list, tuple)) and len(value) == layers:
            settings[name] = _one_of_each_kind(list(value))
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
            settings[name] = 0.0
    if "kv_lora_rank" in settings:
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in settings else {})
        settings.pop("qk_head_dim", None)
    rope = settings.get("rope_parameters")
    if isinstance(rope, dict) and ("mrope_section" in rope or "vl" in config.model_type or "4v" in config.model_type):
        pairs = int(8 * rope.get("partial_rotary_factor", 1))
        settings["rope_parameters"] = rope | {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    settings |= _PECULIAR.get(config.model_type, {})
    return settings | {name: value for name, value in changes.items() if name in settings}


def build(model_type, vision, **changes):
    """On eager attention and experts, in training mode. It raises whatever a type that needs more care raises."""
    auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default).from_dict(_shrunk(default, changes))
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    with torch.device("meta"):
        if (
            sum(each.numel() for each in auto.from_config(copy.deepcopy(config), **options).parameters())
            > MAX_PARAMETERS
        ):
            raise ValueError("it is still too large")
    torch.manual_seed(0)
    model = auto.from_config(config, **options)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # a state that is forgotten at once would hide a leak
                parameter -= 4
            if parameter.ndim == 1 or not parameter.any():
                parameter += 0.2 * torch.randn_like(parameter)
    return model.train()


def _image(model):
    """The arguments for one image, and its number of tokens."""
    settings = model.config.vision_config
    generator = torch.Generator().manual_seed(3)
    if hasattr(settings, "temporal_patch_size"):
        pixels = torch.randn(16, 3 * settings.temporal_patch_size * settings.patch_size**2, generator=generator)
        return {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 4]])}, 4
    return {"pixel_values": torch.randn(1, 3, 16, 16, generator=generator)}, getattr(
        model.config, "mm_tokens_per_image", 16
    )


def batch_for(model, layout, seed=1):
    """With an image in the second row's first document, for the types that `_image` knows."""
    inputs = batch(layout, seed=seed)
    if hasattr(model.config, "vision_config") and model.config.model_type in _WITH_IMAGES:
        image, count = _image(model)
        inputs["input_ids"][1, 2 : 2 + count] = IMAGE_TOKEN
        kinds = "mm_token_type_ids" if "image_grid_thw" in image else "token_type_ids"
        inputs |= image | (
            {} if model.config.model_type == "llava" else {kinds: (inputs["input_ids"] == IMAGE_TOKEN).long()}
        )
    return inputs
