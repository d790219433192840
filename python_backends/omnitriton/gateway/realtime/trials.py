"""Requests for one token, by which a session learns what Triton would refuse. Only the stages know all the rules."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from omnitriton.gateway import audio_formats
from omnitriton.gateway.errors import ApiError, bad
from omnitriton.gateway.realtime.config import CaptionConfig, Config, Transcription
from omnitriton.gateway.realtime.conversation import messages
from omnitriton.gateway.triton_client import TritonClient
from omnitriton.protocol.parameters import LARGEST
from omnitriton.sdk import AsyncClient, Chunk

PATIENCE = 5  # seconds. A refusal comes before any work, so settings that are still waiting their turn are good
SILENCE = audio_formats.wav(bytes(16_000), 16_000)
HINTS = "audio.input.transcription"
NAMES = {"messages": "instructions", "voice": "audio.output.voice", "max_tokens": "max_output_tokens"}


async def check(triton: TritonClient, new: Config | CaptionConfig, old: Config | CaptionConfig | None = None) -> None:
    """Refuses settings that cannot work. Those that are the same as in `old` are not tried again."""
    status = await triton.status()
    if isinstance(new, Config) and new.speaks and "audio" not in status["outputs"]:
        raise bad("output_modalities", f"{status['model']} cannot speak")
    hints = new.audio.input.transcription
    if hints and "transcribe" not in status["fronts"]:
        raise bad(HINTS, f"{status['model']} does not transcribe")
    if hints and hints.options()["language"] and not (old and hints == old.audio.input.transcription):
        await _raise_refusal(_language(triton, hints))
    if isinstance(new, Config) and not (isinstance(old, Config) and _prompt(new) == _prompt(old)):
        await _raise_refusal(chat(triton, new))


async def chat(triton: TritonClient, config: Config, parts: Sequence[dict[str, Any]] = ()) -> ApiError | None:
    """The refusal, if there is one, of these settings with one turn of the user's."""
    turns = [*messages(config.instructions, []), {"role": "user", "content": [*parts, {"type": "text", "text": "?"}]}]
    options = config.options()
    options |= {"modalities": ["text"], "sampling_parameters": _brief(config.sampling())}
    return await _refusal(triton, lambda client: client.chat(messages=turns, **options).result(), NAMES)


async def _language(triton: TritonClient, hints: Transcription) -> ApiError | None:
    options = {"language": hints.options()["language"], "max_tokens": 1}
    names = {"language": f"{HINTS}.{hints.names()['language']}"}
    refusal = await _refusal(triton, lambda client: client.transcribe(SILENCE, **options).result(), names)
    return refusal if refusal and refusal.param == names["language"] else None


async def _refusal(
    triton: TritonClient, call: Callable[[AsyncClient], Awaitable[Chunk]], names: Mapping[str, str]
) -> ApiError | None:
    try:
        await triton.ask(call, names)
    except ApiError as error:
        if error.status_code != 400:
            raise
        return error
    return None


async def _raise_refusal(trial: Awaitable[ApiError | None]) -> None:
    """A server that is busy or down says nothing against the settings."""
    refusal = None
    with suppress(ApiError, asyncio.TimeoutError):
        async with asyncio.timeout(PATIENCE):
            refusal = await trial
    if refusal:
        raise refusal


def _prompt(config: Config) -> tuple[str, dict[str, Any]]:
    return config.instructions, config.options() | {"modalities": None, "speed": None}


def _brief(sampling: dict[str, Any]) -> dict[str, Any]:
    """Lengths that make no sense are left for Triton to refuse."""
    least = sampling.get("min_tokens") or 0
    most = LARGEST if sampling.get("max_tokens") is None else sampling["max_tokens"]
    sensible = isinstance(least, int) and isinstance(most, int) and 0 <= least <= most and 0 < most <= LARGEST
    return sampling | {"max_tokens": 1, "min_tokens": None} if sensible else sampling
