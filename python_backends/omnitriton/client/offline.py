"""Batch work on a private server, with vLLM-Omni's calls. It needs the `all` extra."""

import asyncio
import os
import tempfile
import time
import weakref
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from omnitriton.client.prompts import arguments
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.lazy import lazy
from omnitriton.sdk import wire
from omnitriton.sdk.clients import AsyncClient, Client, _Requests
from omnitriton.sdk.results import BUSY, Chunk, OmnitritonError
from omnitriton.sdk.sampling_params import from_stages

registry = lazy("omnitriton.families.registry")
configuration = lazy("omnitriton.launch.configuration")
server = lazy("omnitriton.launch.server")


AT_ONCE = 256  # prompts, which is enough to keep every stage's batch full
BUSY_WAIT = 0.2  # seconds

Model = str | os.PathLike[str]
Prompt = str | Mapping[str, Any]
Stages = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


class _Private:
    """Owns a Triton process on free loopback ports, which the caller's thread starts. It stops at `close`, or when this
    object or that thread ends.
    """

    def __init__(
        self, *models: Model, model: Model | None = None, deploy_config: Model | None = None, **settings: Any
    ) -> None:
        names = [os.fspath(name) for name in (model, *models) if name]
        stack = ExitStack()
        self._stop = weakref.finalize(self, stack.close)
        try:
            chosen = configuration.resolve(names, Path(deploy_config) if deploy_config else None, **_as_flags(settings))
            registry.download(chosen)
        except SetupError as error:
            raise OmnitritonError(str(error)) from None
        self._log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._server = stack.enter_context(server.run_model(chosen, "127.0.0.1", server.free_port(), self._log))
        self.url = self._server.url
        self._fronts: list[str] = []

    def _wait(self) -> None:
        try:
            self._server.wait_until_ready()
            with Client(self.url) as client:
                self._fronts = client.status()["fronts"]
        except SetupError as error:
            self._log.seek(0)
            raise OmnitritonError(f"{error}\n{self._log.read()[-2000:].decode(errors='replace')}") from None
        finally:
            if not self._fronts:
                self._stop()

    def _start(self, client: _Requests[Any], prompt: Prompt, stages: Stages, shared: dict[str, Any]) -> Any:
        """On the model's main front, or on its image model if the prompt asks for that."""
        options: dict[str, Any] = shared | ({"prompt": prompt} if isinstance(prompt, str) else {**prompt})
        listed = [stages] if isinstance(stages, Mapping) else stages or []
        calls: dict[str, Any] = {
            "chat": client.chat,
            "speech": client.speak,
            "image": client.draw,
            "video": client.film,
        }
        front = next(name for name in calls if name in self._fronts)
        if options.get("modalities") in (["image"], ["video"]) and "messages" not in options:
            [front] = options.pop("modalities")
        options = arguments(options, chat=front == "chat")
        text = options.pop("prompt", None)
        return calls[front](text, sampling_parameters=from_stages(listed, front), **options)


def _as_flags(settings: dict[str, Any]) -> dict[str, str]:
    return {
        key: str(value).lower() if isinstance(value, bool) else str(value)
        for key, value in settings.items()
        if value is not None
    }


class Omni(_Private):
    """The models are those of `omnitriton serve`, and further keywords are its settings. It is ready once made.

    It owns its server. `generate` blocks the caller's thread, and sends the prompts from a pool of threads.
    """

    def __init__(self, *models: Model, **settings: Any) -> None:
        super().__init__(*models, **settings)
        self._wait()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params_list: Stages = None,
        *,
        progress: bool = True,
        **options: Any,
    ) -> list[Chunk]:
        """A result for each prompt, in order. One that failed has an `error`, and the others are unharmed."""
        listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        # On Ctrl-C the client closes first, which ends the calls that the threads are waiting for.
        with futures.ThreadPoolExecutor(AT_ONCE) as pool, Client(self.url) as client:
            jobs = [pool.submit(self._one, client, prompt, sampling_params_list, options) for prompt in listed]
            done = futures.as_completed(jobs)
            for _ in track(done, "Generating", len(jobs), console=Console(stderr=True), disable=not progress):
                pass
        return [job.result() for job in jobs]

    def _one(self, client: Client, prompt: Prompt, stages: Stages, options: dict[str, Any]) -> Chunk:
        while True:
            try:
                return self._start(client, prompt, stages, options).result()
            except Exception as error:  # a prompt of the wrong shape, or a missing file, fails alone too
                if not str(error).startswith(BUSY):
                    return Chunk(finish_reason="error", error=str(error))
            time.sleep(BUSY_WAIT)

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> "Omni":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncOmni(_Private):
    """As `Omni`, on the caller's event loop. Its models load in the background, and `async with` or the first request
    waits for them.
    """

    _ready: asyncio.Task[AsyncClient] | None = None

    async def generate(
        self, prompt: Prompt, sampling_params_list: Stages = None, *, request_id: str | None = None, **options: Any
    ) -> AsyncIterator[Chunk]:
        """One prompt's chunks, as they come. Leaving the loop stops its work."""
        client = await self._client()
        token = wire.REQUEST_ID.set(request_id or "")
        try:
            stream = self._start(client, prompt, sampling_params_list, options)
        finally:
            wire.REQUEST_ID.reset(token)
        async for chunk in stream:
            yield chunk

    async def close(self) -> None:
        if self._ready and self._ready.done() and not self._ready.exception():
            await self._ready.result().close()
        await asyncio.to_thread(self._stop)

    async def __aenter__(self) -> "AsyncOmni":
        await self._client()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _client(self) -> AsyncClient:
        async def connect() -> AsyncClient:
            await asyncio.to_thread(self._wait)
            return AsyncClient(self.url)

        self._ready = self._ready or asyncio.create_task(connect())
        return await asyncio.shield(self._ready)
