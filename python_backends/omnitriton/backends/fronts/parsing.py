"""A request's tensors to a typed opening. Checks that need the loaded model are the first stage's."""

import secrets
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from omnitriton.backends.fronts import conversation, limits
from omnitriton.backends.fronts.sent_files import NOT_HELD, REFERENCE, RequestFiles
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.fields import file_bytes, parse_json
from omnitriton.protocol.messages import (
    Attachment,
    Chat,
    DiffusionRequest,
    MediaKind,
    Medium,
    Speech,
    Transcription,
    Turn,
)
from omnitriton.protocol.parameters import (
    BACKGROUND,
    DiffusionParameters,
    Parameters,
    Sampling,
    TranscriptionParameters,
)
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.spans import TRACE_HEADERS, TraceContext, trace_context

LONGEST_DESCRIPTION = 32_000  # characters
LENGTH_KEYS = ("max_tokens", "min_tokens", "ignore_eos")
SPEECH_KEYS = ("seed", "speed", "normalize", "trim_silence", "buffered", "talker", "predictor")
MEDIA: tuple[MediaKind, ...] = ("image", "video", "audio")
ONLY_FOR_CHAT = "is only for a chat's reply"

Shape = TypeVar("Shape", bound=Sampling)


def _attach(kind: MediaKind, value: bytes, field: str) -> Attachment:
    if REFERENCE.fullmatch(value):
        raise RequestError(field, NOT_HELD)
    return Attachment(kind, file_bytes(value), field)


class Inputs:
    """A request's BYTES tensors, and its Triton parameters as JSON. An empty input is the same as a missing one.

    Triton's request thread makes it and reads it, except that a live front reads it on the reply thread.
    """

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
        return text if (text := self.verbatim(name)) and not text.isspace() else None

    def json(self, name: str) -> str | None:
        text = self.text(name)
        limits.check_values(name, text or "")
        limits.check_nesting(name, text or "", self.settings)
        return text

    def files(self, name: str) -> list[bytes]:
        return [file_bytes(value) for value in self._tensors.get(name, ())]

    def attachments(self, kind: MediaKind, name: str = "", attach: conversation.Attach = _attach) -> list[Attachment]:
        name = name or kind
        values = self._tensors.get(name, ())
        limits.check_files(len(values), self.settings)
        return [attach(kind, value, f"{name}[{at}]" if len(values) > 1 else name) for at, value in enumerate(values)]

    def trace_context(self) -> TraceContext:
        return trace_context(self._readable_parameters())

    def is_background(self) -> bool:
        return self._readable_parameters().get(BACKGROUND) is True

    def _readable_parameters(self) -> dict[str, Any]:
        """Those that cannot be read are refused later, with the rest of the request."""
        try:
            return parse_json("parameters", self._request_parameters or "{}", dict[str, Any])
        except RequestError:
            return {}

    def parameters(self, defaulted: Collection[str] = Parameters.__struct_fields__) -> Parameters:
        """The operator's defaults apply to the keys in `defaulted`."""
        defaults = {"trim_silence": self.settings.trim_silence}
        defaults |= msgspec.json.decode(self.settings.default_sampling_parameters)
        parameters = self.parameters_as(Parameters, {key: defaults[key] for key in defaults.keys() & defaulted})
        _check(parameters)
        return parameters

    def parameters_as(self, shape: type[Shape], defaults: dict[str, Any]) -> Shape:
        """`sampling_parameters` over Triton's request parameters, with a random seed if there is none."""
        name = "sampling_parameters"
        merged = parse_json(name, self._request_parameters or "{}", dict[str, Any])
        merged |= parse_json(name, self.json(name) or "{}", dict[str, Any])
        given = {key: value for key, value in merged.items() if value is not None and not _is_tritons(key)}
        if isinstance(given.get("modalities"), str):  # a request parameter cannot be a list
            given["modalities"] = given["modalities"].replace(",", " ").split()
        return _converted(name, {"seed": secrets.randbits(63)} | _over(given, defaults), shape)


def _converted(field: str, values: dict[str, Any], shape: type[Shape]) -> Shape:
    try:
        return msgspec.convert(values, shape, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(field, str(error)) from None


def _over(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A request that gives any length gives them all, so that no default can contradict it."""
    given = {key: value for key, value in given.items() if value is not None}
    unused = [key for keys in (LENGTH_KEYS, ("num_frames", "seconds")) if given.keys() & keys for key in keys]
    merged = {key: value for key, value in defaults.items() if key not in unused} | given
    nested = [
        key
        for key in ("talker", "predictor", "image_parameters")
        if defaults.get(key) and isinstance(given.get(key), dict)
    ]
    return merged | {key: _over(given[key], defaults[key]) for key in nested}


def _is_tritons(key: str) -> bool:
    return key in ("stream", "binary_data_output", BACKGROUND, *TRACE_HEADERS) or key.startswith("triton_")


def _check(parameters: Parameters) -> None:
    parameters.refuse(("offered_tools",), "there is no such key: tools are an input of their own")
    for scope, sampling in (("", parameters), ("talker.", parameters.talker)):
        if sampling.max_tokens and (sampling.min_tokens or 0) > sampling.max_tokens:
            raise RequestError(f"sampling_parameters.{scope}min_tokens", "is greater than max_tokens")
    parameters.predictor.refuse(LENGTH_KEYS, "the predictor always fills one frame", "predictor.")


def _refuse_chat_keys(parameters: Parameters) -> None:
    parameters.refuse_chat_keys(ONLY_FOR_CHAT)
    parameters.refuse(("image_parameters", *["modalities"] * parameters.wants_image), ONLY_FOR_CHAT)


def chat(inputs: Inputs, files: RequestFiles | None = None) -> Chat:
    """Without `files`, or for a picture, which no encoder stage sees, every file is in the message."""
    parameters = inputs.parameters()
    attach = files.attach if files and not parameters.wants_image else _attach
    text = inputs.text("text_input")
    messages = inputs.json("messages")
    if text and messages:
        raise RequestError("messages", "send either messages or text_input, not both")
    field = "messages" if messages else "text_input"
    attachments: list[str | Attachment] = [file for kind in MEDIA for file in inputs.attachments(kind, attach=attach)]
    turns = (
        conversation.parse(messages, attach, inputs.settings) if messages else [Turn("user", [text] if text else [])]
    )
    if attachments:  # they open the last turn if that is the user's, and are a turn of their own if not
        own = turns.pop().parts if turns and turns[-1].role == "user" else []
        turns.append(Turn("user", attachments + own))
    parts = [part for turn in turns for part in turn.parts]
    if not any(isinstance(part, Attachment) or part.strip() for part in parts):
        raise RequestError(field, "the prompt is empty: send text, audio, an image or a video")
    tools = conversation.check_tools(inputs.json("tools"))
    inputs.check_length(field, sum(len(part) for part in parts if isinstance(part, str)), "max_prompt_characters")
    inputs.check_length("tools", len(tools or ""), "max_prompt_characters")
    turns = _bounded(turns, inputs.settings, files)
    if not parameters.wants_image:
        parameters = replace(parameters, image_parameters=None)
    if not parameters.logprobs:
        parameters.refuse(("top_logprobs",), "needs logprobs to be true")
    if "text" not in (parameters.modalities or ["text"]):
        parameters.refuse(("logprobs",), "they come with the text, which modalities leaves out")
    conversation.check_tool_choice(parameters, tools)
    limits.check_schema(parameters)
    if tools and parameters.tool_choice != "none":
        parameters = replace(parameters, offered_tools=tools)
    return Chat(turns, field, parameters, inputs.text("voice"), tools, _is_templated(inputs, turns, tools))


def _bounded(turns: list[Turn], settings: Settings, files: RequestFiles | None) -> list[Turn]:
    attached = [file for turn in turns for file in turn.files]
    bounded = iter(limits.bounded(attached, settings, files.pixels if files else None))
    return [
        replace(
            turn,
            parts=[part if isinstance(part, str) else next(bounded) for part in turn.parts],
            images=[next(bounded) for _ in turn.images],
        )
        for turn in turns
    ]


def _is_templated(inputs: Inputs, turns: list[Turn], tools: str | None) -> bool:
    """It is an input and no sampling parameter, because the gateway passes its callers' parameters on."""
    given = inputs.text("templated")
    if given not in (None, "true", "false"):
        raise RequestError("templated", "expected true or false")
    if given == "true" and (tools or len(turns) > 1):
        raise RequestError("templated", "a templated prompt is one message, and lists any tools itself")
    return given == "true"


def speech(inputs: Inputs, live: bool = False) -> Speech:
    text = inputs.verbatim("text_input")
    if not text.strip() and not live:
        raise RequestError("text_input", "there is no text to speak")
    inputs.check_length("text_input", len(text), "max_speech_characters")
    parameters = inputs.parameters(defaulted=SPEECH_KEYS)
    parameters.refuse((*LENGTH_KEYS, "stop"), "limits a written reply; talker.max_tokens limits speech")
    _refuse_chat_keys(parameters)
    options = {key: inputs.text(key) for key in ("voice", "instructions", "language", "ref_text", "speaker_embedding")}
    for key, value in options.items():
        inputs.check_length(key, len(value or ""), "max_prompt_characters")
    return Speech(text, parameters, live, ref_audio=next(iter(inputs.files("ref_audio")), None), slow=False, **options)


def transcription(inputs: Inputs, attach: conversation.Attach = _attach) -> Transcription:
    if not (files := inputs.attachments("audio", attach=attach)):
        raise RequestError("audio", "there is no audio to transcribe")
    parameters = inputs.parameters_as(TranscriptionParameters, {})
    _check(parameters)
    _refuse_chat_keys(parameters)
    options = {key: inputs.text(key) for key in ("language", "prompt")}
    for key, value in options.items():
        inputs.check_length(key, len(value or ""), "max_prompt_characters")
    return Transcription(limits.bounded(files, inputs.settings)[0], parameters, **options)


def diffusion(inputs: Inputs, medium: Medium) -> DiffusionRequest:
    if not (text := inputs.text("text_input")):
        raise RequestError("text_input", f"the prompt is empty: describe the {medium}")
    parameters = inputs.parameters_as(DiffusionParameters, msgspec.json.decode(inputs.settings.default_draw_parameters))
    _check_description("text_input", text, parameters, inputs.settings)
    images = limits.bounded(inputs.attachments("image"), inputs.settings)
    video = limits.bounded(inputs.attachments("video"), inputs.settings)
    audio = limits.bounded(inputs.attachments("audio"), inputs.settings)
    mask = limits.bounded(inputs.attachments("image", "mask"), inputs.settings)
    return DiffusionRequest(
        medium, text, parameters, images, next(iter(mask), None), next(iter(video), None), audio=audio
    )


def picture_reply(chat: Chat, settings: Settings) -> DiffusionRequest:
    """The last turn describes the picture. Of the earlier turns' pictures, only the latest can be what it edits."""
    given = chat.parameters
    if "audio" in (given.modalities or ()):
        raise RequestError("sampling_parameters.modalities", "a reply has a picture or speech, and not both")
    given.refuse_chat_keys("is only for a written reply, and modalities asks for a picture")
    *earlier, last = chat.turns
    text = "\n".join(part for part in last.parts if isinstance(part, str))
    if last.role != "user" or not text.strip() or chat.templated:
        raise RequestError(chat.field, "for a picture, the last message must be the user's, and describe it in words")
    if other := next((file for file in last.files if file.kind != "image"), None):
        raise RequestError(other.field, "a picture is made from text and pictures alone")
    own = _over(
        given.image_parameters or {}, msgspec.json.decode(settings.default_draw_parameters) | {"seed": given.seed}
    )
    parameters = _converted("sampling_parameters.image_parameters", own, DiffusionParameters)
    _check_description(chat.field, text, parameters, settings)
    shown = next((turn for turn in reversed(chat.turns) if _pictures(turn)), None)
    history = [
        Turn(
            turn.role, [part for part in turn.parts if isinstance(part, str)], images=_pictures(turn) * (turn is shown)
        )
        for turn in earlier
    ]
    return DiffusionRequest("image", text, parameters, last.files, history=history)


def _pictures(turn: Turn) -> list[Attachment]:
    return [file for file in turn.files if file.kind == "image"]


def _check_description(field: str, text: str, parameters: DiffusionParameters, settings: Settings) -> None:
    longest = min(LONGEST_DESCRIPTION, settings.max_prompt_characters)
    negatives = {
        f"sampling_parameters.{key}": getattr(parameters, key) for key in ("negative_prompt", "audio_negative_prompt")
    }
    for name, given in ({field: text} | negatives).items():
        if len(given or "") > longest:
            raise RequestError(name, f"the text has {len(given or '')} characters, and the limit is {longest}")
