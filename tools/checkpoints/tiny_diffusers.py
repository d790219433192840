"""Writes a tiny checkpoint of each pipeline that is checked.

python -m tools.checkpoints.tiny_diffusers FOLDER [NAME ...]
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers.pipelines.ltx2 import vocoder
from safetensors.torch import save_file

from omnitriton.stages.diffusion.components import fill_randomly
from tools.checkpoints.diffusion_presets import QWEN_TOKENS, decoder, glm_image, qwen_image, t5, tokenizer

TEXT = 16  # the text encoders' width
WORDS = 20_000  # their vocabulary
WAN = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": TEXT, "ffn_dim": 32, "num_layers": 2}


def _words(**options: Any) -> Any:
    return tokenizer(WORDS, {token: at for at, token in enumerate(QWEN_TOKENS)}, "<|im_end|>", **options)


def _wan_parts(**vae: Any) -> dict[str, Any]:
    config = transformers.UMT5Config(vocab_size=WORDS, d_model=TEXT, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    return {
        "tokenizer": _words(),
        "text_encoder": transformers.UMT5EncoderModel(config),
        "vae": diffusers.AutoencoderKLWan(base_dim=4, num_res_blocks=1, **vae),
        "scheduler": diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
    }


def wan21(**shape: int) -> Any:
    return diffusers.WanPipeline(transformer=diffusers.WanTransformer3DModel(**WAN | shape), **_wan_parts())


def wan21_i2v(**shape: int) -> Any:
    """It also sees its first frame through CLIP."""
    eyes = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=1, image_size=32, patch_size=16
    )
    return diffusers.WanImageToVideoPipeline(
        transformer=diffusers.WanTransformer3DModel(in_channels=36, image_dim=8, added_kv_proj_dim=32, **WAN | shape),
        image_encoder=transformers.CLIPVisionModel(eyes),
        image_processor=transformers.CLIPImageProcessor(size=32, crop_size=32),
        **_wan_parts(),
    )


def wan22() -> Any:
    """Two experts, of which the second takes the later steps."""
    experts = {name: diffusers.WanTransformer3DModel(**WAN) for name in ("transformer", "transformer_2")}
    return diffusers.WanPipeline(boundary_ratio=0.6, **experts, **_wan_parts())


def wan22_ti2v() -> Any:
    parts = _wan_parts(is_residual=True, in_channels=12, out_channels=12, patch_size=2, scale_factor_spatial=16)
    return diffusers.WanPipeline(transformer=diffusers.WanTransformer3DModel(**WAN), expand_timesteps=True, **parts)


def vace() -> Any:
    model = diffusers.WanVACETransformer3DModel(vace_layers=[0], **WAN)
    return diffusers.WanVACEPipeline(transformer=model, **_wan_parts())


def helios(kind: str = "HeliosPipeline", stages: int = 1) -> Any:
    scheduler = diffusers.HeliosScheduler(
        stages=stages, stage_range=[at / stages for at in range(stages + 1)], gamma=0.3
    )
    model = diffusers.HeliosTransformer3DModel(rope_dim=(4, 6, 6), **WAN)
    return getattr(diffusers, kind)(transformer=model, **_wan_parts() | {"scheduler": scheduler})


def ernie_image() -> Any:
    shape = {"hidden_size": 32, "num_attention_heads": 2, "num_layers": 2, "ffn_hidden_size": 32, "text_in_dim": TEXT}
    return diffusers.ErnieImagePipeline(
        diffusers.ErnieImageTransformer2DModel(in_channels=16, out_channels=16, rope_axes_dim=(4, 6, 6), **shape),
        diffusers.AutoencoderKLFlux2(
            block_out_channels=(8,) * 4, layers_per_block=1, latent_channels=4, norm_num_groups=2
        ),
        transformers.MistralModel(transformers.MistralConfig(**decoder(2, TEXT, 16, 2, 1, WORDS))),
        _words(model_max_length=64),
        diffusers.FlowMatchEulerDiscreteScheduler(),
    )


def ltx2(newer: bool = False) -> Any:
    """LTX-2.3 has gated attention, a projection for each modality, and a vocoder that extends the band."""
    text = decoder(1, TEXT, 16, 2, 1, WORDS) | {"head_dim": 8}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    gemma = transformers.Gemma3Config(text_config=text, vision_config=vision)
    dit: dict[str, Any] = {"in_channels": 4, "out_channels": 4, "audio_in_channels": 4, "audio_out_channels": 4}
    links: dict[str, Any] = {"per_modality_projections": newer, "video_hidden_dim": TEXT, "audio_hidden_dim": TEXT}
    for scope, link in ("", "video"), ("audio_", "audio"):
        dit |= {f"{scope}num_attention_heads": 2, f"{scope}attention_head_dim": 8, f"{scope}cross_attention_dim": TEXT}
        dit |= {f"{scope}gated_attn": newer, f"{scope}cross_attn_mod": newer}
        links |= {f"{link}_connector_num_attention_heads": 2, f"{link}_connector_attention_head_dim": 8}
        links |= {f"{link}_connector_num_layers": 1, f"{link}_connector_num_learnable_registers": None}
    sound = {"in_channels": 16, "hidden_channels": 64, "resnet_kernel_sizes": [3], "resnet_dilations": [[1, 3, 5]]}
    return diffusers.LTX2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLLTX2Video(
            latent_channels=4,
            block_out_channels=(8, 16, 32, 64),
            decoder_block_out_channels=(16, 32, 64),
            layers_per_block=(1,) * 5,
            decoder_layers_per_block=(1,) * 4,
            spatial_compression_ratio=32,
            temporal_compression_ratio=8,
        ),
        audio_vae=diffusers.AutoencoderKLLTX2Audio(base_channels=4, num_res_blocks=1, latent_channels=2, mel_bins=8),
        text_encoder=transformers.Gemma3ForConditionalGeneration(gemma),
        tokenizer=_words(),
        connectors=diffusers.LTX2TextConnectors(caption_channels=TEXT, text_proj_in_factor=2, **links),
        transformer=diffusers.LTX2VideoTransformer3DModel(
            num_layers=2, caption_channels=TEXT, use_prompt_embeddings=not newer, perturbed_attn=newer, **dit
        ),
        vocoder=vocoder.LTX2VocoderWithBWE(bwe_hidden_channels=32, **sound) if newer else vocoder.LTX2Vocoder(**sound),
    )


def hunyuan_video15() -> Any:
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 1, 1]}
    text = transformers.Qwen2_5_VLTextConfig(**decoder(3, TEXT, 16, 2, 1, WORDS), rope_parameters=rope)
    shape = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "num_refiner_layers": 1}
    widths = {"text_embed_dim": TEXT, "text_embed_2_dim": TEXT, "image_embed_dim": 8, "rope_axes_dim": (4, 6, 6)}
    return diffusers.HunyuanVideo15Pipeline(
        text_encoder=transformers.Qwen2_5_VLTextModel(text),
        tokenizer=_words(),
        transformer=diffusers.HunyuanVideo15Transformer3DModel(9, 4, task_type="t2v", **shape, **widths),
        vae=diffusers.AutoencoderKLHunyuanVideo15(latent_channels=4, block_out_channels=(8,) * 5, layers_per_block=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
        text_encoder_2=t5(1, TEXT, 16, 2, 8),
        tokenizer_2=transformers.ByT5Tokenizer(),
        guider=diffusers.ClassifierFreeGuidance(guidance_scale=6.0),
    )


def stable_diffusion() -> Any:
    """Stands for the pipelines that the general family was not written for."""
    text = transformers.CLIPTextConfig(**decoder(1, TEXT, 16, 2, 2, WORDS), bos_token_id=0, eos_token_id=1)
    blocks = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}
    return diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(3, 3, ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2, **blocks),
        transformers.CLIPTextModel(text),
        _words(model_max_length=77),
        diffusers.UNet2DConditionModel(
            sample_size=32,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=TEXT,
            attention_head_dim=2,
            **blocks,
        ),
        diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


PIPELINES: dict[str, Callable[[], Any]] = {
    "qwen_image": partial(qwen_image, tiny=True),
    "qwen_edit": partial(qwen_image, "QwenImageEditPipeline", tiny=True),
    "qwen_edit_plus": partial(qwen_image, "QwenImageEditPlusPipeline", tiny=True, zero_cond_t=True),
    "glm_image": partial(glm_image, tiny=True),
    "ernie_image": ernie_image,
    "wan21": wan21,
    "wan21_i2v": wan21_i2v,
    "wan21_flf": partial(wan21_i2v, pos_embed_seq_len=2 * 5),  # CLIP's rows for a first frame and a last one
    "wan22": wan22,
    "wan22_ti2v": wan22_ti2v,
    "vace": vace,
    "ltx2": ltx2,
    "ltx23": partial(ltx2, newer=True),
    "helios": helios,
    "helios_pyramid": partial(helios, "HeliosPyramidPipeline", 3),
    "hunyuan_video15": hunyuan_video15,
    "stable_diffusion": stable_diffusion,
}


def make(name: str) -> Any:
    torch.manual_seed(0)
    pipeline = PIPELINES[name]()
    models = torch.nn.ModuleList(part for part in pipeline.components.values() if isinstance(part, torch.nn.Module))
    fill_randomly(models.eval(), torch.float32, torch.device("cpu"))
    # Or a tiny DiT all but ignores its prompt, and its pictures.
    if name in ("vace", "helios", "stable_diffusion"):
        pipeline.vae.quant_conv.weight.data.chunk(2)[0].mul_(20)  # the latents' means
    louder = (
        "add_v_proj.weight",
        "norm_added_k.weight",
        *("to_v.weight", "norm_k.weight") * ("edit" in name or name == "vace"),
    )
    sees_by_clip = name in ("wan21_i2v", "wan21_flf")  # there they are the picture's, and would drown the prompt
    for path, weight in models.named_parameters():
        if path.endswith(louder) and not sees_by_clip:
            weight.data *= 6
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def write(folder: Path, name: str) -> Path:
    """With a LoRA adapter for the DiT beside it, in ink.safetensors."""
    (pipeline := make(name)).save_pretrained(folder)
    adapter = {}
    for path, layer in getattr(pipeline, "transformer", torch.nn.Module()).named_modules():
        if isinstance(layer, torch.nn.Linear) and ("blocks." in path or path.startswith("layers.")):
            adapter[f"transformer.{path}.lora_A.weight"] = torch.randn(2, layer.in_features) / layer.in_features**0.5
            adapter[f"transformer.{path}.lora_B.weight"] = torch.randn(layer.out_features, 2) / 2
    save_file(adapter, folder / "ink.safetensors")
    return folder


if __name__ == "__main__":
    for name in sys.argv[2:] or PIPELINES:
        write(Path(sys.argv[1], name), name)
