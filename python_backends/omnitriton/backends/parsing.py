"""A request's tensors to a typed opening. Checks that need the loaded model are the first stage's."""

import secrets
from typing import Any, TypeVar

import msgspec

from omnitriton.backends import conversation
from omnitriton.backends.fields import file_bytes, parse_json
from omnitriton.errors import RequestError
from omnitriton.messages import Attachment, Chat, Drawing, MediaKind, Medium, Speech, Transcription, Turn
from omnitriton.parameters import DrawParameters, Parameters, Sampling

LONGEST_PROMPT, LONGEST_SPEECH = 1_000_000, 8_000_000  # characters
LONGEST_DESCRIPTION = 32_000
LENGTH_KEYS = ("max_tokens", "min_tokens", "ignore_eos")
MEDIA: tuple[MediaKind, ...] = ("image", "video", "audio")

Shape = TypeVar("Shape", bound=Sampling)


class Inputs:
    """A request's BYTES tensors, and its Triton parameters as JSON. An empty input is the same as a missing one."""

    def __init__(self, tensors: dict[str, list[bytes]], request_parameters: str = "") -> None:
        self._tensors = {name: [value for value in values if value] for name, values in tensors.items()}
        self._request_parameters = request_parameters

    def verbatim(self, name: str) -> str:
        try:
            return b"".join(self._tensors.get(name, ())).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise RequestError(name, f"the text is not UTF-8 (byte {error.start})") from None

    def text(self, name: str) -> str | None:
        return text if (text := self.verbatim(name)).strip() else None

    def files(self, name: str) -> list[bytes]:
        return [file_bytes(value) for value in self._tensors.get(name, ())]

    def attachments(self, kind: MediaKind) -> list[Attachment]:
        files = self.files(kind)
        return [Attachment(kind, data, f"{kind}[{at}]" if len(files) > 1 else kind) for at, data in enumerate(files)]

    def parameters(self) -> Parameters:
        _check(parameters := self.parameters_as(Parameters))
        return parameters

    def parameters_as(self, shape: type[Shape]) -> Shape:
        """`sampling_parameters` over Triton's request parameters, with a seed drawn if there is none."""
        name = "sampling_parameters"
        merged = parse_json(name, self._request_parameters or "{}", dict[str, Any])
        merged |= parse_json(name, self.text(name) or "{}", dict[str, Any])
        given = {key: value for key, value in merged.items() if value is not None and not _is_tritons(key)}
        if isinstance(given.get("modalities"), str):  # a request parameter cannot be a list
            given["modalities"] = given["modalities"].replace(",", " ").split()
        try:
            return msgspec.convert({"seed": secrets.randbits(63)} | given, shape, strict=False)
        except msgspec.ValidationError as error:
            raise RequestError(name, str(error)) from None


def _is_tritons(key: str) -> bool:
    return key in ("stream", "binary_data_output") or key.startswith("triton_")


def _check(parameters: Parameters) -> None:
    for scope, sampling in (("", parameters), ("talker.", parameters.talker)):
        if sampling.max_tokens and (sampling.min_tokens or 0) > sampling.max_tokens:
            raise RequestError(f"sampling_parameters.{scope}min_tokens", "is greater than max_tokens")
    parameters.predictor.refuse(LENGTH_KEYS, "the predictor always fills one frame", "predictor.")


def check_length(field: str, characters: int, limit: int) -> None:
    if characters > limit:
        raise RequestError(field, f"the text has {characters} characters, and the limit is {limit}")


def chat(inputs: Inputs) -> Chat:
    text, messages = inputs.text("text_input"), inputs.text("messages")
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
    check_length(field, sum(len(part) for part in parts if isinstance(part, str)), LONGEST_PROMPT)
    tools = conversation.check_tools(inputs.text("tools"))
    return Chat(turns, field, inputs.parameters(), inputs.text("voice"), tools)


def speech(inputs: Inputs, live: bool = False) -> Speech:
    if not (text := inputs.verbatim("text_input")).strip() and not live:
        raise RequestError("text_input", "there is no text to speak")
    check_length("text_input", len(text), LONGEST_SPEECH)
    parameters = inputs.parameters()
    parameters.refuse((*LENGTH_KEYS, "stop"), "limits a written reply; talker.max_tokens limits speech")
    options = {key: inputs.text(key) for key in ("voice", "instructions", "language", "ref_text", "speaker_embedding")}
    return Speech(text, parameters, live, ref_audio=next(iter(inputs.files("ref_audio")), None), **options)


def transcription(inputs: Inputs) -> Transcription:
    if not (files := inputs.attachments("audio")):
        raise RequestError("audio", "there is no audio to transcribe")
    return Transcription(files[0], inputs.parameters(), inputs.text("language"))


def drawing(inputs: Inputs, medium: Medium) -> Drawing:
    if not (text := inputs.text("text_input")):
        raise RequestError("text_input", f"the prompt is empty: describe the {medium}")
    parameters = inputs.parameters_as(DrawParameters)
    parameters.refuse(LENGTH_KEYS, f"the size of the {medium} sets the number of tokens")
    check_length("text_input", len(text), LONGEST_DESCRIPTION)
    check_length("sampling_parameters.negative_prompt", len(parameters.negative_prompt or ""), LONGEST_DESCRIPTION)
    mask = next((Attachment("image", data, "mask") for data in inputs.files("mask")), None)
    video = next(iter(inputs.attachments("video")), None)
    return Drawing(medium, text, parameters, inputs.attachments("image"), mask, video)
