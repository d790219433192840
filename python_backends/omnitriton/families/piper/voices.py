"""Piper voices: each is an ONNX file with its JSON beside it, or a name in the makers' collection on the hub."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from omnitriton.loading.checkpoint import fetching, hub, split_revision
from omnitriton.protocol.errors import RequestError, SetupError
from omnitriton.protocol.parameters import Parameters
from omnitriton.stages.talker.voices import Preset

COLLECTION = "rhasspy/piper-voices"
# Of the collection's English speakers. A voice's files do not say.
WOMEN = ("ljspeech", "cori", "amy", "kathleen", "kristin", "lessac", "alba", "jenny_dioco", "hfc_female")
MEN = ("john", "joe", "ryan", "alan", "bryce", "danny", "norman", "kusal", "hfc_male", "northern_english_male")
NAME = re.compile(r"(?P<locale>(?P<language>[a-z]+)_[A-Z]+)-(?P<speaker>\w+)-(?P<quality>\w+)")


class Voice(NamedTuple):
    name: str
    graph: Path
    config: dict[str, Any]

    @property
    def language(self) -> str:
        return self.config["espeak"]["voice"].split("-")[0]

    @property
    def locale(self) -> str:
        """espeak's plain "en" is British."""
        name = self.config["espeak"]["voice"].lower()
        return "en-gb" if name == "en" else name

    @property
    def preset(self) -> Preset:
        return Preset(self.language, "female" if self.name in WOMEN else "male" if self.name in MEN else None)

    @property
    def rate(self) -> int:
        return self.config["audio"]["sample_rate"]


def find_voice(name: str) -> Voice:
    plain, revision = (name, None) if name.endswith(".onnx") else split_revision(name)
    stem = Path(plain).name.removesuffix(".onnx")
    match = NAME.fullmatch(stem)
    if name.endswith(".onnx"):
        graph = Path(name)
    elif match:
        file = "{language}/{locale}/{speaker}/{quality}/".format_map(match.groupdict()) + f"{stem}.onnx"
        with fetching(name):
            graph = Path(hub.hf_hub_download(COLLECTION, file, revision=revision))
            hub.hf_hub_download(COLLECTION, f"{file}.json", revision=revision)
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
