"""Builds Fish Speech's workers, and says how much GPU memory they need."""

from omnitriton.families.fish_speech import FishSpeech
from omnitriton.families.fish_speech.codec import ClipEncoder, Code2Wav
from omnitriton.families.fish_speech.config import CODEC_FILE
from omnitriton.families.fish_speech.model import TalkerModel
from omnitriton.families.fish_speech.prompt import Prompts
from omnitriton.loading.memory import GIB, MemoryNeed
from omnitriton.loading.models import model_need
from omnitriton.loading.pickled_weights import open_file
from omnitriton.loading.tokenizer import read_tokenizer_file
from omnitriton.ops.device import Device
from omnitriton.protocol.parameters import Sampling
from omnitriton.stages.code2wav.codec import CodecWorker, codec_need, codec_slots
from omnitriton.stages.context import StageContext
from omnitriton.stages.talker.passage_talker import PassageTalker
from omnitriton.stages.talker.prompt import NO_TEXT
from omnitriton.stages.talker.worker import TalkerDefaults
from omnitriton.stages.worker import Worker
from omnitriton.text.chat_template import ChatTemplate

SAMPLING = Sampling(temperature=0.8, top_p=0.8, top_k=30)  # as the makers' server has it
CLONING = GIB  # for each byte of the dtype: the codec's encoder, and its activations for the longest clip


def talker(context: StageContext[FishSpeech]) -> Worker:
    family = context.family
    config = family.config
    model = TalkerModel(context.open_weights(), config)
    tokenizer = read_tokenizer_file(context.checkpoint, config.semantic_start_token_id, fixed_tokens(family))
    prompts = Prompts(family, model, ChatTemplate(tokenizer))
    prompts.clone_with(ClipEncoder(open_file(context.checkpoint, model.device, CODEC_FILE), config))
    defaults = TalkerDefaults(SAMPLING, SAMPLING, NO_TEXT, NO_TEXT, family.capabilities.frame_seconds, fewest_frames=1)
    return PassageTalker(context, model, prompts, defaults)


def fixed_tokens(family: FishSpeech) -> dict[str, int]:
    """For a dummy checkpoint's tokenizer."""
    end = family.config.eos_token_id
    return {"<|im_start|>": end - 1, "<|im_end|>": end, "<|voice|>": end + 1}


def talker_need(family: FishSpeech, device: Device) -> MemoryNeed:
    need = model_need(lambda weights: TalkerModel(weights, family.config), device)
    return need._replace(working=need.working + CLONING * device.dtype.itemsize)


def code2wav(context: StageContext[FishSpeech]) -> Worker:
    config = context.family.config
    slots = codec_slots(context.settings)
    codec = Code2Wav(open_file(context.checkpoint, context.open_device(), CODEC_FILE), config, slots)
    return CodecWorker(codec, slots, config.codec_config.sample_rate)


def code2wav_need(family: FishSpeech, device: Device) -> MemoryNeed:
    return codec_need(lambda weights: Code2Wav(weights, family.config, 1), family.settings, device)
