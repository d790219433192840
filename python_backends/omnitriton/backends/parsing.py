"""A request's tensors to a typed opening. Checks that need the loaded model are the first stage's."""

import secrets
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from omnitriton.backends import conversation, limits
from omnitriton.backends.fields import file_bytes, parse_json
from omnitriton.errors import RequestError
from omnitriton.messages import Attachment, Chat, Drawing, MediaKind, Medium, Speech, Transcription, Turn
from omnitriton.parameters import DrawParameters, Parameters, Sampling
from omnitriton.settings import Settings

LONGEST_DESCRIPTION = 32_000  # characters
LENGTH_KEYS = ("max_tokens", "min_tokens", "ignore_eos")
MEDIA: tuple[MediaKind, ...] = ("image", "video", "audio")

Shape = TypeVar("Shape", bound=Sampling)


class Inputs:
    """A request's BYTES tensors, and its Triton parameters as JSON. An empty input is the same as a missing one."""

    def __init__(
        self, tensors: dict[str, list[bytes]], settings: Settings | None = None, request_parameters: str = ""
    ) -> None:
        self.settings = settings or Settings()
        self._tensors = {name: [value for value in values if value] for name, values in tensors.items()}
        self._request_parameters = request_parameters

    def check_size(self) -> None:
        size = sum(len(value) for values in self._tensors.values() for value in values)
        limits.check("request", size, "bytes", self.settings, "max_request_bytes")

    def check_length(self, field: str, characters: int, key: str) -> None:
        limits.check(field, characters, "characters", self.settings, key)

    def verbatim(self, name: str) -> str:
        try:
            return b"".join(self._tensors.get(name, ())).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise RequestError(name, f"the text is not UTF-8 (byte {error.start})") from None

    def text(self, name: str) -> str | None:
        return text if (text := self.verbatim(name)).strip() else None

    def json(self, name: str) -> str | None:
        limits.check_nesting(name, (text := self.text(name)) or "", self.settings)
        return text

    def files(self, name: str) -> list[bytes]:
        return [file_bytes(value) for value in self._tensors.get(name, ())]

    def attachments(self, kind: MediaKind, name: str = "") -> list[Attachment]:
        files = self.files(name := name or kind)
        return [Attachment(kind, data, f"{name}[{at}]" if len(files) > 1 else name) for at, data in enumerate(files)]

    def parameters(self, defaulted: Collection[str] = Parameters.__struct_fields__) -> Parameters:
        """The operator's defaults apply to the keys in `defaulted`."""
        defaults = msgspec.json.decode(self.settings.default_sampling_parameters)
        _check(
            parameters := self.parameters_as(Parameters, {key: defaults[key] for key in defaults.keys() & defaulted})
        )
        return parameters

    def parameters_as(self, shape: type[Shape], defaults: dict[str, Any]) -> Shape:
        """`sampling_parameters` over Triton's request parameters, with a seed drawn if there is none."""
        name = "sampling_parameters"
        merged = parse_json(name, self._request_parameters or "{}", dict[str, Any])
        merged |= parse_json(name, self.json(name) or "{}", dict[str, Any])
        given = {key: value for key, value in merged.items() if value is not None and not _is_tritons(key)}
        if isinstance(given.get("modalities"), str):  # a request parameter cannot be a list
            given["modalities"] = given["modalities"].replace(",", " ").split()
        try:
            return msgspec.convert({"seed": secrets.randbits(63)} | _over(given, defaults), shape, strict=False)
        except msgspec.ValidationError as error:
            raise RequestError(name, str(error)) from None


def _over(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A request that gives any length gives them all, so that no default can contradict it."""
    given = {key: value for key, value in given.items() if value is not None}
    unused = [key for keys in (LENGTH_KEYS, ("num_frames", "seconds")) if given.keys() & keys for key in keys]
    merged = {key: value for key, value in defaults.items() if key not in unused} | given
    nested = [key for key in ("talker", "predictor") if key in defaults and isinstance(given.get(key), dict)]
    return merged | {key: _over(given[key], defaults[key]) for key in nested}


def _is_tritons(key: str) -> bool:
    return key in ("stream", "binary_data_output") or key.startswith("triton_")


def _check(parameters: Parameters) -> None:
    for scope, sampling in (("", parameters), ("talker.", parameters.talker)):
        if sampling.max_tokens and (sampling.min_tokens or 0) > sampling.max_tokens:
            raise RequestError(f"sampling_parameters.{scope}min_tokens", "is greater than max_tokens")
    parameters.predictor.refuse(LENGTH_KEYS, "the predictor always fills one frame", "predictor.")


def chat(inputs: Inputs) -> Chat:
    text, messages = inputs.text("text_input"), inputs.json("messages")
    if text and messages:
        raise RequestError("messages", "send either messages or text_input, not both")
    field = "messages" if messages else "text_input"
    attachments: list[str | Attachment] = [file for kind in MEDIA for file in inputs.attachments(kind)]
    turns = conversation.parse(messages) if messages else [Turn("user", [text] if text else [])]
    if attachments:  # they open the last turn if that is the user's, and are a turn of their own if not
        own = turns.pop().parts if turns and turns[-1].role == "user" else []
        turns.append(Turn("user", attachments + own))
    parts = [part for turn in turns for part in turn.parts]
    if not any(isinstance(part, Attachment) or part.strip() for part in parts):
        raise RequestError(field, "the prompt is empty: send text, audio, an image or a video")
    tools = conversation.check_tools(inputs.json("tools"))
    inputs.check_length(field, sum(len(part) for part in parts if isinstance(part, str)), "max_prompt_characters")
    inputs.check_length("tools", len(tools or ""), "max_prompt_characters")
    files = iter(limits.bounded([part for part in parts if isinstance(part, Attachment)], inputs.settings))
    turns = [
        replace(turn, parts=[part if isinstance(part, str) else next(files) for part in turn.parts]) for turn in turns
    ]
    return Chat(turns, field, inputs.parameters(), inputs.text("voice"), tools)


def speech(inputs: Inputs, live: bool = False) -> Speech:
    if not (text := inputs.verbatim("text_input")).strip() and not live:
        raise RequestError("text_input", "there is no text to speak")
    inputs.check_length("text_input", len(text), "max_speech_characters")
    parameters = inputs.parameters(defaulted=("seed", "speed", "talker", "predictor"))
    parameters.refuse((*LENGTH_KEYS, "stop"), "limits a written reply; talker.max_tokens limits speech")
    options = {key: inputs.text(key) for key in ("voice", "instructions", "language", "ref_text", "speaker_embedding")}
    for key, value in options.items():
        inputs.check_length(key, len(value or ""), "max_prompt_characters")
    return Speech(text, parameters, live, ref_audio=next(iter(inputs.files("ref_audio")), None), **options)


def transcription(inputs: Inputs) -> Transcription:
    if not (files := inputs.attachments("audio")):
        raise RequestError("audio", "there is no audio to transcribe")
    return Transcription(
        limits.bounded(files, inputs.settings)[0], inputs.parameters(defaulted=()), inputs.text("language")
    )


def drawing(inputs: Inputs, medium: Medium) -> Drawing:
    if not (text := inputs.text("text_input")):
        raise RequestError("text_input", f"the prompt is empty: describe the {medium}")
    parameters = inputs.parameters_as(DrawParameters, msgspec.json.decode(inputs.settings.default_draw_parameters))
    longest = min(LONGEST_DESCRIPTION, inputs.settings.max_prompt_characters)
    for field, given in (("text_input", text), ("sampling_parameters.negative_prompt", parameters.negative_prompt)):
        if len(given or "") > longest:
            raise RequestError(field, f"the text has {len(given or '')} characters, and the limit is {longest}")
    images, video, mask = (
        limits.bounded(files, inputs.settings)
        for files in (inputs.attachments("image"), inputs.attachments("video"), inputs.attachments("image", "mask"))
    )
    return Drawing(medium, text, parameters, images, next(iter(mask), None), next(iter(video), None))
