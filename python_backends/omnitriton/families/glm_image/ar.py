"""GLM-Image's first stage. A side thread prepares each request, while the engine generates the others' tokens."""

import copy
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image
from torch import Tensor

from omnitriton.engine.generation import Generation, pack_sampling
from omnitriton.families.glm_image import AR_MODEL, GlmImage
from omnitriton.families.glm_image.model import picture_model
from omnitriton.loading.memory import GIB, MemoryNeed
from omnitriton.ops.device import Device
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Array, DiffusionRequest, DitRequest, Open
from omnitriton.protocol.parameters import DiffusionParameters, Sampling
from omnitriton.stages.arrays import to_array
from omnitriton.stages.autoregressive import AutoregressiveJob, AutoregressiveWorker
from omnitriton.stages.cache import ContentCache
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion import validation
from omnitriton.stages.diffusion.checkpoint import components_need
from omnitriton.stages.diffusion.components import Components
from omnitriton.stages.diffusion.serial_worker import SerialWorker
from omnitriton.stages.diffusion.vae import Autoencoder
from omnitriton.stages.worker import Job, Port
from omnitriton.text.chat_template import ChatTemplate

CELL = 32  # pixels along a token's side
AREA = 1024 * 1024
STEPS = 50
GUIDANCE = 1.5
LARGEST_CACHE = 2 * GIB  # about 40 pictures at once. The rest of a GPU is of more use to large pictures
MAX_ASPECT = 4  # the largest aspect ratio that the processor takes


class GlmAr(AutoregressiveWorker):
    def __init__(self, context: StageContext) -> None:
        components = Components.open(context)
        config = components.config(AR_MODEL)
        model = picture_model(context.open_weights(AR_MODEL), config)
        positions = config.text_config.max_position_embeddings
        super().__init__(context.open_engine(model, positions, sequences=16, max_cache_bytes=LARGEST_CACHE))
        self._prompt_worker = _PromptWorker(context, components, config, self.engine.context)

    def open(self, port: Port, opening: Open) -> Job:
        job = _ArJob(self, port)
        self._prompt_worker.submit(port, opening, partial(self._prompt_worker.prepare, job))
        return job

    def counters(self) -> dict[str, int]:
        return super().counters() | {"prompt_cache_hits": self._prompt_worker.cache.hits}


class _ArJob(AutoregressiveJob):
    def begin(self, generation: Generation, request: DitRequest) -> None:
        self._request = request
        self._prompt_tokens = len(generation.rows)
        self.start(generation)

    def take(self, generation: Generation, sample: list[int]) -> None:
        if generation.samples == generation.max_samples:
            given = self._request.parameters
            rows = (given.height or 0) // CELL
            columns = (given.width or 0) // CELL
            tokens = torch.tensor(generation.history[-rows * columns :]).view(rows, columns)
            self.port.forward(replace(self._request, tokens=[to_array(tokens), *self._request.tokens]))
            self.port.finish(usage=(self._prompt_tokens, generation.samples))


class _PromptWorker(SerialWorker):
    """Owns the image encoder, the glyph encoder and its cache, and the VAE. The ar stage's side thread runs it."""

    takes = DiffusionRequest

    def __init__(self, context: StageContext, components: Components, config: Any, max_positions: int) -> None:
        super().__init__(context, components.device)
        self.cache = ContentCache[Array](64)
        self._config = config
        self._max_positions = max_positions
        self._processor = components.load("processor")
        self._vae = Autoencoder(components)
        self._format = ChatTemplate(self._processor.tokenizer)
        glyph_encoder = components.place_model(components.load("text_encoder"))
        self._pipeline = components.pipeline(text_encoder=glyph_encoder, tokenizer=components.load("tokenizer"))
        bare = copy.deepcopy(config)
        bare.text_config.num_hidden_layers = 0
        self._image_encoder = components.load(AR_MODEL, config=bare).model
        del self._image_encoder.language_model
        self._image_encoder.to(self.device.place)
        usual: dict[str, Any] = {"temperature": 1.0, "top_k": 50}  # transformers' defaults
        usual |= components.checkpoint.json(f"{AR_MODEL}/generation_config.json", required=False)
        self._sampling = Sampling(**{key: usual.get(key) for key in validation.SAMPLING_KEYS})
        self.warm_up(lambda: self._glyphs(""))

    def prepare(self, job: _ArJob, port: Port, opening: DiffusionRequest) -> None:
        pictures = validation.read_pictures(opening.images, validation.MOST_PICTURES, MAX_ASPECT)
        given = self._complete(opening.parameters, pictures)
        assert given.width and given.height
        pictures = [_whole_cells(each, max(AREA, given.width * given.height)) for each in pictures]
        content = [{"type": "image", "image": each} for each in pictures]
        content.append({"type": "text", "text": self._format.escape_specials(opening.text)})
        inputs = self._processor.apply_chat_template(
            [[{"role": "user", "content": content}]],
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            target_h=given.height,
            target_w=given.width,
        )
        ids = inputs["input_ids"][0]
        grids = [(rows, columns) for _, rows, columns in inputs["image_grid_thw"].tolist()]
        input_grids = grids[: len(pictures)]
        output_grids = grids[len(pictures) :][::-1]  # a small sketch may come first
        count = sum(rows * columns for rows, columns in output_grids)
        length = len(ids) + count
        if length > self._max_positions:
            raise RequestError(
                "text_input", f"with its pictures it needs {length} tokens; the limit is {self._max_positions}"
            )
        sources = self._image_tokens(inputs, input_grids) if pictures else []
        positions = _positions((ids == self._config.image_token_id).tolist(), input_grids, output_grids)
        if sources:
            ids[ids == self._config.image_token_id] = torch.cat([each.flatten() for each in sources])
        generation = Generation(
            [(token,) for token in ids.tolist()],
            sampler_rows=pack_sampling(given.over(self._sampling), given.seed, "ar")[None],
            max_samples=count,
            positions=positions,
        )
        port.defer(partial(job.begin, generation, self._dit_request(opening.text, given, pictures, sources)))

    def _complete(self, given: DiffusionParameters, pictures: list[Image.Image]) -> DiffusionParameters:
        validation.check_keys(given, ("n", "guidance_scale", "flow_shift", *validation.SAMPLING_KEYS))
        size = validation.shaped_like(pictures[0], AREA) if pictures else (1024, 1024)
        given = validation.filled(given, size, STEPS, guidance_scale=GUIDANCE)
        validation.check_limits(given, self.settings, CELL)
        return given

    def _image_tokens(self, inputs: Any, grids: list[tuple[int, int]]) -> list[Tensor]:
        """Each picture's ids."""
        place = self.device.place
        shapes = inputs["image_grid_thw"][: len(grids)].to(place)
        features = self._image_encoder.get_image_features(inputs["pixel_values"].to(place), shapes).pooler_output
        if features[0].ndim == 2:  # older releases of transformers give rows, and take them joined
            features = torch.cat(features)
        ids = self._image_encoder.get_image_tokens(features, shapes).cpu().flatten().split([a * b for a, b in grids])
        return [each.view(grid) for each, grid in zip(ids, grids, strict=True)]

    def _dit_request(
        self, text: str, given: DiffusionParameters, pictures: list[Image.Image], ids: list[Tensor]
    ) -> DitRequest:
        """All but the picture's own tokens."""
        assert given.width and given.height
        prompts = [self._glyphs(text), *([self._glyphs("")] if (given.guidance_scale or 0) > 1 else [])]
        shape = given.n, self._vae.channels, given.height // self._vae.scale, given.width // self._vae.scale
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(given.seed), dtype=self.device.dtype)
        sizes = [(CELL * each.shape[1], CELL * each.shape[0]) for each in ids]  # the processor may have scaled them
        references = [to_array(self._vae.encode(each.resize(size))) for each, size in zip(pictures, sizes, strict=True)]
        return DitRequest(given, "", prompts, to_array(noise), references, [to_array(each) for each in ids])

    def _glyphs(self, text: str) -> Array:
        """The DiT reads only what the prompt has in quotes."""
        encode = partial(self._pipeline.encode_prompt, text, False, device=self.device.place, dtype=self.device.dtype)
        return self.cache.get_or_make(text, lambda: to_array(encode()[0][0]))


def ar(context: StageContext) -> GlmAr:
    return GlmAr(context)


def ar_need(family: GlmImage, device: Device) -> MemoryNeed:
    text = Components(family.checkpoint, family.settings, device).config(AR_MODEL).text_config
    width = text.num_key_value_heads * text.hidden_size // text.num_attention_heads
    weights = components_need("ar", [AR_MODEL, "vae"], ["text_encoder"])(family, device)
    return MemoryNeed(weights.fixed, text.num_hidden_layers * 2 * width * device.dtype.itemsize)


def _whole_cells(picture: Image.Image, largest: int) -> Image.Image:
    size = validation.shaped_like(picture, min(max(picture.width * picture.height, CELL**2), largest), CELL)
    return picture.resize(
        (min(size[0], MAX_ASPECT * size[1]), min(size[1], MAX_ASPECT * size[0])), Image.Resampling.LANCZOS
    )


def _positions(
    in_picture: list[bool], input_grids: list[tuple[int, int]], output_grids: list[tuple[int, int]]
) -> np.ndarray:
    """Time, row and column of the prompt's tokens, and of all that will be generated."""
    pieces: list[tuple[int, int]] = []
    grids = iter(input_grids)
    at = 0
    while at < len(in_picture):
        pieces.append(next(grids) if in_picture[at] else (1, 1))
        at += pieces[-1][0] * pieces[-1][1]
    starts = accumulate((max(grid) for grid in pieces + output_grids), initial=0)
    cells = [
        start + np.indices((1, *grid)).reshape(3, -1).T
        for start, grid in zip(starts, pieces + output_grids, strict=False)
    ]
    return np.concatenate(cells).astype(np.float32)
