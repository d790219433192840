"""vLLM's prompts as the SDK's arguments: text that is already templated, and media as arrays."""

import base64
import io
import re
from typing import Any

import numpy as np
import soundfile

from omnitriton.protocol.lazy import lazy
from omnitriton.sdk import wire
from omnitriton.sdk.results import OmnitritonError

mp4 = lazy("omnitriton.media.writers:mp4")

TEMPLATED = re.compile(r"\s*(<\|\w+\|>|<s>|<bos>|<start_of_turn>|\[INST\])")  # how chat templates' output begins
PLACEHOLDER = re.compile(r"<\|?(audio|image|video)(?:_pad)?\|?>", re.IGNORECASE)
# Qwen2.5-Omni's examples give a video's sound a place of its own, but the model has it among the frames.
SOUND_AFTER_VIDEO = re.compile(r"(?<=<\|VIDEO\|><\|vision_eos\|>)<\|audio_bos\|><\|AUDIO\|><\|audio_eos\|>")
KINDS = ("audio", "image", "video")
SPEECH_NAMES = {"text": "prompt", "speaker": "voice", "instruct": "instructions"}  # in `additional_information`
SPEECH_WIRING = ("task_type", "non_streaming_mode")  # what its talker needs to be told, and ours knows
FRAMES_A_SECOND = 2  # the rate at which the server samples, so it sees every frame


def arguments(options: dict[str, Any], chat: bool) -> dict[str, Any]:
    """The keywords of a call, among them the `prompt`, with vLLM's in the SDK's terms."""
    options = dict(options)
    if information := options.pop("additional_information", None):
        options.pop("prompt_token_ids", None)  # zeros, which only reserve its talker's positions
        options |= _speech(information)
    media = dict(options.pop("multi_modal_data", None) or {})
    options |= options.pop("mm_processor_kwargs", None) or {}
    if options.get("use_audio_in_video") and media.keys() >= {"audio", "video"}:
        media["video"] = _with_sound(_listed(media["video"]), _listed(media.pop("audio")))
    options |= {kind: _files(kind, data) for kind, data in media.items()}
    text = options.get("prompt")
    if chat and isinstance(text, str) and options.get("templated", TEMPLATED.match(text)):
        text = SOUND_AFTER_VIDEO.sub("", text) if options.get("use_audio_in_video") else text
        files = {kind: wire.read_each(options.pop(kind, None)) for kind in KINDS}
        content = [*_in_order(files, text), {"type": "text", "text": text}]
        options |= {"prompt": None, "templated": True, "messages": [{"role": "user", "content": content}]}
    return options


def _speech(information: dict[str, Any]) -> dict[str, Any]:
    """Qwen3-TTS's inputs, each of which is a list of one."""
    firsts = {key: _listed(value)[0] for key, value in information.items() if key not in SPEECH_WIRING}
    options = {SPEECH_NAMES.get(key, key): value for key, value in firsts.items()}
    if options.pop("x_vector_only_mode", False):
        options.pop("ref_text", None)
    if frames := options.pop("max_new_tokens", None):
        options["talker"] = {"max_tokens": frames}
    if "ref_audio" in options:
        options["ref_audio"] = _files("audio", options["ref_audio"])
    return options


def _in_order(files: dict[str, list[Any]], text: str) -> list[dict[str, Any]]:
    """As parts of a message, one for each placeholder."""
    places = [kind.lower() for kind in PLACEHOLDER.findall(text)]
    for kind, given in files.items():
        if len(given) != places.count(kind):
            raise OmnitritonError(f"the prompt has {places.count(kind)} {kind} placeholders for {len(given)} files")
    encoded = [(kind, base64.b64encode(files[kind].pop(0)).decode()) for kind in places]
    return [{"type": f"{kind}_url", f"{kind}_url": f"data:;base64,{data}"} for kind, data in encoded]


def _listed(data: Any) -> list[Any]:
    return data if isinstance(data, list) else [data]


def _files(kind: str, data: Any) -> Any:
    """A Pillow image, samples and their rate, or a video's frames. Anything else is a file already."""
    if isinstance(data, list):
        return [_files(kind, each) for each in data]
    if kind == "video" and isinstance(data, np.ndarray | tuple):
        return mp4(_frames(data), FRAMES_A_SECOND, True)
    file = io.BytesIO()
    if isinstance(data, tuple):
        soundfile.write(file, data[0], data[1], "FLOAT", format="WAV")
    elif hasattr(data, "save"):
        data.save(file, "PNG")
    return file.getvalue() or data


def _frames(video: Any) -> np.ndarray:
    """They may come with their metadata."""
    return video[0] if isinstance(video, tuple) else video


def _with_sound(videos: list[Any], sounds: list[Any]) -> list[Any]:
    """A video's file has its own. Frames are given the sound at the same place in the list."""
    if len(videos) != len(sounds):
        raise OmnitritonError(f"use_audio_in_video: there are {len(sounds)} sounds for {len(videos)} videos")
    files = []
    for video, sound in zip(videos, sounds, strict=True):
        if isinstance(video, np.ndarray | tuple):
            samples, rate = soundfile.read(io.BytesIO(wire.read(_files("audio", sound)) or b""), dtype="float32")
            video = mp4(_frames(video), FRAMES_A_SECOND, True, np.atleast_2d(samples.T), rate)
        files.append(video)
    return files
