"""The ar stage: it thinks, rewrites the prompt, chooses the proportions, and hands its cache to the dit stage.

Each of those is a generation of its own, which finds the one before it in the prefix cache.
"""

from functools import partial
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace

from omnitriton import cards
from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation, draw_settings
from omnitriton.engine.sequence import Row
from omnitriton.families.arrays import rotary_positions, to_array
from omnitriton.families.generating import GeneratingJob, GeneratingWorker, check_fits
from omnitriton.families.hunyuan_image.paged import Illustrated, TextModel
from omnitriton.families.hunyuan_image.reading import Order, Reader
from omnitriton.families.hunyuan_image.template import END, Prompt, Template, read_tokenizer
from omnitriton.families.reply import Reply
from omnitriton.messages import Body, Consumed, Denoising, Open, Reason, Text
from omnitriton.parameters import Sampling
from omnitriton.worker import Job, Port

if TYPE_CHECKING:
    from omnitriton.families.hunyuan_image import HunyuanImage

AHEAD = 4  # caches on their way to the dit stage or waiting there. One is hundreds of megabytes


class Writer(GeneratingWorker):
    def __init__(self, family: "HunyuanImage") -> None:
        settings, self.config, cache = family.settings, family.config, cards.cache_bytes("ar", family.settings)
        self.template = Template(read_tokenizer(family.checkpoint, self.config), self.config, family.defaults.instruct)
        self.model = TextModel(family.open_weights(), self.config, list(self.template.sizes))
        own = replace(settings, max_num_seqs=settings.max_num_seqs or 16)
        super().__init__(Engine(self.model, own, self.config.max_position_embeddings, cache))
        self.model.engine, self.hands_over = self.engine, settings.enable_kv_hand_over
        self.finished: list[_Writing] = []  # in order, until the dit stage has taken their caches
        self._reader = Reader(family, self.template, self.model.table, self.engine.context)

    def open(self, port: Port, opening: Open) -> Job:
        job = _Writing(self, port)
        self._reader.submit(port, opening, partial(self._reader.read, job.begin))
        return job

    def step(self) -> bool:
        busy = super().step()
        for job in self.finished[:AHEAD]:
            if job.generation:
                job.forward()
        return busy


class _Writing(GeneratingJob):
    def __init__(self, worker: Writer, port: Port) -> None:
        super().__init__(worker, port)
        self._worker, self._template = worker, worker.template
        self._written: list[int] = []  # with the sections' marks
        self._section: str | None = None
        self._reason: Reason = "stop"
        self._reply = Reply(worker.template.tokenizer, [], tools=False)

    def begin(self, order: Order) -> None:
        self._order, self._given = order, order.parameters
        self._coming = [name for name in str(self._given.bot_task).split("_") if name != "image"]
        self._go_on()

    def take(self, generation: Generation, sample: list[int]) -> None:
        if self._section:
            self._write(sample[0])
            return
        if not self._given.width:
            width, height = self._template.sizes[sample[0]]
            self._given = replace(self._given, width=width, height=height)
        if self._worker.hands_over:
            self._worker.finished.append(self)
        else:
            self.forward()

    def feed(self, body: Body) -> None:
        if isinstance(body, Consumed) and self in self._worker.finished and not self.generation:
            self._finish()

    def release(self) -> None:
        super().release()
        if self in self._worker.finished:
            self._worker.finished.remove(self)

    def forward(self) -> None:
        given, vae = self._given, self._worker.config.vae
        assert given.width and given.height
        cache = self._worker.model.read_cache(self.generation) if self.generation and self._worker.hands_over else []
        super().release()
        ratio = [self._template.ratio((given.width, given.height))]
        prompt = self._whole + Prompt(ratio, ratio)
        branches = [prompt.tokens, prompt.negative] if (given.guidance_scale or 0) > 1 else [prompt.tokens]
        shape = vae.latent_channels, given.height // vae.ffactor_spatial, given.width // vae.ffactor_spatial
        draw = partial(torch.randn, shape, generator=self._order.generator, dtype=torch.bfloat16)  # as the makers do
        noise = to_array(torch.stack([draw() for _ in range(given.n)]))
        tokens = [to_array(torch.tensor(each)) for each in branches]
        self.port.forward(Denoising(given, noise=noise, tokens=tokens, media=self._order.media, cache=cache))
        if not cache:
            self._finish()

    @property
    def _used(self) -> int:
        """The first mark belongs to the prompt."""
        return max(len(self._written) - 1, 0)

    def _write(self, token: int) -> None:
        ids = self._template.ids
        closed, over = token == ids[f"</{self._section}>"], token in (ids[END], ids["</answer>"])
        self._written += [token] * (not over)
        if not closed and (over or token == ids["</recaption>"]):
            closed, self._coming = True, []
        if self._section == "recaption" and not closed:
            self._say(self._reply.push(token))
        to_come = not closed or bool(self._coming)
        if to_come and self._used + closed >= (self._given.max_tokens or 0):  # a section's first mark counts too
            closed, self._coming, self._reason = True, [], "length"
        if closed:
            self._go_on()

    def _go_on(self) -> None:
        super().release()
        prompt, self._section = self._order.prompt, self._coming.pop(0) if self._coming else None
        if self._section:
            self._written.append(self._template.ids[f"<{self._section}>"])
            self._start(prompt.tokens + self._written, self._given, 0)
            return
        self._say(self._reply.end()[0])
        self._whole = prompt + self._template.answer(self._written)
        check_fits("text_input", len(self._whole.tokens), self.engine.context)
        if self._worker.hands_over or not self._given.width:
            self._start(self._whole.tokens, Sampling(temperature=0), 1)
        else:
            self.forward()

    def _start(self, tokens: list[int], sampling: Sampling, ratios: int) -> None:
        rows: list[Row] = [(token,) for token in tokens]
        for each in (media := self._order.media):
            rows[each.start : each.start + each.vectors.shape[0]] = [(-1 - each.mark,)] * each.vectors.shape[0]
        generation = Illustrated(
            rows,
            draws=draw_settings(sampling, self._given.seed, f"ar {self._section}")[None],
            min_samples=ratios,
            max_samples=ratios or (sampling.max_tokens or 0) + 1,
            history=list(tokens),
            positions=rotary_positions(len(rows), media),
            media=media,
        )
        self.start(generation, urgent=self._used > 0)

    def _say(self, text: Text) -> None:
        if text.text:
            self.port.reply(Text(text.text))

    def _finish(self) -> None:
        self.port.finish(self._reason, (len(self._order.prompt.tokens) + bool(self._written), self._used))
