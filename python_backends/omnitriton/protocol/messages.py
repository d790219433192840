"""What fronts and stages say to each other. Internal: any of it may change between releases.

Any Triton client can call a stage, so everything is typed and validated, and nothing is pickled.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from omnitriton.protocol.parameters import (
    Detail,
    DiffusionParameters,
    Parameters,
    SampleRate,
    Speed,
    TranscriptionParameters,
)
from omnitriton.protocol.settings import Limits
from omnitriton.protocol.spans import TraceContext
from omnitriton.protocol.timing import Timing
from omnitriton.protocol.topology import FRAME_SECONDS, SAMPLE_RATE
from omnitriton.protocol.transcripts import Segment

Reason = Literal["stop", "length", "tool_calls"]
LONGEST_PAUSE = 60  # seconds
PauseSeconds = Annotated[float, msgspec.Meta(ge=0, le=LONGEST_PAUSE)]
MediaKind = Literal["audio", "image", "video"]
Medium = Literal["image", "video"]  # what is generated, and the name of the front for it


class SharedMemory(Struct, frozen=True, array_like=True):
    """An anonymous file that a front or a stage holds open. Each is a process of the same server, on the same host."""

    process: int
    descriptor: int
    name: str  # random, so that a message can name no other file


class Array(Struct, frozen=True):
    """With `shared`, its bytes are there. The sender then keeps them until the receiver answers with `Consumed`."""

    dtype: Literal["float32", "bfloat16", "float16", "int16", "int64", "uint8"]
    shape: tuple[int, ...]
    data: bytes = b""
    shared: SharedMemory | None = None


class Attachment(Struct, frozen=True):
    """A media file as the caller sent it. `field` says where, for error messages.

    A front leaves out the `data` of a file that it has sent before, and gives its `digest`. A large one is `shared`.
    """

    kind: MediaKind
    data: bytes
    field: str
    max_seconds: float = Limits().max_media_seconds  # these two are for whoever decodes it
    max_pixels: int = Limits().max_input_pixels
    detail: Detail | None = None  # in place of the request's
    digest: bytes = b""
    shared: SharedMemory | None = None


class Turn(Struct, frozen=True):
    role: str
    parts: list[str | Attachment]
    tool_calls: str = "[]"  # JSON, which may hold numbers that a message cannot
    tool_call_id: str | None = None  # of the call whose result this is
    images: list[Attachment] = []  # that a reply came with. Only a model that makes pictures reads them

    @property
    def files(self) -> list[Attachment]:
        return [part for part in self.parts if isinstance(part, Attachment)] + self.images


class Media(Struct, frozen=True):
    """A run of prompt positions that hold vectors instead of tokens."""

    start: int
    mark: int  # a digest of the whole prompt up to this run's end, for the prefix caches
    vectors: Array  # [positions, depth, width]: the first of `depth` is the input, the rest join later layers
    offsets: Array  # [positions, 3]: rotary time, row and column, from the run's first position
    extent: float  # the offset of the position that follows the run
    interleaved: bool = False  # a video's frames and its sound
    paired: bool = False  # the two tokens before the run share one position, and so do the two after it
    sequential: bool = False  # its offsets count up as text's do


class Body(Struct, frozen=True, tag=True):
    """The content of one message."""


class Open(Body, frozen=True):
    """Only these create a stream in a stage. Anything else for an unknown stream is dropped."""


class Chat(Open, frozen=True):
    """Front to encoder. `field` is the input that held the conversation."""

    turns: list[Turn]
    field: str
    parameters: Parameters
    voice: str | None = None
    tools: str | None = None  # JSON
    templated: bool = False  # the last turn is its files and then the whole prompt, whose special tokens count


class Transcription(Open, frozen=True):
    """Front to encoder."""

    audio: Attachment
    parameters: TranscriptionParameters
    language: str | None = None  # or several, with commas, of which the recording is in one
    prompt: str | None = None


class Speech(Open, frozen=True):
    """To the talker. With `live`, more `Text` follows."""

    text: str
    parameters: Parameters
    live: bool = False
    voice: str | None = None
    instructions: str | None = None
    language: str | None = None
    ref_audio: bytes | None = None
    ref_text: str | None = None
    speaker_embedding: str | None = None
    slow: bool = False  # a CPU is writing its text


class Prompt(Open, frozen=True):
    """Encoder to thinker. With no `voice`, the reply is not spoken."""

    tokens: list[int]
    field: str
    parameters: Parameters
    media: list[Media] = []
    voice: str | None = None
    tools: bool = False


class TalkerRequest(Open, frozen=True):
    """From a thinker to the talker that was trained with it. `Text` follows.

    The prompt's media now hold the thinker's hidden states, projected to the talker's width.
    """

    prompt: Prompt
    states: Array | None = None  # in their place, for a talker that needs one for every token: [tokens, width]
    passages: bool = False  # the text is a caller's, and not a reply
    first_chunk: Annotated[int, msgspec.Meta(ge=1, le=8)] | None = None  # its fewest frames, if the thinker keeps pace


class Code2WavRequest(Open, frozen=True):
    """Talker to code2wav: `Frames` follow."""

    voice: str = ""
    speed: Speed = 1.0
    unplayed: int = 0  # frames at the start that only set the codec's state
    seed: int = 0  # for a decoder that samples noise
    speaker: Array | None = None  # an embedding, for a decoder that clones
    mel: Array | None = None  # of the unplayed frames
    trim_silence: bool = False
    gain: Annotated[float, Meta(ge=0, le=1)] | None = None  # for a decoder that sets the level, or else chooses one


class DiffusionRequest(Open, frozen=True):
    """Front to ar."""

    medium: Medium
    text: str
    parameters: DiffusionParameters
    images: list[Attachment] = []
    mask: Attachment | None = None
    video: Attachment | None = None
    history: list[Turn] = []  # of a chat, before the turn that asks. A model that cannot chat passes over it
    audio: list[Attachment] = []  # voices, for a video's sound


class KvContext(Struct, frozen=True):
    """The keys and values that one guidance branch attends to."""

    entries: Array  # [at least `tokens`, layers, 2, KV heads, width]
    tokens: int
    position: int  # the rotary one that follows them


class DitRequest(Open, frozen=True):
    """Ar to dit, with the parameters' gaps filled. A DiT that runs inside a whole pipeline gets pixels, not latents."""

    parameters: DiffusionParameters
    text: str = ""
    prompts: list[Array] = []  # [tokens, width] for the prompt, and with guidance for the negative prompt
    noise: Array | None = None  # [n, channels, rows, columns]
    references: list[Array] = []  # pictures that condition the model
    tokens: list[Array] = []  # [rows, columns] of an autoregressive stage's ids: the picture's, then each reference's
    source: Array | None = None  # the picture or video that is edited
    mask: Array | None = None  # where it is edited
    # For a DiT that reads the prompt itself. `tokens` is then the prompt's ids, and the negative prompt's.
    media: list[Media] = []
    cache: list[Array] = []  # each layer's keys and values for the prompt's start: [tokens, 2, KV heads, width]
    contexts: list[KvContext] = []  # for a DiT that is handed all that it attends to: one for each branch
    sound_noise: Array | None = None  # for a video's sound: [times, channels]


class VaeRequest(Open, frozen=True):
    """Dit to vae."""

    parameters: DiffusionParameters
    samples: Array  # latents [n, channels, rows, columns], or pixels [pictures or frames, height, width, 3]
    sound: Array | None = None  # [channels, samples], or its latents
    sound_rate: int = 0


class Files(Body, frozen=True):
    """PNGs, or an MP4."""

    medium: Medium
    files: list[bytes]


class TopLogprob(Struct, frozen=True):
    token: str
    logprob: float
    bytes: list[int] | None = None


class TokenLogprob(TopLogprob, frozen=True):
    """An item of OpenAI's `logprobs.content`."""

    top_logprobs: list[TopLogprob] = []


class Text(Body, frozen=True):
    text: str
    tokens: list[int] = []
    states: Array | None = None  # as in `TalkerRequest`
    ends: Literal["passage", "text"] | None = None  # where a thinker reads a caller's text to its talker
    progress: float | None = None  # through that text
    pause: PauseSeconds = 0  # after that passage
    logprobs: list[TokenLogprob] = []  # of the tokens that wrote it, for the front


class TimedText(Body, frozen=True):
    """The times of the `Text` before it."""

    segments: list[Segment]


class RecordingInfo(Body, frozen=True):
    language: str | None  # None if nobody speaks
    seconds: float


class ToolCalls(Body, frozen=True):
    json: str


class Frames(Body, frozen=True):
    """Codes or latents, one row for each frame."""

    frames: Array


class Silence(Body, frozen=True):
    """Talker to code2wav: a pause after the frames so far."""

    seconds: PauseSeconds


class Audio(Body, frozen=True):
    pcm: bytes


class Progress(Body, frozen=True):
    fraction: float


class Consumed(Body, frozen=True):
    """To the stage before, by way of the front: one of its chunks has been worked through."""

    wanted: int = 0  # from a flow: the codes that it must have been sent, in all, for its next chunk


class Missing(Body, frozen=True):
    """Encoder to front: it needs a file that was left out. An `Upload` answers it."""

    digest: bytes


class Upload(Body, frozen=True):
    digest: bytes
    data: bytes


class Close(Body, frozen=True):
    """To the next stage: no more chunks will come."""


class Done(Body, frozen=True):
    """To the front: this stage has ended the stream. With `last`, no later stage ever had it."""

    reason: Reason
    last: bool
    usage: tuple[int, int] | None = None  # tokens in and out


class Failed(Body, frozen=True):
    message: str
    callers_fault: bool = False


class Abort(Body, frozen=True):
    """Follows the stream's chunks through every stage, and comes back to the front."""


class Message(Struct, frozen=True, array_like=True):
    """An encoded `Body`, or with `more` a slice of one. Stages on the way pass it on unread."""

    source: str
    to: str
    stream: str
    payload: bytes
    more: bool = False
    trace: TraceContext | None = None  # with an opening, if the request is traced: its front's span
    background: bool = False  # with an opening: see `Port.background`
    sample_rate: SampleRate | None = None  # with a stage's opening: see `Port.sample_rate`


class Capabilities(Struct, frozen=True):
    family: str
    model: str
    fronts: list[str]
    inputs: list[str]
    outputs: list[str]
    voices: list[str]  # presets; the first is the default
    speech_inputs: list[str] = []
    languages: list[str] = []
    thinker_reads: bool = False  # the talker needs the thinker's states even for `speech`
    loras: list[str] = []
    transcriber: str = ""  # set if the chat model only reads what this model hears
    sample_rate: int = SAMPLE_RATE  # of what its code2wav makes
    frame_seconds: float = FRAME_SECONDS  # of speech, for each step of its talker
    required_inputs: list[str] = []  # media without which an image model makes nothing


class Report(Struct, frozen=True):
    stage: str
    streams: int
    counters: dict[str, int | float]
    capabilities: Capabilities
    voice_folder: str


class Envelope(Struct, frozen=True, array_like=True):
    """One unary trip through an ensemble. It stops at `wait_at` until that stage has messages for `owner`."""

    owner: str
    wait_at: str | None = None
    messages: list[Message] = []
    reports: list[Report] | None = None  # if a list, each stage adds its own
    addresses: dict[str, str] | None = None  # likewise, of the stages' mailboxes


class Datagram(Struct, frozen=True, array_like=True):
    """Some of a stream's first messages, which go to a mailbox without an envelope."""

    owner: str
    messages: list[Message]
    addresses: dict[str, str] = {}  # with an opening: of the owner's mailbox, and those of its chain's stages


class Outcome(Struct, frozen=True, array_like=True):
    """Of one request, from its front to the `metrics` model."""

    front: str
    reason: str
    timing: Timing


def asked_rate(opening: Open) -> SampleRate:
    """Of a front's opening."""
    return opening.parameters.sample_rate if isinstance(opening, Chat | Speech) else SAMPLE_RATE


encode = msgspec.msgpack.encode
decode_envelope = msgspec.msgpack.Decoder(Envelope).decode
decode_datagram = msgspec.msgpack.Decoder(Datagram).decode
decode_body = msgspec.msgpack.Decoder(
    (Chat | Transcription | Speech | Prompt | TalkerRequest | Code2WavRequest)
    | (DiffusionRequest | DitRequest | VaeRequest | Files)
    | (Text | ToolCalls | Frames | Silence | Audio | Progress | Consumed | Missing | Upload)
    | (TimedText | RecordingInfo)
    | (Close | Done | Failed | Abort)
).decode
