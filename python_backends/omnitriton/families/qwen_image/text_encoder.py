"""Qwen-Image's first stage: the prompt and the pictures become all that the DiT starts from."""

import hashlib
from typing import Any

import numpy as np
import torch
from PIL import Image

from omnitriton.families.qwen_image import EDIT, EDIT_PLUS, PLAIN
from omnitriton.media.image import read_mask
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Array, DiffusionRequest, DitRequest
from omnitriton.protocol.parameters import DiffusionParameters
from omnitriton.stages.arrays import to_array
from omnitriton.stages.cache import ContentCache
from omnitriton.stages.context import StageContext
from omnitriton.stages.diffusion import validation
from omnitriton.stages.diffusion.components import Components
from omnitriton.stages.diffusion.flow_matching import PATCH
from omnitriton.stages.diffusion.serial_worker import SerialWorker
from omnitriton.stages.diffusion.vae import Autoencoder
from omnitriton.stages.worker import Port
from omnitriton.text.chat_template import ChatTemplate

AREA = 1024 * 1024  # pixels in the usual picture
CONDITION_AREA = 384 * 384  # pixels that Edit-Plus's text encoder gets of each picture
STEPS = 50
EDIT_PLUS_STEPS = 40
GUIDANCE = 4.0
STRENGTH = 0.6
USUAL_NEGATIVE = " "  # the warm-up leaves it in the cache, which saves a pass of an offloaded encoder
LONGEST_PLAIN = 512  # tokens, at which diffusers cuts a prompt
LONGEST_EDIT = 2048  # tokens, above which we refuse one


class QwenPromptWorker(SerialWorker):
    """Owns the text encoder, its cache of prompt embeddings, and the VAE. The ar stage's side thread runs it."""

    takes = DiffusionRequest

    def __init__(self, context: StageContext) -> None:
        components = Components.open(context)
        super().__init__(context, components.device)
        self._kind = components.pipeline_class
        self._vae = Autoencoder(components)
        encoder = components.load("text_encoder")
        encoder.lm_head = torch.nn.Identity()  # only hidden states are used
        parts = {name: components.load(name) for name in ("tokenizer", "processor") if name in components.classes}
        self._pipeline = components.pipeline(text_encoder=components.place_model(encoder), **parts)
        self._format = ChatTemplate(parts["tokenizer"])
        self._cache = ContentCache[Array](64)
        self.warm_up(lambda: self._encode(USUAL_NEGATIVE, [Image.new("RGB", (64, 64))] * (self._kind != PLAIN)))

    def counters(self) -> dict[str, int]:
        return {"prompt_cache_hits": self._cache.hits}

    def work(self, port: Port, opening: DiffusionRequest) -> None:
        pictures = validation.read_pictures(opening.images, validation.MOST_PICTURES if self._kind == EDIT_PLUS else 1)
        if not pictures and self._kind != PLAIN:
            raise RequestError("image", "this model edits pictures: send one")
        img2img = bool(pictures) and (self._kind == PLAIN or opening.mask is not None)
        given = self._complete(opening.parameters, pictures, img2img)
        assert given.width and given.height
        size = (given.width, given.height)
        scale = self._vae.scale
        generator = torch.Generator().manual_seed(given.seed)
        mask = opening.mask and read_mask(opening.mask)
        prompts, tokens = self._encode_prompts(opening.text, given, pictures)
        source = to_array(self._vae.encode(_resized(pictures[0], size), generator)) if img2img else None
        shape = given.n, self._vae.channels, given.height // scale, given.width // scale
        noise = to_array(torch.randn(shape, generator=generator, dtype=self.device.dtype))
        if self._kind == PLAIN:
            references = []
        else:
            references = [source] if source else [to_array(self._vae.encode(_fitted(each, AREA))) for each in pictures]
        latent_mask = _latent_mask(_resized(mask, size), scale) if mask else None
        port.forward(DitRequest(given, "", prompts, noise, references, source=source, mask=latent_mask))
        port.finish("length" if self._kind == PLAIN and tokens > LONGEST_PLAIN else "stop", (tokens, 0))

    def _complete(self, given: DiffusionParameters, pictures: list[Image.Image], img2img: bool) -> DiffusionParameters:
        validation.check_keys(given, ("n", "true_cfg_scale", "negative_prompt", "flow_shift", *["strength"] * img2img))
        size = validation.shaped_like(pictures[-1], AREA) if pictures else (1024, 1024)
        steps = EDIT_PLUS_STEPS if self._kind == EDIT_PLUS else STEPS
        given = validation.filled(given, size, steps, true_cfg_scale=GUIDANCE, strength=STRENGTH if img2img else None)
        validation.check_limits(given, self.settings, self._vae.scale * PATCH)
        return given

    def _encode_prompts(
        self, text: str, given: DiffusionParameters, pictures: list[Image.Image]
    ) -> tuple[list[Array], int]:
        """Each branch's encoding, and the prompt's length in tokens."""
        texts = {"text_input": text}
        negative = given.negative_prompt
        if (given.true_cfg_scale or 0) > 1:
            texts["sampling_parameters.negative_prompt"] = USUAL_NEGATIVE if negative is None else negative
        lengths = {field: len(self._format.plain(each)) for field, each in texts.items()}
        for field, length in lengths.items():
            if self._kind != PLAIN and length > LONGEST_EDIT:
                raise RequestError(field, f"the prompt has {length} tokens, and the limit is {LONGEST_EDIT}")
        area = AREA if self._kind == EDIT else CONDITION_AREA
        conditions = [] if self._kind == PLAIN else [_fitted(each, area) for each in pictures]
        return [self._encode(each, conditions) for each in texts.values()], lengths["text_input"]

    def _encode(self, text: str, pictures: list[Image.Image]) -> Array:
        def encode() -> Array:
            more: dict[str, Any] = {"image": pictures} if pictures else {"max_sequence_length": LONGEST_PLAIN}
            return to_array(
                self._pipeline.encode_prompt(self._format.escape_specials(text), device=place, **more)[0][0]
            )

        place = self.device.place
        digests = [(each.size, hashlib.blake2b(each.tobytes()).digest()) for each in pictures]
        return self._cache.get_or_make((text, *digests), encode)


def _resized(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    return picture.resize(size, Image.Resampling.LANCZOS)


def _fitted(picture: Image.Image, area: int) -> Image.Image:
    return _resized(picture, validation.shaped_like(picture, area))


def _latent_mask(mask: Image.Image, scale: int) -> Array:
    return to_array(torch.from_numpy(np.asarray(mask)[None, ::scale, ::scale] >= 128).float())
