"""Tiny chat checkpoints of each architecture that the cascade takes."""

import transformers

from omnitriton.families.stand_in import stand_in_tokenizer
from tools.random_weights import randomise

LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
KINDS = {
    "llama": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}, "attention_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 24},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
}


def write_chat_model(folder, kind):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=600, num_hidden_layers=2, eos_token_id=599, **sizes, **KINDS[kind]
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomise(model)
    model.get_input_embeddings().weight.data *= 0.1  # or a tied head would only repeat its input
    model.save_pretrained(folder)
    stand_in_tokenizer(600, {"<|im_start|>": 598, "<|im_end|>": 599}).save_pretrained(folder)
    return folder
