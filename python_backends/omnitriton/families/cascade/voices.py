"""Piper voices: each is an ONNX file with its JSON beside it, or a name in the makers' collection on the hub."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download

from omnitriton.engine.memory import Need
from omnitriton.errors import RequestError, SetupError
from omnitriton.families.checkpoint import Checkpoint, fetching
from omnitriton.families.family import Family
from omnitriton.messages import Capabilities
from omnitriton.parameters import Parameters
from omnitriton.settings import Settings
from omnitriton.worker import Worker

COLLECTION = "rhasspy/piper-voices"
NAME = re.compile(r"(?P<locale>(?P<language>[a-z]+)_[A-Z]+)-(?P<speaker>\w+)-(?P<quality>\w+)")


class Voice(NamedTuple):
    name: str
    graph: Path
    config: dict[str, Any]

    @property
    def language(self) -> str:
        return self.config["espeak"]["voice"].split("-")[0]

    @property
    def rate(self) -> int:
        return self.config["audio"]["sample_rate"]


class Piper(Family):
    """The speaking half of the default cascade. It runs on the CPU."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        found = [find_voice(name.strip()) for name in settings.piper_voices.split(",") if name.strip()]
        self.files = {voice.name: voice for voice in found}
        if not found or len(self.files) < len(found):
            raise SetupError("piper_voices: expected one voice or more, each with a different name")
        self.language = found[0].language
        self.capabilities = Capabilities(
            "Piper", settings.model, ["speech", "speech_live"], ["text"], ["audio"], [*self.files]
        )

    def download(self) -> None:
        """Finding the voices did that."""

    def needs(self, device: Any) -> dict[str, Need]:
        return {}

    def talker(self) -> Worker:
        from omnitriton.families.cascade.talker import PiperTalker

        return PiperTalker(self)

    def code2wav(self) -> Worker:
        from omnitriton.families.cascade.code2wav import PiperVocoder

        return PiperVocoder(self.files)


def find_voice(name: str) -> Voice:
    stem = Path(name).name.removesuffix(".onnx")
    match = NAME.fullmatch(stem)
    if name.endswith(".onnx"):
        graph = Path(name)
    elif match:
        file = "{language}/{locale}/{speaker}/{quality}/".format_map(match.groupdict()) + f"{stem}.onnx"
        with fetching(name):
            graph = Path(hf_hub_download(COLLECTION, file))
            hf_hub_download(COLLECTION, f"{file}.json")
    else:
        raise SetupError(f"piper_voices: {name!r} is neither an .onnx file nor a name such as en_US-ljspeech-medium")
    try:
        config = json.loads(Path(f"{graph}.json").read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"piper_voices: {graph}.json cannot be read: {error}") from None
    if config.get("num_speakers", 1) > 1 or config.get("phoneme_type", "espeak") != "espeak":
        raise SetupError(f"piper_voices: {name} is not supported: it must have one speaker, and espeak phonemes")
    return Voice((match["speaker"] if match else stem).lower(), graph, config)


def check_parameters(parameters: Parameters) -> None:
    parameters.talker.refuse(("min_tokens", "ignore_eos"), "a Piper voice speaks its text and no more", "talker.")
    if (parameters.talker.temperature or 0) > 2:  # it scales the noise on durations, which then grow without bound
        raise RequestError("sampling_parameters.talker.temperature", "a Piper voice takes 0 to 2")
