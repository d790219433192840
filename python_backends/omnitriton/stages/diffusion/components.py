"""Loads the parts of a diffusers checkpoint. Only classes of diffusers and transformers are ever made."""

import importlib
import re
import zlib
from pathlib import Path
from typing import Any

import accelerate
import diffusers
import torch
from torch import nn

from omnitriton.loading.checkpoint import Checkpoint, split_revision
from omnitriton.ops.device import Device
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.settings import Settings
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion.block_streaming import stream_blocks
from omnitriton.stages.diffusion.checkpoint import INDEX, component_classes, download_components

CPU = torch.device("cpu")
# transformers has dropped these names, which older checkpoints still have.
RENAMED = {f"{model}FeatureExtractor": f"{model}ImageProcessor" for model in ("CLIP", "DPT", "ViT")}


def find_class(library: str, name: str) -> Any:
    """`library` may also be one of diffusers' pipeline packages."""
    try:
        module = library if library in ("diffusers", "transformers") else f"diffusers.pipelines.{library}"
        return getattr(importlib.import_module(module), RENAMED.get(name, name))
    except (ImportError, AttributeError, TypeError):
        raise SetupError(f"the installed {library} has no {name}; a checkpoint's own code is never run") from None


class Components:
    """Loads a checkpoint's models for one device, on the thread that loads the stage. It keeps none of them."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, device: Device, room: int = 0) -> None:
        """With offloading, `room` is the bytes of the device that a DiT's blocks may stay in."""
        self.checkpoint = checkpoint
        self.settings = settings
        self.device = device
        self._room = room
        self.index = checkpoint.json(INDEX)
        self.pipeline_class: str = self.index["_class_name"]
        self.classes = component_classes(checkpoint)
        self.weight_device = CPU if self.settings.enable_cpu_offload else self.device.place  # of the large parts
        diffusers.utils.logging.set_verbosity_error()
        diffusers.utils.logging.disable_progress_bar()

    @classmethod
    def open(cls, context: StageContext) -> "Components":
        """On the stage's own device."""
        download_components(context.checkpoint)
        room = context.plan.resident_bytes("dit") if context.settings.gpu_memory else 0
        return cls(context.checkpoint, context.settings, context.open_device(), room)

    def kind(self, name: str) -> Any:
        if name not in self.classes:
            raise SetupError(f"{self.checkpoint.name} lists no {name} in its model_index.json")
        return find_class(*self.classes[name])

    def load(self, name: str, **options: Any) -> Any:
        """A model is left wherever it was made, for `place_model` to place."""
        kind = self.kind(name)
        folder = self.checkpoint.folder / name
        try:
            if not issubclass(kind, nn.Module):
                return kind.from_pretrained(folder)
            if self.settings.dummy:
                model = self.empty_model(name, **options)
                return fill_randomly(model, self._dtype(kind), self.device.place, self.weight_device)
            return kind.from_pretrained(folder, dtype=self._dtype(kind), use_safetensors=True, **options).eval()
        except (OSError, ValueError) as error:
            raise SetupError(f"{folder} cannot be loaded: {error}") from None

    def empty_model(self, name: str, config: Any = None) -> Any:
        """The model with no weights."""
        kind = self.kind(name)
        folder = self.checkpoint.folder / name
        with accelerate.init_empty_weights():
            if issubclass(kind, diffusers.ModelMixin):
                return kind.from_config(kind.load_config(folder)).eval()
            return kind(config or self.config(name)).eval()

    def config(self, name: str) -> Any:
        """Of one of transformers' models."""
        return self.kind(name).config_class.from_pretrained(self.checkpoint.folder / name)

    def size(self, name: str, fp8_weights: str, skipped: str = "$") -> int:
        """In bytes. `fp8_weights` matches the names of those that are quantised, and `skipped` of some to leave out."""
        if not issubclass(self.kind(name), nn.Module):
            return 0
        return self._size(name, self.empty_model(name), name, fp8_weights, skipped)

    def block_sizes(self, name: str, fp8_weights: str, skipped: str) -> list[int]:
        """Likewise, of each block that `place_blocks` would be given."""
        blocks = repeated_blocks(self.empty_model(name)) if is_dit(name) else {}
        return [self._size(name, block, f"{name}.{path}", fp8_weights, skipped) for path, block in blocks.items()]

    def _size(self, name: str, module: nn.Module, prefix: str, fp8_weights: str, skipped: str) -> int:
        fp8 = self.settings.dit_quantization == "fp8"
        usual = self._dtype(self.kind(name)).itemsize
        return sum(
            weight.numel() * (1 if fp8 and re.match(fp8_weights, path) else usual)
            for path, weight in module.named_parameters(prefix)
            if not re.match(skipped, path)
        )

    def place_model(self, model: Any) -> Any:
        """With offloading, each layer's weights visit the device while the layer runs."""
        if not self.settings.enable_cpu_offload:
            return model.to(self.device.place)
        pinned = {name: each.pin_memory() if self.device.is_cuda else each for name, each in model.state_dict().items()}
        return accelerate.cpu_offload(model, self.device.place, state_dict=pinned)

    def place_blocks(self, model: Any, blocks: list[nn.Module]) -> Any:
        """For a DiT. With offloading, its blocks that find no room are copied to the device while others run."""
        if not self.settings.enable_cpu_offload or not blocks:
            return self.place_model(model)
        self._room = stream_blocks(model, blocks, self.device, self._room)
        return model

    def pipeline(self, kind: Any = None, **components: Any) -> Any:
        """The checkpoint's pipeline, or one of another `kind`, with only these parts."""
        kind = kind or find_class("diffusers", self.pipeline_class)
        required, optional = kind._get_signature_keys(kind)
        options = {key: value for key, value in self.index.items() if key in optional}
        return kind(
            **dict.fromkeys(required) | options | {key: components[key] for key in components.keys() & required}
        )

    def add_loras(self, pipeline: Any) -> None:
        """A pipeline's own reader also knows other trainers' formats. Without one, the DiT reads peft's."""
        read = getattr(pipeline, "load_lora_weights", None)
        models = [part for part in pipeline.components.values() if isinstance(part, nn.Module)]
        for name, source in self.settings.lora_files.items():
            path = Path(source)
            where, file = (str(path.parent), path.name) if path.suffix == ".safetensors" else (source, None)
            where, revision = (where, None) if path.exists() else split_revision(where)
            try:
                (read or pipeline.transformer.load_lora_adapter)(
                    where, weight_name=file, adapter_name=name, use_safetensors=True, revision=revision
                )
            except Exception as error:  # the hub's, safetensors' and peft's errors have no common base
                raise SetupError(f"loras: {name} cannot be loaded from {source}: {error}") from None
            if not any(name in getattr(model, "peft_config", ()) for model in models):
                raise SetupError(f"loras: {source} holds nothing for {self.pipeline_class}")

    def wants_fp8(self) -> bool:
        wanted = self.settings.dit_quantization == "fp8"
        if wanted and self.device.is_cuda and self.device.dtype != torch.bfloat16:
            raise SetupError("dit_quantization: fp8 needs bfloat16")
        return wanted

    def _dtype(self, kind: Any) -> torch.dtype:
        return torch.float32 if kind.__name__ == "AutoencoderKLWan" else self.device.dtype  # as its makers advise


def is_dit(name: str) -> bool:
    return name.startswith("transformer")


def repeated_blocks(model: Any) -> dict[str, nn.Module]:
    """The outermost, by their paths."""
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        is_inner = any(path.startswith(f"{outer}.") for outer in found)
        if type(module).__name__ in getattr(model, "_repeated_blocks", ()) and not is_inner:
            found[path] = module
    return found


def fill_randomly(
    model: nn.Module, dtype: torch.dtype, place: torch.device, kept_on: torch.device | None = None
) -> nn.Module:
    """A name gives the same tensor in every stage and every run with the same `place`."""
    for name, empty in list(model.named_parameters(remove_duplicate=False)):
        tensor = torch.empty(empty.shape, dtype=dtype, device=place)
        generator = torch.Generator(place).manual_seed(zlib.crc32(name.encode()))
        if empty.ndim < 2 or name.endswith("gamma"):
            tensor.normal_(float(not name.endswith("bias")), 0.05, generator=generator)
        else:
            tensor.normal_(0, empty[0].numel() ** -0.5, generator=generator)
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, nn.Parameter(tensor.to(kept_on or place), requires_grad=False))
    return model
