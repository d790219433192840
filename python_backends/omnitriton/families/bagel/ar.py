"""The ar stage: it reads the prompt and the pictures, may think, and hands each guidance branch's cache to the DiT."""

import hashlib
from functools import partial
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation
from omnitriton.families.bagel import Bagel
from omnitriton.families.bagel.language_model import LanguageModel
from omnitriton.families.bagel.latents import LatentEmbedder
from omnitriton.families.bagel.pictures import FOR_VAE, read_picture
from omnitriton.families.bagel.prompt import (
    THINKING,
    Picture,
    Segment,
    complete,
    count_rows,
    next_position,
    to_generation,
)
from omnitriton.families.bagel.template import PLANNING, Template
from omnitriton.families.bagel.vae import VaeEncoder
from omnitriton.families.bagel.vision import PictureEncoder, Siglip
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Attachment, DiffusionRequest, DitRequest, KvContext, Open, Reason, Text
from omnitriton.protocol.parameters import DiffusionParameters, Sampling
from omnitriton.stages.arrays import to_array, to_tensor
from omnitriton.stages.autoregressive import AutoregressiveWorker, check_fits, generate
from omnitriton.stages.diffusion.patches import to_latents, to_tokens
from omnitriton.stages.diffusion.validation import check_request
from omnitriton.stages.encoder.placeholders import file_mark
from omnitriton.stages.encoder.pool import DecodePool
from omnitriton.stages.encoder.warm_up import run_alone
from omnitriton.stages.encoder.worker import EncoderJob
from omnitriton.stages.shared_array import SharedArray
from omnitriton.stages.side_threads import SideThreads
from omnitriton.stages.tasks import Budget, wait
from omnitriton.stages.worker import Job, Port
from omnitriton.text.detokenizer import Detokenizer

REQUESTS_AT_ONCE = 8  # until the dit stage has taken their caches. An edit's is half a gigabyte
MOST_PICTURES = 3  # one takes up to 9,000 of the context's 32,768 positions
ONE_TOKEN = Sampling(temperature=0, max_tokens=1)  # which nobody reads: the prompt's keys and values are the result


class PictureModels(NamedTuple):
    vision: Siglip
    vae: VaeEncoder
    latents: LatentEmbedder


class _Thought(NamedTuple):
    text: str
    tokens: int
    reason: Reason


class BagelAr(AutoregressiveWorker):
    """Owns the engine, the vision encoder and the VAE's encoder. A request is a coroutine on the engine thread."""

    def __init__(
        self, family: Bagel, engine: Engine, model: LanguageModel, template: Template, pictures: PictureModels
    ) -> None:
        super().__init__(engine)
        self._family = family
        self._model = model
        self._template = template
        self._pictures = pictures
        self._marks = model.table[template.picture_marks]
        self._pool = DecodePool()
        self._vision = PictureEncoder(pictures.vision, self._marks, self._pool)
        self._vae_thread = SideThreads("vae", device=model.device)
        self._places = Budget(REQUESTS_AT_ONCE)
        if model.device.is_cuda:
            run_alone(self, self._warm_up)
            model.device.release_unused()

    def open(self, port: Port, opening: Open) -> Job:
        if not isinstance(opening, DiffusionRequest):
            raise self.refusal()
        check_request(opening, self._family.capabilities)
        job = EncoderJob(port)
        job.spawn(self._serve(job, opening))
        return job

    def step(self) -> bool:
        with torch.no_grad():
            return self._vision.turns.step() | super().step()

    def patience(self) -> float | None:
        return self._vision.turns.patience or super().patience()

    async def _serve(self, job: EncoderJob, request: DiffusionRequest) -> None:
        parts = [part for turn in request.history for part in (*turn.parts, *turn.images)] + [*request.images]
        files = [part for part in parts if isinstance(part, Attachment)]
        if len(files) > MOST_PICTURES:
            raise RequestError(
                "image", f"there are {len(files)} pictures, and this model takes {MOST_PICTURES} at most"
            )
        with self._places.reserve(1) as granted:
            await wait(granted)
            pictures = [await wait(self._pool.call(read_picture, file)) for file in files]
            given = complete(self._family, request.parameters, pictures[-1].size if pictures else None)
            generator = torch.Generator().manual_seed(given.seed)  # for the pictures' latents, and then the noise
            planning = [PLANNING] * (given.bot_task == "think")
            before = await self._segments([*planning, *parts], pictures, given.seed, generator)
            prompt = [*before, await self._text(request.text)]
            check_fits("text_input", count_rows(prompt) + 3 * len(planning), self.engine.context)
            thought = await self._think(job.port, prompt, given) if planning else _Thought("", 0, "stop")
            after: list[Segment] = [await self._text(thought.text)] if planning else []
            held: list[SharedArray] = []
            contexts = await self._contexts(job.port, given, before, prompt[-1], after, held)
            job.port.forward(DitRequest(given, noise=to_array(self._noise(given, generator)), contexts=contexts))
            await wait(job.consumed)
        job.port.finish(thought.reason, (count_rows(prompt), thought.tokens))

    async def _text(self, text: str) -> list[int]:
        return await wait(self._pool.call(self._template.text, text))

    async def _segments(
        self, parts: list[str | Attachment], pictures: list[Image.Image], seed: int, generator: torch.Generator
    ) -> list[Segment]:
        segments: list[Segment] = []
        left = iter(pictures)
        keys = b""  # of the pictures so far, since each one's sample depends on those before
        for part in parts:
            if isinstance(part, str):
                segments.append(await self._text(part))
            else:
                keys += hashlib.sha256(part.data).digest()
                segments += await self._views(next(left), keys + str(seed).encode(), generator)
        return segments

    async def _views(self, picture: Image.Image, key: bytes, generator: torch.Generator) -> list[Picture]:
        """The VAE's, which is a sample, and the vision encoder's."""
        latents = await wait(self._vae_thread.submit(self._sample_latents, picture, generator))
        rows = self._pictures.latents(to_tokens(latents), time=0)
        sampled = torch.cat([self._marks[:1], rows, self._marks[1:]])[:, None]
        seen = await self._vision.encode(picture)
        return [
            Picture(file_mark(key), sampled, True),
            Picture(file_mark(key + b" seen"), to_tensor(seen.array), False),
        ]

    @torch.no_grad()
    def _sample_latents(self, picture: Image.Image, generator: torch.Generator) -> Tensor:
        latents = self._pictures.vae(FOR_VAE.resize(picture), generator).cpu()
        self._model.device.release_unused()
        return latents

    async def _think(self, port: Port, prompt: list[Segment], given: DiffusionParameters) -> _Thought:
        room = self.engine.context - count_rows(prompt) - 3  # for its two marks, and the context's last position
        sampling = given.over(THINKING)
        generation = to_generation([*prompt, [self._template.start]], sampling, given.seed)
        generation.max_samples = min(generation.max_samples, room)
        detokenizer = Detokenizer(self._template.tokenizer.backend_tokenizer, [], tools=False)
        pieces = []

        def send(piece: Text) -> None:
            pieces.append(piece.text)
            if piece.text:
                port.reply(Text(piece.text))

        def take(token: int) -> bool:
            if token != self._template.end:
                send(detokenizer.push(token))
            return token == self._template.end

        stopped = await generate(self, port, generation, take)
        send(detokenizer.end()[0])
        return _Thought("".join(pieces), generation.samples, "stop" if stopped else "length")

    async def _contexts(
        self,
        port: Port,
        given: DiffusionParameters,
        before: list[Segment],
        text: Segment,
        after: list[Segment],
        held: list[SharedArray],
    ) -> list[KvContext]:
        """The whole prompt's; with guidance, that of what is `before` its text; and for an edit, its texts' alone."""

        async def context(segments: list[Segment]) -> KvContext:
            held.append(await self._prefill(port, segments))
            return KvContext(held[-1].array, count_rows(segments), next_position(segments))

        contexts = [await context([*before, text, *after])]
        if (given.guidance_scale or 0) <= 1:
            return contexts
        if (given.negative_prompt or "").strip():
            contexts.append(await context([*before, await self._text(given.negative_prompt or "")]))
        else:
            contexts.append(KvContext(contexts[0].entries, count_rows(before), next_position(before)))
        if (given.image_guidance_scale or 0) > 1:
            contexts.append(await context([*(each for each in before if not isinstance(each, Picture)), text]))
        return contexts

    async def _prefill(self, port: Port, segments: list[Segment]) -> SharedArray:
        check_fits("text_input", count_rows(segments), self.engine.context)
        read: list[Tensor] = []
        while not read:
            generation = to_generation(segments, ONE_TOKEN, 0)
            await generate(self, port, generation, partial(self._read_if_whole, generation, read))
        return await wait(self._pool.call(SharedArray.of, read[0]))

    def _read_if_whole(self, generation: Generation, read: list[Tensor], _: int) -> bool:
        """It may have lost its pages to another since its step was launched."""
        if generation.computed:
            read.append(self._model.read_cache(generation))
        return True

    def _noise(self, given: DiffusionParameters, generator: torch.Generator) -> Tensor:
        config = self._family.config
        assert given.width and given.height
        grid = given.height // config.token_pixels, given.width // config.token_pixels, config.token_channels
        return torch.stack([to_latents(torch.randn(grid, generator=generator)) for _ in range(given.n)])

    async def _warm_up(self, job: EncoderJob) -> None:
        """Compiles the kernels of an edit."""
        views = await self._views(Image.new("RGB", (FOR_VAE.longest,) * 2), b"", torch.Generator())
        prompt: list[Segment] = [self._template.text("Hi"), *views, self._template.text("Hi")]
        if count_rows(prompt) < self.engine.context:
            await self._prefill(job.port, prompt)
