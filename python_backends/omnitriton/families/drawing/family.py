"""What a family that draws gives the stages."""

from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from huggingface_hub import snapshot_download

from omnitriton.engine.memory import GIB, Need
from omnitriton.families.checkpoint import Checkpoint, fetching
from omnitriton.messages import Capabilities, Medium
from omnitriton.settings import Settings
from omnitriton.worker import Worker

if TYPE_CHECKING:
    from omnitriton.families.drawing.parts import Parts
    from omnitriton.layers.device import Device

INDEX = "model_index.json"
WORKING_ROOM = {"ar": 2 * GIB, "dit": 3 * GIB, "vae": 5 * GIB}  # activations, for pictures of about a megapixel


class DrawFamily:
    name: ClassVar[str]
    pipelines: ClassVar[tuple[str, ...]] = ()  # the diffusers classes whose checkpoints it serves
    fp8_weights: ClassVar[str] = r"transformer.*(blocks|layers)\.\d+\.(?!.*(norm|mod))"  # those that are quantised

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        self.settings, self.checkpoint = settings, checkpoint
        self.index = checkpoint.json(INDEX)
        self.pipeline: str = self.index["_class_name"]
        # Each part's library and class. It is in the subfolder of its name.
        self.parts = {name: entry for name, entry in self.index.items() if isinstance(entry, list) and all(entry)}

    @property
    def medium(self) -> Medium:
        return "image"

    @property
    def inputs(self) -> list[str]:
        """The media that it takes."""
        raise NotImplementedError

    @cached_property
    def capabilities(self) -> Capabilities:
        drawn: list[str] = [self.medium]
        loras = list(self.settings.lora_files)
        return Capabilities(self.name, self.checkpoint.name, drawn, ["text", *self.inputs], drawn, [], loras=loras)

    def download(self) -> None:
        if Path(self.checkpoint.name).is_dir():
            return
        skipped = ["*.bin", "*.fp16.*", "*.onnx*", "*.msgpack", *["*.safetensors"] * self.checkpoint.dummy]
        with fetching(self.checkpoint.name):
            wanted = [f"{part}/*" for part in self.parts]
            snapshot_download(self.checkpoint.name, allow_patterns=wanted, ignore_patterns=skipped)

    def held_by(self, stage: str) -> list[str]:
        """The parts whose weights a stage loads."""
        raise NotImplementedError

    def stays(self, part: str) -> bool:
        """Whether a part's weights are on the device all the time."""
        return part == "vae" or not self.settings.enable_cpu_offload

    def needs(self, device: "Device") -> dict[str, Need]:
        size = cache(self.open_parts(device).size)
        rooms = WORKING_ROOM | ({"vae": GIB} if self.settings.vae_use_tiling else {})
        return {
            stage: Need(room * device.is_cuda + sum(size(name) for name in self.held_by(stage) if self.stays(name)))
            for stage, room in rooms.items()
            if self.held_by(stage)
        }

    def worker(self, stage: str) -> Worker:
        self.download()
        if stage == "dit" and not self.settings.enable_cpu_offload:
            from omnitriton import cards

            cards.cache_bytes(stage, self.settings)  # it fails, and says what each stage needs, if they do not fit
        return getattr(self, stage)()

    def vae(self) -> Worker:
        from omnitriton.families.drawing.latents import DecodingWorker

        return DecodingWorker(self.open_parts())

    def open_parts(self, device: "Device | None" = None) -> "Parts":
        """With no `device`, the stage's own, which becomes this thread's."""
        from omnitriton.families.drawing.parts import Parts
        from omnitriton.layers.device import Device

        if not device:
            (device := Device.open(self.settings)).activate()
        return Parts(self, device)
