"""Qwen-Image's first stage: the prompt and the pictures become all that the DiT starts from."""

import hashlib
from typing import Any

import numpy as np
import torch
from PIL import Image

from omnitriton import media
from omnitriton.errors import RequestError
from omnitriton.families.arrays import to_array
from omnitriton.families.chat_format import ChatFormat
from omnitriton.families.drawing import checks
from omnitriton.families.drawing.flow import PATCH
from omnitriton.families.drawing.lane import LaneWorker, PromptCache
from omnitriton.families.drawing.latents import Autoencoder
from omnitriton.families.drawing.parts import Parts
from omnitriton.families.qwen_image import EDIT, EDIT_PLUS, PLAIN
from omnitriton.messages import Array, Denoising, Drawing
from omnitriton.parameters import DrawParameters
from omnitriton.worker import Port

AREA, GLANCE = 1024 * 1024, 384 * 384  # pixels: the usual picture, and what Edit-Plus's text encoder sees of one
STEPS, GUIDANCE, STRENGTH = 50, 4.0, 0.6
LONGEST_PLAIN, LONGEST_EDIT = 512, 2048  # tokens: diffusers cuts a prompt at the first, and we refuse at the second


class QwenReader(LaneWorker):
    takes = Drawing

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._kind, self._vae = parts.family.pipeline, Autoencoder(parts)
        encoder = parts.load("text_encoder")
        encoder.lm_head = torch.nn.Identity()  # only hidden states are used
        readers = {name: parts.load(name) for name in ("tokenizer", "processor") if name in parts.family.parts}
        self._pipeline = parts.pipeline(text_encoder=parts.settle(encoder), **readers)
        self._format, self._cache = ChatFormat(readers["tokenizer"]), PromptCache[Array](64)
        self.warm_up(lambda: self._encode("A picture", [Image.new("RGB", (64, 64))] * (self._kind != PLAIN)))

    def counters(self) -> dict[str, int]:
        return {"prompt_cache_hits": self._cache.hits}

    def work(self, port: Port, opening: Drawing) -> None:
        pictures = checks.read_pictures(opening.images, checks.MOST_PICTURES if self._kind == EDIT_PLUS else 1)
        if not pictures and self._kind != PLAIN:
            raise RequestError("image", "this model edits pictures: send one")
        redraws = bool(pictures) and (self._kind == PLAIN or opening.mask is not None)
        given = self._complete(opening.parameters, pictures, redraws)
        assert given.width and given.height
        size, scale = (given.width, given.height), self._vae.scale
        generator, mask = torch.Generator().manual_seed(given.seed), opening.mask and media.read_mask(opening.mask)
        prompts, tokens = self._read(opening.text, given, pictures)
        source = to_array(self._vae.encode(_resized(pictures[0], size), generator)) if redraws else None
        shape = given.n, self._vae.channels, given.height // scale, given.width // scale
        noise = to_array(torch.randn(shape, generator=generator, dtype=self.device.dtype))
        if self._kind == PLAIN:
            references = []
        else:
            references = [source] if source else [to_array(self._vae.encode(_fitted(each, AREA))) for each in pictures]
        where = _latent_mask(_resized(mask, size), scale) if mask else None
        port.forward(Denoising(given, "", prompts, noise, references, source=source, mask=where))
        port.finish("length" if self._kind == PLAIN and tokens > LONGEST_PLAIN else "stop", (tokens, 0))

    def _complete(self, given: DrawParameters, pictures: list[Image.Image], redraws: bool) -> DrawParameters:
        checks.check_keys(given, ("n", "true_cfg_scale", "negative_prompt", *["strength"] * redraws))
        size = checks.shaped_like(pictures[-1], AREA) if pictures else (1024, 1024)
        guidance = 1 if given.negative_prompt is None else GUIDANCE
        given = checks.filled(given, size, STEPS, true_cfg_scale=guidance, strength=STRENGTH if redraws else None)
        checks.check_limits(given, self.settings, self._vae.scale * PATCH)
        return given

    def _read(self, text: str, given: DrawParameters, pictures: list[Image.Image]) -> tuple[list[Array], int]:
        """Each branch's encoding, and the prompt's length in tokens."""
        texts, negative = {"text_input": text}, given.negative_prompt
        if (given.true_cfg_scale or 0) > 1:
            texts["sampling_parameters.negative_prompt"] = " " if negative is None else negative
        lengths = {field: len(self._format.plain(each)) for field, each in texts.items()}
        for field, length in lengths.items():
            if self._kind != PLAIN and length > LONGEST_EDIT:
                raise RequestError(field, f"the prompt has {length} tokens, and the limit is {LONGEST_EDIT}")
        seen = (
            [] if self._kind == PLAIN else [_fitted(each, AREA if self._kind == EDIT else GLANCE) for each in pictures]
        )
        return [self._encode(each, seen) for each in texts.values()], lengths["text_input"]

    def _encode(self, text: str, pictures: list[Image.Image]) -> Array:
        def encode() -> Array:
            more: dict[str, Any] = {"image": pictures} if pictures else {"max_sequence_length": LONGEST_PLAIN}
            return to_array(self._pipeline.encode_prompt(self._format.defuse(text), device=place, **more)[0][0])

        place, digests = self.device.place, [(each.size, hashlib.blake2b(each.tobytes()).digest()) for each in pictures]
        return self._cache.get((text, *digests), encode)


def _resized(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    return picture.resize(size, Image.Resampling.LANCZOS)


def _fitted(picture: Image.Image, area: int) -> Image.Image:
    return _resized(picture, checks.shaped_like(picture, area))


def _latent_mask(mask: Image.Image, scale: int) -> Array:
    return to_array(torch.from_numpy(np.asarray(mask)[None, ::scale, ::scale] >= 128).float())
