"""What the kernels and their plain twins take besides activations."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Literal, Protocol

from torch import Size, Tensor

from omnitriton.protocol.quantisation import BITS, Encoding

PAGE = 16  # positions in a page of the KV cache
LARGEST_HALF = 65504.0

Epilogue = Literal["store", "add", "swiglu", "geglu", "gelu", "logits"]
GATED = ("swiglu", "geglu")  # these halve the outputs


@dataclass(frozen=True)
class QuantisedMatrix:
    """A weight is its value, less its group's zero point, times that group's scale and its column's gain."""

    encoding: Encoding  # integers are unsigned
    words: Tensor  # [..., outputs, inputs * bits / 32] int32, with the first value in the lowest bits
    scales: Tensor  # [..., outputs, groups]
    group: int  # columns, a power of two. A row's last may have fewer
    zeros: Tensor | None = None  # uint8, like the scales. By default `middle`, and none for FP8
    gain: Tensor | None = None  # [inputs]
    order: Tensor | None = None  # [inputs]: the input that each column of values takes, if not its own

    @property
    def bits(self) -> int:
        return BITS[self.encoding]

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def shape(self) -> Size:
        return Size([*self.words.shape[:-1], self.words.shape[-1] * 32 // self.bits])

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, index: int) -> "QuantisedMatrix":
        return self.with_rows(lambda each: each[index])

    def with_rows(self, function: Callable[[Tensor], Tensor], words: Tensor | None = None) -> "QuantisedMatrix":
        """After `function` of the scales, the zero points and, unless they are given, the words."""
        zeros = None if self.zeros is None else function(self.zeros)
        words = function(self.words) if words is None else words
        return replace(self, words=words, scales=function(self.scales), zeros=zeros)


Matrix = Tensor | QuantisedMatrix


@dataclass(frozen=True)
class Linear:
    """With `eps`, the input is RMS-normalised first. The norm's gain is already folded into `weight`."""

    weight: Tensor  # [outputs, inputs]; for a gated epilogue, gate and up rows alternate
    bias: Tensor | None = None
    eps: float | None = None
    packed: Any = None  # a library's own form of the weight and bias. `weight` then has only its shape
    quantised: QuantisedMatrix | None = None  # likewise, but without the bias


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    width: int
    window: int | None = None
    gains: Tensor | None = None  # [2, width]: of the query's and the key's RMS norm
    eps: float = 1e-6
    gains_last: bool = False  # they follow the rotation


@dataclass(frozen=True)
class Layout:
    """Where the tokens of a step belong. All int32. Padding has a slot of -1, and is in no tile."""

    slots: Tensor  # [tokens]: the row of the cache that each token's key and value go to
    tiles: Tensor  # [tiles, 4]: first token, token count, its index in its sequence, and its page 0 in `pages`
    pages: Tensor  # the page tables of all sequences, end to end
    tile_tokens: int  # the most that a tile holds; 1 only if no sequence has two tokens in the step
    one_page: bool = False  # every sequence fits one page, and there is no padding
    parts: int = 1  # when decoding, the programs that each history is divided among
    encoder_slots: Tensor | None = None  # [tiles]: the output of an encoder that each tile's sequence attends to
    lengths: Tensor | None = None  # [tiles]: of each tile's sequence, all of which it sees. Without, only its past
    routers: Tensor | None = None  # [tokens]: which of a `GroupedRouting`'s each token takes
    memo: dict[str, Any] = field(default_factory=dict)  # what one layer works out for the others


@dataclass(frozen=True)
class CachedLayer:
    """A decoder's layer that has a SwiGLU, and nothing else after attention."""

    matrices: tuple[Linear, ...]  # queries, keys and values; attention's output; gate and up; down
    heads: Heads
    cache: Tensor


class WholePass(Protocol):
    """One operation for an embedding, all of a small decoder's layers and a head: see `persistent.PersistentPass`."""

    rows: int  # the most

    def __call__(self, codes: Tensor, table: Tensor, position: int, rope: Tensor, head: Linear) -> Tensor: ...


@dataclass(frozen=True)
class Segments:
    """Runs of queries that each see the whole of one run of keys. A query in no tile is padding."""

    tiles: Tensor  # [tiles, 4] int32: first query, query count, first key, key count
    tile_rows: int  # the most queries in a tile


@dataclass(frozen=True)
class GroupedRouting:
    """DeepSeek-V3's. Sigmoids weigh the experts, which are chosen by those and a bias, from the best groups alone.

    There may be several routers, for different kinds of token. Their outputs lie end to end.
    """

    biases: Tensor  # [routers, experts] float32
    groups: int  # this and a group's size are powers of two
    kept_groups: int  # those whose best two experts add up to most
    scale: float


@dataclass(frozen=True)
class Experts:
    """The last `shared` experts serve every token, weighted by the sigmoid of the router's last output."""

    router: Linear  # its norm is the experts' too
    up: Matrix  # [experts, 2 * inner, width], gate and up rows alternating
    down: Matrix  # [experts, width, inner]
    top_k: int
    shared: int
    renormalise: bool
    counts: Tensor  # [experts] int32: the kernels' scratch, all zero between calls
    first: int = 0  # with expert parallelism, the routed experts here are the router's from this one on
    grouped: GroupedRouting | None = None  # in place of a softmax

    @property
    def routed(self) -> int:
        """On all ranks together."""
        return self.grouped.biases.shape[1] if self.grouped else self.router.weight.shape[0] - bool(self.shared)


class SamplerColumn(IntEnum):
    """The columns of one int32 row of sampling settings. The last three hold float32 bits."""

    SLOT = 0  # the row of `seen`
    SEED = 1
    STEP = 2
    BAN = 3  # a token is left out if its level in `bans` is at least this
    TOP_K = 4  # 0 for no limit
    TEMPERATURE = 5  # 0 for the likeliest token
    TOP_P = 6
    PENALTY = 7


@dataclass(frozen=True)
class Conv:
    """A causal convolution over [time, channels]. A transposed one is written as two taps with wider outputs."""

    weight: Tensor  # [outputs, taps, inputs]
    bias: Tensor  # [outputs] float32
    state: Tensor  # [slots, (taps - 1) * dilation, inputs]: each stream's latest inputs
    dilation: int = 1
    skip: int = 0  # a stream's first inputs that count as zero
    snake: Tensor | None = None  # [2, outputs] float32: frequency and amplitude of the activation that follows


class Frame(IntEnum):
    """The columns of the int32 row that places one codec frame in a call."""

    SLOT = 0  # its stream's row of every `Conv.state`
    OFFSET = 1  # its index in its chunk
    POSITION = 2  # its index in its stream
    LAST = 3  # 1 if it ends its chunk; padding never does


class Block(IntEnum):
    """The columns of the int32 row that places one block of a flow's frames in a call. Padding is all zeros.

    A window's first blocks may be in pages of a cache, and the rest lie end to end in the call. No page is 0.
    """

    INDEX = 0  # in its window
    CACHED = 1  # the window's blocks that are in pages
    LENGTH = 2  # the window's frames, with those
    KNOWN = 3  # 1 if it has been solved before, and is only context
    KEEP = 4  # the page that it is to be written to
    LAST_PAGE = 5  # of the window's
    PAGES = 6  # from here on, each of them


@dataclass(frozen=True)
class WindowConv:
    """A convolution over [windows, time, channels] that keeps the length, with zeros past both ends."""

    weight: Tensor  # [outputs, taps, inputs], in the dtype of its input
    bias: Tensor  # float32, as its output is
    before: int  # how far its first tap reaches back
    dilation: int = 1
