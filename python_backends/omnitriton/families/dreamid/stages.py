"""Builds DreamID-Omni's workers, and says how much GPU memory they need."""

from dataclasses import replace

import torch

from omnitriton.families.dreamid import DreamID, config
from omnitriton.families.dreamid.ar import ReferenceWorker
from omnitriton.families.dreamid.audio_vae import MelDecoder, VoiceEncoder
from omnitriton.families.dreamid.dit import DreamDit
from omnitriton.families.dreamid.text_encoder import TextEncoder
from omnitriton.families.dreamid.transformer import Transformer
from omnitriton.families.dreamid.vae import FilmWorker, Vocoder
from omnitriton.families.dreamid.video_vae import FaceEncoder, VideoDecoder
from omnitriton.loading.memory import GIB, MemoryNeed
from omnitriton.loading.models import weights_bytes
from omnitriton.loading.pickled_weights import open_file
from omnitriton.loading.tokenizer import read_tokenizer
from omnitriton.ops.device import Device
from omnitriton.stages.context import StageContext
from omnitriton.stages.worker import Worker

WORKING = {"ar": 2.5 * GIB, "dit": 5 * GIB, "vae": 14 * GIB}  # in 16 bits, for a video of 1280 by 704


def ar(context: StageContext[DreamID]) -> Worker:
    family = context.family
    device = context.open_device()
    tokenizer = read_tokenizer(family.wan, family.config.text_encoder.vocab_size, {}, config.TOKENIZER_FOLDER)
    text = TextEncoder(open_file(family.wan, device, config.TEXT_ENCODER_FILE), family.config)
    face = FaceEncoder(open_file(family.wan, device, config.VIDEO_VAE_FILE), family.config)
    voice = VoiceEncoder(open_file(family.mmaudio, _exact(device), config.AUDIO_VAE_FILE), family.config)
    return ReferenceWorker(context, tokenizer, text, face, voice)


def ar_need(family: DreamID, device: Device) -> MemoryNeed:
    loads = (TextEncoder, device), (FaceEncoder, device), (VoiceEncoder, _exact(device))
    return _need("ar", device, sum(weights_bytes(load, family.config, own) for load, own in loads))


def dit(context: StageContext[DreamID]) -> Worker:
    return DreamDit(context.family, open_file(context.checkpoint, context.open_device(), *config.DIT_FILES))


def dit_need(family: DreamID, device: Device) -> MemoryNeed:
    return _need("dit", device, weights_bytes(Transformer, family.config, device))


def vae(context: StageContext[DreamID]) -> Worker:
    family = context.family
    device = context.open_device()
    weights = open_file(family.wan, device, config.VIDEO_VAE_FILE)
    video = VideoDecoder(weights, family.config, context.plan.allowance("vae"))
    video.vae.use_tiling = context.settings.vae_use_tiling
    mel = MelDecoder(open_file(family.mmaudio, _exact(device), config.AUDIO_VAE_FILE), family.config)
    vocoder = Vocoder(open_file(family.mmaudio, _exact(device), config.VOCODER_FILE), family.config)
    return FilmWorker(context, video, mel, vocoder)


def vae_need(family: DreamID, device: Device) -> MemoryNeed:
    loads = (VideoDecoder, device), (MelDecoder, _exact(device)), (Vocoder, _exact(device))
    return _need("vae", device, sum(weights_bytes(load, family.config, own) for load, own in loads))


def _exact(device: Device) -> Device:
    """For the sound's models, which are small."""
    return replace(device, dtype=torch.float32)


def _need(stage: str, device: Device, weights: int) -> MemoryNeed:
    return MemoryNeed(weights, working=int(WORKING[stage] * device.dtype.itemsize / 2))
