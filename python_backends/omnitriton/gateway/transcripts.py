"""What files and realtime sessions share in asking Triton for a transcript."""

import re
from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

from omnitriton.gateway.errors import ApiError, bad
from omnitriton.gateway.serialization import Fields, usage
from omnitriton.gateway.triton_client import Chunks, TritonClient
from omnitriton.sdk import Chunk

# How Triton refuses an input that an older repository lacks, and how an older server refuses a parameter.
UNKNOWN = re.compile(r"(?:unexpected inference input '|unknown field `)(prompt|timestamps|task|vad_filter)\b")


class Hints(Fields):
    """What a caller knows of a recording."""

    language: str | None = None
    languages: list[str] = []
    prompt: str | None = None
    keywords: list[str] = []

    neutral = {"language": ("auto",)}

    def options(self) -> dict[str, Any]:
        """The SDK's keywords. Whisper learns a spelling only from its prompt, so keywords go there."""
        keywords = ", ".join(filter(None, self.keywords))
        return {
            "language": ",".join(filter(None, [self.language, *self.languages])) or None,
            "prompt": " ".join(filter(None, [keywords and f"{keywords}.", self.prompt])) or None,
        }

    def names(self) -> dict[str, str]:
        """The caller's own name for each of those."""
        return {
            "language": "languages" if self.languages else "language",
            "prompt": "keywords" if self.keywords and not self.prompt else "prompt",
        }


async def transcribe(
    triton: TritonClient, file: bytes, options: dict[str, Any], names: Mapping[str, str], optional: str | None = None
) -> Chunks:
    """If the server refuses the option that `optional` names, it is asked again without that."""
    try:
        call = triton.stream("transcribe", lambda client: client.transcribe(file, **options), {})
        async with aclosing(call) as chunks:
            async for chunk in chunks:
                yield chunk
        return
    except ApiError as error:
        unknown = UNKNOWN.search(error.detail) if error.param in (None, "sampling_parameters") else None
        field = unknown[1] if unknown else error.param
        if not field:
            raise
        if field != optional or not options.get(field):
            problem = "this server's model repository is too old for that: build it again"
            raise bad(names.get(field, field), problem if unknown else error.detail.partition(": ")[2]) from None
    remaining = {key: value for key, value in options.items() if key != optional}
    async with aclosing(transcribe(triton, file, remaining, names)) as chunks:
        async for chunk in chunks:
            yield chunk


def details(reply: Chunk) -> dict[str, Any]:
    """What goes beside a whole transcript."""
    detected = {"languages": [{"code": reply.language}]} if reply.language else {}
    return {"usage": {"type": "tokens", **usage(reply)}, **detected}
