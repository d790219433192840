"""GLM-Image's first stage. A second thread reads each request, while the engine writes the others' tokens."""

import copy
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image
from torch import Tensor

from omnitriton import cards
from omnitriton.engine.engine import Engine
from omnitriton.engine.generation import Generation, draw_settings
from omnitriton.engine.memory import GIB
from omnitriton.errors import RequestError
from omnitriton.families.arrays import to_array
from omnitriton.families.chat_format import ChatFormat
from omnitriton.families.drawing import checks
from omnitriton.families.drawing.lane import LaneWorker, PromptCache
from omnitriton.families.drawing.latents import Autoencoder
from omnitriton.families.drawing.parts import Parts
from omnitriton.families.generating import GeneratingJob, GeneratingWorker
from omnitriton.families.glm_image import WRITER
from omnitriton.families.glm_image.model import picture_model
from omnitriton.families.loading import open_weights
from omnitriton.messages import Array, Denoising, Drawing, Open
from omnitriton.parameters import DrawParameters, Sampling
from omnitriton.worker import Job, Port

CELL = 32  # pixels along a token's side
AREA, STEPS, GUIDANCE = 1024 * 1024, 50, 1.5
LARGEST_CACHE = 2 * GIB  # about 40 pictures at once. The rest of a card is of more use to large pictures
SLIMMEST = 4  # the processor's limit on a picture's proportions


class GlmWriter(GeneratingWorker):
    def __init__(self, parts: Parts) -> None:
        family, settings = parts.family, parts.settings
        config = parts.config(WRITER)
        model = picture_model(open_weights(family.checkpoint, settings, WRITER), config)
        cache = min(cards.cache_bytes("ar", settings), LARGEST_CACHE)
        settings = replace(settings, max_num_seqs=settings.max_num_seqs or 16)
        super().__init__(Engine(model, settings, config.text_config.max_position_embeddings, cache))
        self._reader = _Reader(parts, config, self.engine.context)

    def open(self, port: Port, opening: Open) -> Job:
        job = _Writing(self, port)
        self._reader.submit(port, opening, partial(self._reader.read, job))
        return job

    def counters(self) -> dict[str, int]:
        return super().counters() | {"prompt_cache_hits": self._reader.cache.hits}


class _Writing(GeneratingJob):
    def begin(self, generation: Generation, onward: Denoising) -> None:
        self._onward, self._prompt = onward, len(generation.rows)
        self.start(generation)

    def take(self, generation: Generation, sample: list[int]) -> None:
        if generation.samples == generation.max_samples:
            given = self._onward.parameters
            rows, columns = (given.height or 0) // CELL, (given.width or 0) // CELL
            tokens = torch.tensor(generation.history[-rows * columns :]).view(rows, columns)
            self.port.forward(replace(self._onward, tokens=[to_array(tokens), *self._onward.tokens]))
            self.port.finish(usage=(self._prompt, generation.samples))


class _Reader(LaneWorker):
    takes = Drawing

    def __init__(self, parts: Parts, config: Any, context: int) -> None:
        super().__init__(parts)
        self.cache, self._config, self._context = PromptCache[Array](64), config, context
        self._processor, self._vae = parts.load("processor"), Autoencoder(parts)
        self._format = ChatFormat(self._processor.tokenizer)
        glyph_reader = parts.settle(parts.load("text_encoder"))
        self._pipeline = parts.pipeline(text_encoder=glyph_reader, tokenizer=parts.load("tokenizer"))
        bare = copy.deepcopy(config)
        bare.text_config.num_hidden_layers = 0
        self._eyes = parts.load(WRITER, config=bare).model
        del self._eyes.language_model
        self._eyes.to(self.device.place)
        usual: dict[str, Any] = {"temperature": 1.0, "top_k": 50}  # transformers' defaults
        usual |= parts.family.checkpoint.json(f"{WRITER}/generation_config.json", required=False)
        self._sampling = Sampling(**{key: usual.get(key) for key in checks.DRAWS})
        self.warm_up(lambda: self._glyphs(""))

    def read(self, job: _Writing, port: Port, opening: Drawing) -> None:
        pictures = checks.read_pictures(opening.images, checks.MOST_PICTURES, SLIMMEST)
        given = self._complete(opening.parameters, pictures)
        assert given.width and given.height
        pictures = [_whole_cells(each, max(AREA, given.width * given.height)) for each in pictures]
        content = [{"type": "image", "image": each} for each in pictures]
        content.append({"type": "text", "text": self._format.defuse(opening.text)})
        inputs = self._processor.apply_chat_template(
            [[{"role": "user", "content": content}]],
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            target_h=given.height,
            target_w=given.width,
        )
        ids, grids = inputs["input_ids"][0], [(rows, columns) for _, rows, columns in inputs["image_grid_thw"].tolist()]
        seen, written = grids[: len(pictures)], grids[len(pictures) :][::-1]  # a small sketch may come first
        if (length := len(ids) + (count := sum(rows * columns for rows, columns in written))) > self._context:
            raise RequestError(
                "text_input", f"with its pictures it needs {length} tokens; the limit is {self._context}"
            )
        sources = self._look(inputs, seen) if pictures else []
        positions = _positions((ids == self._config.image_token_id).tolist(), seen, written)
        if sources:
            ids[ids == self._config.image_token_id] = torch.cat([each.flatten() for each in sources])
        generation = Generation(
            [(token,) for token in ids.tolist()],
            draws=draw_settings(given.over(self._sampling), given.seed, "ar")[None],
            max_samples=count,
            positions=positions,
        )
        port.defer(partial(job.begin, generation, self._onward(opening.text, given, pictures, sources)))

    def _complete(self, given: DrawParameters, pictures: list[Image.Image]) -> DrawParameters:
        checks.check_keys(given, ("n", "guidance_scale", *checks.DRAWS))
        size = checks.shaped_like(pictures[0], AREA) if pictures else (1024, 1024)
        given = checks.filled(given, size, STEPS, guidance_scale=GUIDANCE)
        checks.check_limits(given, self.settings, CELL)
        return given

    def _look(self, inputs: Any, grids: list[tuple[int, int]]) -> list[Tensor]:
        """Each picture's ids."""
        place = self.device.place
        shapes = inputs["image_grid_thw"][: len(grids)].to(place)
        features = self._eyes.get_image_features(inputs["pixel_values"].to(place), shapes).pooler_output
        if features[0].ndim == 2:  # older releases of transformers give rows, and take them joined
            features = torch.cat(features)
        ids = self._eyes.get_image_tokens(features, shapes).cpu().flatten().split([a * b for a, b in grids])
        return [each.view(grid) for each, grid in zip(ids, grids, strict=True)]

    def _onward(self, text: str, given: DrawParameters, pictures: list[Image.Image], ids: list[Tensor]) -> Denoising:
        """All but the picture's own tokens."""
        assert given.width and given.height
        prompts = [self._glyphs(text), *([self._glyphs("")] if (given.guidance_scale or 0) > 1 else [])]
        shape = given.n, self._vae.channels, given.height // self._vae.scale, given.width // self._vae.scale
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(given.seed), dtype=self.device.dtype)
        sizes = [(CELL * each.shape[1], CELL * each.shape[0]) for each in ids]  # the processor may have scaled them
        references = [to_array(self._vae.encode(each.resize(size))) for each, size in zip(pictures, sizes, strict=True)]
        return Denoising(given, "", prompts, to_array(noise), references, [to_array(each) for each in ids])

    def _glyphs(self, text: str) -> Array:
        """The DiT reads only what the prompt has in quotes."""
        encode = partial(self._pipeline.encode_prompt, text, False, device=self.device.place, dtype=self.device.dtype)
        return self.cache.get(text, lambda: to_array(encode()[0][0]))


def _whole_cells(picture: Image.Image, largest: int) -> Image.Image:
    size = checks.shaped_like(picture, min(max(picture.width * picture.height, CELL**2), largest), CELL)
    return picture.resize(
        (min(size[0], SLIMMEST * size[1]), min(size[1], SLIMMEST * size[0])), Image.Resampling.LANCZOS
    )


def _positions(in_picture: list[bool], seen: list[tuple[int, int]], written: list[tuple[int, int]]) -> np.ndarray:
    """Time, row and column of the prompt's tokens, and of all that will be written."""
    pieces: list[tuple[int, int]] = []
    grids, at = iter(seen), 0
    while at < len(in_picture):
        pieces.append(next(grids) if in_picture[at] else (1, 1))
        at += pieces[-1][0] * pieces[-1][1]
    starts = accumulate((max(grid) for grid in pieces + written), initial=0)
    cells = [
        start + np.indices((1, *grid)).reshape(3, -1).T for start, grid in zip(starts, pieces + written, strict=False)
    ]
    return np.concatenate(cells).astype(np.float32)
