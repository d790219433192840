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

from omnitriton.errors import SetupError
from omnitriton.families.drawing.family import DrawFamily
from omnitriton.layers.device import Device

CPU = torch.device("cpu")


def find_class(library: str, name: str) -> Any:
    """`library` may also be one of diffusers' pipeline packages."""
    try:
        module = library if library in ("diffusers", "transformers") else f"diffusers.pipelines.{library}"
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, TypeError):
        raise SetupError(f"the installed {library} has no {name}; a checkpoint's own code is never run") from None


class Parts:
    def __init__(self, family: DrawFamily, device: Device) -> None:
        self.family, self.settings, self.device = family, family.settings, device
        self.home = CPU if self.settings.enable_cpu_offload else self.device.place  # of the large parts
        diffusers.utils.logging.set_verbosity_error()
        diffusers.utils.logging.disable_progress_bar()

    def kind(self, name: str) -> Any:
        if name not in self.family.parts:
            raise SetupError(f"{self.family.checkpoint.name} lists no {name} in its model_index.json")
        return find_class(*self.family.parts[name])

    def load(self, name: str, **options: Any) -> Any:
        """A model is left wherever it was made, for `settle` to place."""
        kind, folder = self.kind(name), self.family.checkpoint.folder / name
        try:
            if not issubclass(kind, nn.Module):
                return kind.from_pretrained(folder)
            if self.settings.dummy:
                return fill_randomly(self.outline(name, **options), self._dtype(kind), self.home)
            return kind.from_pretrained(folder, dtype=self._dtype(kind), use_safetensors=True, **options).eval()
        except (OSError, ValueError) as error:
            raise SetupError(f"{folder} cannot be loaded: {error}") from None

    def outline(self, name: str, config: Any = None) -> Any:
        """The model with no weights."""
        kind, folder = self.kind(name), self.family.checkpoint.folder / name
        with accelerate.init_empty_weights():
            if issubclass(kind, diffusers.ModelMixin):
                return kind.from_config(kind.load_config(folder)).eval()
            return kind(config or self.config(name)).eval()

    def config(self, name: str) -> Any:
        """Of one of transformers' models."""
        return self.kind(name).config_class.from_pretrained(self.family.checkpoint.folder / name)

    def size(self, name: str) -> int:
        """In bytes."""
        if not issubclass(self.kind(name), nn.Module):
            return 0
        fp8, usual = self.settings.dit_quantization == "fp8", self._dtype(self.kind(name)).itemsize
        return sum(
            weight.numel() * (1 if fp8 and re.match(self.family.fp8_weights, path) else usual)
            for path, weight in self.outline(name).named_parameters(name)
        )

    def settle(self, model: Any) -> Any:
        """With offloading, each layer's weights visit the device while the layer runs."""
        if not self.settings.enable_cpu_offload:
            return model.to(self.device.place)
        pinned = {name: each.pin_memory() if self.device.is_cuda else each for name, each in model.state_dict().items()}
        return accelerate.cpu_offload(model, self.device.place, state_dict=pinned)

    def pipeline(self, kind: Any = None, **parts: Any) -> Any:
        """The checkpoint's pipeline, or one of another `kind`, with only these parts."""
        kind = kind or find_class("diffusers", self.family.pipeline)
        required, optional = kind._get_signature_keys(kind)
        options = {key: value for key, value in self.family.index.items() if key in optional}
        return kind(**dict.fromkeys(required) | options | {key: parts[key] for key in parts.keys() & required})

    def add_loras(self, pipeline: Any) -> None:
        """A pipeline's own reader also knows other trainers' formats. Without one, the DiT reads peft's."""
        read = getattr(pipeline, "load_lora_weights", None)
        models = [part for part in pipeline.components.values() if isinstance(part, nn.Module)]
        for name, source in self.settings.lora_files.items():
            path = Path(source)
            where, file = (str(path.parent), path.name) if path.suffix == ".safetensors" else (source, None)
            try:
                (read or pipeline.transformer.load_lora_adapter)(
                    where, weight_name=file, adapter_name=name, use_safetensors=True
                )
            except Exception as error:  # the hub's, safetensors' and peft's errors have no common base
                raise SetupError(f"loras: {name} cannot be loaded from {source}: {error}") from None
            if not any(name in getattr(model, "peft_config", ()) for model in models):
                raise SetupError(f"loras: {source} holds nothing for {self.family.pipeline}")

    def wants_fp8(self) -> bool:
        wanted, device = self.settings.dit_quantization == "fp8", self.device
        if (
            wanted
            and device.is_cuda
            and (device.dtype != torch.bfloat16 or torch.cuda.get_device_capability() < (8, 9))
        ):
            raise SetupError("dit_quantization: fp8 needs bfloat16, and a card of compute capability 8.9 or later")
        return wanted

    def _dtype(self, kind: Any) -> torch.dtype:
        return torch.float32 if kind.__name__ == "AutoencoderKLWan" else self.device.dtype  # as its makers advise


def fill_randomly(model: nn.Module, dtype: torch.dtype, place: torch.device) -> nn.Module:
    """A name gives the same tensor in every stage and every run on the same device."""
    for name, empty in list(model.named_parameters(remove_duplicate=False)):
        tensor = torch.empty(empty.shape, dtype=dtype, device=place)
        generator = torch.Generator(place).manual_seed(zlib.crc32(name.encode()))
        if empty.ndim < 2 or name.endswith("gamma"):
            tensor.normal_(float(not name.endswith("bias")), 0.05, generator=generator)
        else:
            tensor.normal_(0, empty[0].numel() ** -0.5, generator=generator)
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, nn.Parameter(tensor, requires_grad=False))
    return model
