"""Builds VoxCPM's workers, and says how much GPU memory they need."""

from transformers import LlamaTokenizer

from omnitriton.families.voxcpm import VoxCPM
from omnitriton.families.voxcpm.config import MODEL_FILES, VAE_FILES
from omnitriton.families.voxcpm.model import TalkerModel
from omnitriton.families.voxcpm.prompt import Prompts
from omnitriton.families.voxcpm.vae import VaeDecoder, VaeEncoder
from omnitriton.loading.memory import GIB, MemoryNeed
from omnitriton.loading.models import model_need
from omnitriton.loading.pickled_weights import open_file
from omnitriton.loading.tokenizer import read_tokenizer_file
from omnitriton.ops.device import Device
from omnitriton.stages.code2wav.codec import CodecWorker, codec_need, codec_slots
from omnitriton.stages.context import StageContext
from omnitriton.stages.talker.passage_talker import LatentTalker
from omnitriton.stages.worker import Worker

FEWEST_PATCHES = 4
CLONING = 2 * GIB  # the VAE's encoder, and its activations for the longest clip


def talker(context: StageContext[VoxCPM]) -> Worker:
    config = context.family.config
    device = context.open_device()
    model = TalkerModel(open_file(context.checkpoint, device, *MODEL_FILES), config)
    tokenizer = read_tokenizer_file(context.checkpoint, config.lm_config.vocab_size, {}, LlamaTokenizer)
    prompts = Prompts(context.family, model, tokenizer)
    prompts.clone_with(VaeEncoder(open_file(context.checkpoint, device, *VAE_FILES), config))
    return LatentTalker(context, model, prompts, FEWEST_PATCHES)


def talker_need(family: VoxCPM, device: Device) -> MemoryNeed:
    need = model_need(lambda weights: TalkerModel(weights, family.config), device)
    return need._replace(working=need.working + CLONING)


def code2wav(context: StageContext[VoxCPM]) -> Worker:
    config = context.family.config.audio_vae_config
    slots = codec_slots(context.settings)
    codec = VaeDecoder(open_file(context.checkpoint, context.open_device(), *VAE_FILES), config, slots)
    return CodecWorker(codec, slots, config.output_rate)


def code2wav_need(family: VoxCPM, device: Device) -> MemoryNeed:
    return codec_need(lambda weights: VaeDecoder(weights, family.config.audio_vae_config, 1), family.settings, device)
