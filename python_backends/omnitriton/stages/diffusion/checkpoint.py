"""A diffusers checkpoint, as its family sees it before any stage has loaded it."""

from collections.abc import Callable, Iterable
from typing import Any

from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.memory import GIB, STREAMING_SLOTS, MemoryNeed
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.lazy import lazy
from omnitriton.protocol.messages import Capabilities, Medium
from omnitriton.protocol.settings import Settings

Components = lazy("omnitriton.stages.diffusion.components:Components")

INDEX = "model_index.json"
WORKING_ROOM = {"ar": 2 * GIB, "dit": 3 * GIB, "vae": 5 * GIB}  # activations, for pictures of about a megapixel
FP8_WEIGHTS = r"transformer.*(blocks|layers)\.\d+\.(?!.*(norm|mod))"  # those that are quantised


def pipeline_class(checkpoint: Checkpoint) -> str | None:
    return checkpoint.json(INDEX, required=False).get("_class_name")


def component_classes(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """Each one's library and class. It is in the subfolder of its name."""
    return {name: entry for name, entry in checkpoint.json(INDEX).items() if isinstance(entry, list) and all(entry)}


def download_components(checkpoint: Checkpoint) -> None:
    for name in component_classes(checkpoint):
        if checkpoint.json(f"{name}/config.json", required=False).get("quantization_config"):
            instead = "name its 16-bit original, and set dit_quantization or gpu_memory"
            raise SetupError(f"the {name} of {checkpoint.name} is quantised, which is not supported: {instead}")
    skipped = ["*.bin", "*.fp16.*", "*.onnx*", "*.msgpack", *["*.safetensors"] * checkpoint.dummy]
    checkpoint.fetch([f"{name}/*" for name in component_classes(checkpoint)], skipped)


def refuse_tensor_parallelism(checkpoint: Checkpoint, settings: Settings) -> None:
    """For a family in which every rank would hold the whole model, and repeat the others' work."""
    for stage in ("ar", "dit"):
        own = settings.of(stage)
        if own.tensor_parallel_size > 1 or own.enable_expert_parallel:
            key = "tensor_parallel_size" if own.tensor_parallel_size > 1 else "enable_expert_parallel"
            others = "give the dit cfg_parallel_size, ulysses_degree or num_replicas"
            raise SetupError(f"{key}: the {stage} of {pipeline_class(checkpoint)} cannot be split that way; {others}")


def diffusion_capabilities(
    family: str, settings: Settings, inputs: Iterable[str], medium: Medium = "image", needs_picture: bool = False
) -> Capabilities:
    """`inputs` are the media that it takes."""
    model = settings.image_model or ""
    required = ["image"] if needs_picture else []
    return Capabilities(
        family,
        model,
        [medium],
        ["text", *inputs],
        [medium],
        [],
        loras=list(settings.lora_files),
        required_inputs=required,
    )


def components_need(
    stage: str,
    resident: Iterable[str] = (),
    offloaded: Iterable[str] = (),
    fp8_weights: str = FP8_WEIGHTS,
    rarely_used: str = "$",
    working: int = 0,
) -> Callable[[Any, Any], MemoryNeed]:
    """A `StageSpec.need`. With `enable_cpu_offload`, only the `resident` components stay on the device, and under
    `gpu_memory` some of a DiT's blocks. `rarely_used` matches the weights that are no part of those. `working`
    is for a family whose activations have been measured.
    """

    def need(family: Any, device: Any) -> MemoryNeed:
        settings = family.settings
        components = Components(family.checkpoint, settings, device)
        names = [*resident, *(() if settings.enable_cpu_offload else offloaded)]
        room = GIB if stage == "vae" and settings.vae_use_tiling else working or WORKING_ROOM[stage]
        fixed = sum(components.size(name, fp8_weights) for name in names)
        streamed = 0
        for name in offloaded if settings.enable_cpu_offload else ():
            if blocks := components.block_sizes(name, fp8_weights, rarely_used):
                outside = components.size(name, fp8_weights, rarely_used) - sum(blocks)
                fixed += outside + STREAMING_SLOTS * max(blocks)
                streamed += sum(blocks)
        return MemoryNeed(fixed, working=room * device.is_cuda, streamed=streamed if settings.gpu_memory else 0)

    return need
