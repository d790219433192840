"""What Triton is asked for one response."""

from collections.abc import Callable
from contextlib import aclosing

from omnitriton.gateway import audio_formats
from omnitriton.gateway.errors import ApiError
from omnitriton.gateway.realtime.connection import Connection
from omnitriton.gateway.realtime.context import Context
from omnitriton.gateway.realtime.conversation import Item, messages
from omnitriton.gateway.realtime.response import Response
from omnitriton.gateway.triton_client import Chunks
from omnitriton.sdk import Chunk

# How the Agents SDK's and Open WebUI's instructions begin, when they use a session only to speak a text.
READ_ALOUD = ("Read the user text aloud verbatim.", "You are a text-to-speech renderer.")


async def to_conversation(connection: Connection, reply: Response, context: Context) -> None:
    while True:
        try:
            await _chat(connection, reply, context.items, context.accepted)
            return
        except ApiError as error:
            if reply.begun:
                raise
            await context.shrink(error)


async def to_input(connection: Connection, reply: Response, items: list[Item]) -> None:
    """A response that brings its own items."""
    config = reply.config
    text = " ".join(part.text for item in items for part in item.content or () if part.text)
    if not (text and config.speaks and config.instructions.startswith(READ_ALOUD)):
        await _chat(connection, reply, items)
        return
    # A small chat model would answer the text, and a large one might reword it.
    options = config.audio.output.pick("voice", "speed")
    chunks = connection.state.triton.stream("speech", lambda client: client.speak(text, **options), {})
    await _relay(connection, reply, chunks, lambda: reply.add(Chunk(text), b""))


async def _chat(
    connection: Connection, reply: Response, items: list[Item], accepted: Callable[[], None] | None = None
) -> None:
    if turns := messages(reply.config.instructions, items):
        options = reply.config.options()
        chunks = connection.state.triton.stream("chat", lambda client: client.chat(messages=turns, **options), {})
        await _relay(connection, reply, chunks, accepted)


async def _relay(connection: Connection, reply: Response, chunks: Chunks, accepted: Callable[[], None] | None) -> None:
    """`accepted` is called once, when the first chunk comes."""
    async with aclosing(chunks):
        async for chunk, pcm in audio_formats.encoded(chunks, "pcm", reply.config.audio.output.format.rate):
            if accepted:
                accepted()
                accepted = None
            reply.add(chunk, pcm)
            await connection.wait_for_client()
