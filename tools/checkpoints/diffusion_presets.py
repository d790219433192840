"""Qwen-Image, GLM-Image and Wan as pipelines in their published shapes, the first two also tiny."""

from pathlib import Path
from typing import Any

import accelerate
import diffusers
import torch
import transformers

from omnitriton.loading.tokenizer import stand_in_tokenizer

QWEN_TOKENS = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
GLM_TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ part.text if part.type == 'text' else '<|picture|><|image|><|/picture|>' }}{% endfor %}"
)


def tokenizer(size: int, fixed: dict[str, int], pad: str, **names: Any) -> Any:
    plain = stand_in_tokenizer(size, fixed)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer, pad_token=pad, chat_template=plain.chat_template, **names
    )


def decoder(layers: int, width: int, inner: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


def qwen_image(kind: str = "QwenImagePipeline", tiny: bool = False, **dit: Any) -> Any:
    def size(published: Any, small: Any) -> Any:
        return small if tiny else published

    text = decoder(*size((28, 3584, 18944, 28, 4, 152064), (2, 32, 48, 2, 1, 20_000)))
    ids = dict(zip(QWEN_TOKENS, range(text["vocab_size"] - len(QWEN_TOKENS), text["vocab_size"]), strict=True))
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": size([16, 24, 24], [2, 3, 3])}
    vision = {"depth": size(32, 1), "hidden_size": size(1280, 16), "intermediate_size": size(3420, 16)}
    vision |= {"num_heads": size(16, 2), "out_hidden_size": text["hidden_size"]}
    encoder = transformers.Qwen2_5_VLConfig(
        text_config=text | {"rope_parameters": rope, "rms_norm_eps": 1e-6, "bos_token_id": 0, "eos_token_id": 0},
        vision_config=vision | {"fullatt_block_indexes": size([7, 15, 23, 31], [])},
        vision_start_token_id=ids["<|vision_start|>"],
        vision_end_token_id=ids["<|vision_end|>"],
        image_token_id=ids["<|image_pad|>"],
        video_token_id=ids["<|video_pad|>"],
    )
    small = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 4, "axes_dims_rope": (4, 6, 6)}
    shifts = {"use_dynamic_shifting": True, "max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}
    parts = {
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(encoder),
        "tokenizer": tokenizer(text["vocab_size"], ids, "<|im_end|>"),
        "transformer": diffusers.QwenImageTransformer2DModel(
            joint_attention_dim=text["hidden_size"], **size({}, small) | dit
        ),
        "vae": diffusers.AutoencoderKLQwenImage(**size({}, {"base_dim": 4, "num_res_blocks": 1})),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(**shifts),
    }
    if "Edit" in kind:
        pictures = transformers.Qwen2VLImageProcessor(
            size={"shortest_edge": 56**2, "longest_edge": size(3584, 224) ** 2}
        )
        films = transformers.Qwen2VLVideoProcessor()
        parts["processor"] = transformers.Qwen2_5_VLProcessor(pictures, parts["tokenizer"], films)
    return getattr(diffusers, kind)(**parts)


def glm_image(tiny: bool = False) -> Any:
    """The language model has transformers' default shape, which is taken to be the published one."""

    def size(published: Any, small: Any) -> Any:
        return small if tiny else published

    codes = size(16384, 64)
    text = decoder(*size((40, 4096, 13696, 32, 2, 168064), (2, 64, 48, 2, 1, 20_000)))
    ids = {f"[code {code}]": code for code in range(codes)} | {"<|picture|>": codes, "<|/picture|>": codes + 1}
    ids |= {"<|image|>": codes + 200, "<|grid|>": codes + 201, "<|/grid|>": codes + 202, "<|pad|>": codes + 203}
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    text_config = text | {"vision_vocab_size": codes + 128, "pad_token_id": ids["<|pad|>"], "eos_token_id": codes + 1}
    config = transformers.GlmImageConfig(
        text_config=text_config | {"rope_parameters": rope | {"mrope_section": size([8, 12, 12], [2, 3, 3])}},
        vision_config=size({}, {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}),
        vq_config=size({}, {"embed_dim": 8, "latent_channels": 16, "num_embeddings": codes}),
        image_token_id=ids["<|image|>"],
        image_start_token_id=codes,
        image_end_token_id=codes + 1,
    )
    writer = transformers.GlmImageForConditionalGeneration(config)
    writer.generation_config.update(do_sample=True, temperature=0.9, suppress_tokens=[*range(codes, codes + 128)])
    names = {"image_token": "<|image|>", "grid_bos_token": "<|grid|>", "grid_eos_token": "<|/grid|>"}
    words = tokenizer(text["vocab_size"], ids, "<|pad|>", bos_token="<|picture|>", extra_special_tokens=names)
    sides = {"shortest_edge": size(512, 32) ** 2, "longest_edge": 2048**2}
    pictures = transformers.GlmImageImageProcessor(size=sides, patch_size=16, temporal_patch_size=1, merge_size=1)
    glyphs = t5(*size((12, 1472, 3584, 6, 64), (1, 16, 16, 2, 8)))
    dit = size({"num_attention_heads": 42, "attention_head_dim": 128}, {"num_attention_heads": 4, "num_layers": 2})
    dit |= size({}, {"attention_head_dim": 16, "time_embed_dim": 16, "condition_dim": 8})
    return diffusers.GlmImagePipeline(
        tokenizer=transformers.ByT5Tokenizer(),
        processor=transformers.GlmImageProcessor(pictures, words, GLM_TEMPLATE),
        text_encoder=glyphs,
        vision_language_encoder=writer,
        transformer=diffusers.GlmImageTransformer2DModel(
            text_embed_dim=glyphs.config.d_model, prior_vq_quantizer_codebook_size=codes, **dit
        ),
        vae=diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=size((128, 512, 1024, 1024), (8, 8, 8, 8)),
            layers_per_block=size(3, 1),
            norm_num_groups=size(32, 2),
            latent_channels=16,
            mid_block_add_attention=False,
            use_quant_conv=False,
            use_post_quant_conv=False,
            latents_mean=torch.linspace(-1, 1, 16, device="cpu").tolist(),
            latents_std=torch.linspace(2, 3, 16, device="cpu").tolist(),
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, time_shift_type="linear", base_shift=0.25, max_shift=0.75
        ),
    )


def wan22_ti2v() -> Any:
    """Wan2.2-TI2V-5B."""
    text = transformers.UMT5Config(vocab_size=256_384, d_model=4096, d_kv=64, d_ff=10240, num_layers=24, num_heads=64)
    return diffusers.WanPipeline(
        tokenizer=tokenizer(20_000, {"<|pad|>": 0}, "<|pad|>"),
        text_encoder=transformers.UMT5EncoderModel(text),
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=24, in_channels=48, out_channels=48, ffn_dim=14336, num_layers=30
        ),
        vae=diffusers.AutoencoderKLWan(
            base_dim=160,
            decoder_base_dim=256,
            z_dim=48,
            is_residual=True,
            in_channels=12,
            out_channels=12,
            patch_size=2,
            scale_factor_spatial=16,
            latents_mean=[0.0] * 48,
            latents_std=[1.0] * 48,
        ),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0
        ),
        expand_timesteps=True,
    )


def t5(layers: int, width: int, inner: int, heads: int, head: int) -> Any:
    shape = {"num_layers": layers, "d_model": width, "d_ff": inner, "num_heads": heads, "d_kv": head}
    return transformers.T5EncoderModel(transformers.T5Config(vocab_size=384, feed_forward_proj="gated-gelu", **shape))


def write_configs(folder: Path, make: Any) -> Path:
    """A checkpoint with no weights, for `--load-format dummy`."""
    with accelerate.init_empty_weights():
        pipeline = make()
    pipeline.save_config(folder)
    for name, part in pipeline.components.items():
        if isinstance(part, diffusers.ModelMixin):
            part.save_config(folder / name)
        elif part is not None:
            (part.config if isinstance(part, torch.nn.Module) else part).save_pretrained(folder / name)
    return folder
