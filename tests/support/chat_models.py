"""Tiny chat checkpoints of each architecture that the cascade takes."""

from copy import deepcopy

import transformers

from omnitriton.loading.tokenizer import stand_in_tokenizer
from tools.checkpoints.random_weights import randomise

LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
KINDS = {
    "llama": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}, "attention_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 24},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
GEMMA = {
    "head_dim": 16,
    "query_pre_attn_scalar": 5,
    "sliding_window": 18,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
    },
}
KINDS |= {  # the windows are shorter than the tests' prompts
    "mistral": {"sliding_window": 18, "head_dim": 16},
    "gemma3_text": GEMMA,
    "gemma3": GEMMA,
    "phi3": {
        "sliding_window": 18,
        "pad_token_id": None,
        "max_position_embeddings": 512,
        "original_max_position_embeddings": 64,
        "rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75},
    },
}
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}


def write_chat_model(folder, kind, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    text = {"vocab_size": 600, "num_hidden_layers": 2, "eos_token_id": 599} | sizes | deepcopy(KINDS[kind]) | changes
    nested = {"text_config": text, "vision_config": VISION | {"image_size": 32}, "mm_tokens_per_image": 4}
    config = transformers.AutoConfig.for_model(kind, **nested if kind == "gemma3" else text)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomise(model)
    model.get_input_embeddings().weight.data *= 0.1  # or a tied head would only repeat its input
    model.save_pretrained(folder)
    stand_in_tokenizer(600, {"<|im_start|>": 598, "<|im_end|>": 599}).save_pretrained(folder)
    return folder


def write_smolvlm(folder):
    """Like the published 2.2B, its tiles have pixels to spare, and its cells are of nine patches."""
    text = {"model_type": "llama", "vocab_size": 600, "num_hidden_layers": 2, "num_key_value_heads": 2}
    text |= {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "pad_token_id": None}
    vision = VISION | {"image_size": 55, "patch_size": 2}
    config = transformers.Idefics3Config(
        text_config=text, vision_config=vision, scale_factor=3, image_token_id=597, pad_token_id=0
    )
    model = transformers.Idefics3ForConditionalGeneration(config)
    randomise(model)
    model.model.connector.modality_projection.proj.weight.data *= 5
    model.save_pretrained(folder)
    marks = {"<fake_token_around_image>": 595, "<global-img>": 596, "<image>": 597, "<end_of_utterance>": 599}
    tokenizer = stand_in_tokenizer(600, marks)
    tokenizer.add_special_tokens({"extra_special_tokens": [*marks]})
    template = (
        "{% for message in messages %}{{ message.role }}: {% if message.content is string %}{{ message.content }}"
        "{% else %}{% for part in message.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}"
        "<end_of_utterance>{% endfor %}assistant:"
    )
    tokenizer.chat_template = template
    pictures = transformers.Idefics3ImageProcessor(size={"longest_edge": 165}, max_image_size={"longest_edge": 55})
    transformers.Idefics3Processor(pictures, tokenizer, 81, template).save_pretrained(folder)
    return folder
