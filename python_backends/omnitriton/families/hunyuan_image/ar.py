"""The ar stage: it thinks, rewrites the prompt, chooses the proportions, and hands its cache to the dit stage.

Each of those is a generation of its own, which finds the one before it in the prefix cache.
"""

from functools import partial

import torch
from msgspec.structs import replace

from omnitriton.engine.generation import Generation, pack_sampling
from omnitriton.engine.sequence import Row
from omnitriton.families.hunyuan_image import HunyuanImage
from omnitriton.families.hunyuan_image.ar_model import MultimodalGeneration, TextModel
from omnitriton.families.hunyuan_image.prompt import PreparedPrompt, PromptWorker
from omnitriton.families.hunyuan_image.template import END, Prompt, Template, read_tokenizer
from omnitriton.protocol.messages import Body, Consumed, DitRequest, Open, Reason, Text
from omnitriton.protocol.parameters import Sampling
from omnitriton.stages.arrays import rotary_positions, to_array
from omnitriton.stages.autoregressive import AutoregressiveJob, AutoregressiveWorker, check_fits
from omnitriton.stages.context import StageContext
from omnitriton.stages.worker import Job, Port
from omnitriton.text.detokenizer import Detokenizer

AHEAD = 4  # caches on their way to the dit stage or waiting there. One is hundreds of megabytes


class HunyuanAr(AutoregressiveWorker):
    def __init__(self, context: StageContext[HunyuanImage]) -> None:
        family = context.family
        self.config = family.config
        self.template = Template(read_tokenizer(family.checkpoint, self.config), self.config, family.defaults.instruct)
        self.model = TextModel(context.open_weights(), self.config, list(self.template.sizes))
        super().__init__(context.open_engine(self.model, self.config.max_position_embeddings, sequences=16))
        self.model.engine = self.engine
        self.hands_over = context.settings.enable_kv_hand_over
        self.finished: list[_ArJob] = []  # in order, until the dit stage has taken their caches
        self._prompt_worker = PromptWorker(context, self.template, self.model.table, self.engine.context)

    def open(self, port: Port, opening: Open) -> Job:
        job = _ArJob(self, port)
        self._prompt_worker.submit(port, opening, partial(self._prompt_worker.prepare, job.begin))
        return job

    def step(self) -> bool:
        """What is done for one request, and may run out of memory, fails that request alone."""
        busy = super().step()
        for job in self.finished[:AHEAD]:
            if job.generation:
                job.port.run(job.forward)
        return busy


class _ArJob(AutoregressiveJob):
    """Owns one request's generations, and its KV cache until that is sent on. The engine thread runs it."""

    def __init__(self, worker: HunyuanAr, port: Port) -> None:
        super().__init__(worker, port)
        self._worker = worker
        self._template = worker.template
        self._output_ids: list[int] = []  # with the sections' marks
        self._section: str | None = None
        self._reason: Reason = "stop"
        self._detokenizer = Detokenizer(worker.template.tokenizer, [], tools=False)

    def begin(self, prepared: PreparedPrompt) -> None:
        self._prepared = prepared
        self._given = prepared.parameters
        self._sections_left = [name for name in str(self._given.bot_task).split("_") if name != "image"]
        self._next_section()

    def take(self, generation: Generation, sample: list[int]) -> None:
        if self._section:
            self._append_token(sample[0])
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
        given = self._given
        vae = self._worker.config.vae
        assert given.width and given.height
        cache = self._worker.model.read_cache(self.generation) if self.generation and self._worker.hands_over else []
        super().release()
        ratio = [self._template.ratio((given.width, given.height))]
        prompt = self._full_prompt + Prompt(ratio, ratio)
        branches = [prompt.tokens, prompt.negative] if (given.guidance_scale or 0) > 1 else [prompt.tokens]
        shape = vae.latent_channels, given.height // vae.ffactor_spatial, given.width // vae.ffactor_spatial
        # In bfloat16, as the makers do.
        sample_noise = partial(torch.randn, shape, generator=self._prepared.generator, dtype=torch.bfloat16)
        noise = to_array(torch.stack([sample_noise() for _ in range(given.n)]))
        tokens = [to_array(torch.tensor(each)) for each in branches]
        self.port.forward(DitRequest(given, noise=noise, tokens=tokens, media=self._prepared.media, cache=cache))
        if not cache:
            self._finish()

    @property
    def _output_tokens(self) -> int:
        """The first mark belongs to the prompt."""
        return max(len(self._output_ids) - 1, 0)

    def _append_token(self, token: int) -> None:
        ids = self._template.ids
        closed = token == ids[f"</{self._section}>"]
        over = token in (ids[END], ids["</answer>"])
        self._output_ids += [token] * (not over)
        if not closed and (over or token == ids["</recaption>"]):
            closed = True
            self._sections_left = []
        if self._section == "recaption" and not closed:
            self._stream_text(self._detokenizer.push(token))
        to_come = not closed or bool(self._sections_left)
        used = self._output_tokens + closed  # a section's first mark counts too
        if to_come and used >= (self._given.max_tokens or 0):
            closed = True
            self._sections_left = []
            self._reason = "length"
        if closed:
            self._next_section()

    def _next_section(self) -> None:
        super().release()
        prompt = self._prepared.prompt
        self._section = self._sections_left.pop(0) if self._sections_left else None
        if self._section:
            self._output_ids.append(self._template.ids[f"<{self._section}>"])
            self._start(prompt.tokens + self._output_ids, self._given, 0)
            return
        self._stream_text(self._detokenizer.end()[0])
        self._full_prompt = prompt + self._template.answer(self._output_ids)
        check_fits("text_input", len(self._full_prompt.tokens), self.engine.context)
        if self._worker.hands_over or not self._given.width:
            self._start(self._full_prompt.tokens, Sampling(temperature=0), 1)
        else:
            self.forward()

    def _start(self, tokens: list[int], sampling: Sampling, ratios: int) -> None:
        rows: list[Row] = [(token,) for token in tokens]
        media = self._prepared.media
        for each in media:
            rows[each.start : each.start + each.vectors.shape[0]] = [(-1 - each.mark,)] * each.vectors.shape[0]
        generation = MultimodalGeneration(
            rows,
            sampler_rows=pack_sampling(sampling, self._given.seed, f"ar {self._section}")[None],
            min_samples=ratios,
            max_samples=ratios or (sampling.max_tokens or 0) + 1,
            history=list(tokens),
            positions=rotary_positions(len(rows), media),
            media=media,
        )
        self.start(generation, urgent=self._output_tokens > 0)

    def _stream_text(self, text: Text) -> None:
        if text.text:
            self.port.reply(Text(text.text))

    def _finish(self) -> None:
        prompt_tokens = len(self._prepared.prompt.tokens) + bool(self._output_ids)
        self.port.finish(self._reason, (prompt_tokens, self._output_tokens))
