"""Sketchbook's workers. Only a process that builds or sizes one of them imports this."""

import torch
from transformers import AutoTokenizer

from omnitriton.plugin import (
    AutoregressiveJob,
    AutoregressiveWorker,
    DecoderVariant,
    DiffusionRequest,
    Generation,
    MemoryNeed,
    RequestError,
    Sampling,
    ThinkerWorker,
    complete_request,
    language_model,
    model_need,
    read_config,
    send_images,
    text_encoder,
)


def decoder(weights, checkpoint):
    config = read_config(checkpoint)
    return language_model(weights, config, DecoderVariant(head_norms=False), {config.eos_token_id})


def tokenizer(context):
    return AutoTokenizer.from_pretrained(context.checkpoint.folder)


def encoder(context):
    return text_encoder(context, tokenizer(context))


def encoder_need(family, device):
    return MemoryNeed(0)


def thinker(context):
    engine = context.open_engine(decoder(context.open_weights(), context.checkpoint), max_positions=1024)
    return ThinkerWorker(engine, tokenizer(context), Sampling(max_tokens=256))


def thinker_need(family, device):
    return model_need(lambda weights: decoder(weights, family.checkpoint), device)


def ar(context):
    return SketchWorker(context)


ar_need = thinker_need


class SketchWorker(AutoregressiveWorker):
    def __init__(self, context):
        weights = context.open_weights()
        super().__init__(context.open_engine(decoder(weights, context.checkpoint), max_positions=1024))
        self.context = context
        self.tokenizer = tokenizer(context)
        self.palette = weights.take("palette.weight", read_config(context.checkpoint).vocab_size, 3)

    def open(self, port, opening):
        if not isinstance(opening, DiffusionRequest):
            raise self.refusal()
        cell = self.context.family.cell
        parameters = complete_request(self.context, opening, (4 * cell, 4 * cell), keys=["temperature"], multiple=cell)
        job = SketchJob(self, port, (parameters.height // cell, parameters.width // cell))
        prompt = self.tokenizer.encode(opening.text)
        if len(prompt) + job.cells > self.engine.context:
            raise RequestError("text_input", f"the prompt and the cells exceed {self.engine.context} tokens")
        sampling = Sampling(max_tokens=job.cells, min_tokens=job.cells, temperature=parameters.temperature)
        job.start(Generation.from_tokens(prompt, sampling, parameters.seed))
        return job


class SketchJob(AutoregressiveJob):
    def __init__(self, worker, port, grid):
        super().__init__(worker, port)
        self.worker = worker
        self.grid = grid
        self.cells = grid[0] * grid[1]

    def take(self, generation, sample):
        if generation.samples == self.cells:
            cell = self.worker.context.family.cell
            colours = self.worker.palette[generation.history[-self.cells :]].view(*self.grid, 3)
            pixels = colours.repeat_interleave(cell, 0).repeat_interleave(cell, 1)
            send_images(self.port, [pixels.to("cpu", torch.uint8).numpy()])
