"""Builds Qwen3-TTS's workers, and says how much GPU memory they need."""

from omnitriton.families.qwen3_tts import Qwen3TTS
from omnitriton.families.qwen3_tts.config import CODEC_FOLDER, Config
from omnitriton.families.qwen3_tts.models import Code2Wav, talker_model, vocoder_receptive_field
from omnitriton.families.qwen3_tts.reference_audio import ReferenceEncoder
from omnitriton.families.qwen3_tts.talker import TTSTalker
from omnitriton.loading.memory import GIB, MemoryNeed
from omnitriton.loading.models import model_need
from omnitriton.loading.tokenizer import read_tokenizer
from omnitriton.ops.device import Device
from omnitriton.stages.code2wav.codec import CodecWorker, codec_need, codec_slots
from omnitriton.stages.context import StageContext
from omnitriton.stages.worker import Worker
from omnitriton.text.chat_template import ChatTemplate

CONTEXT = 4096  # holds the longest passage at its frame budget, after an example
USUAL_CONTEXT = 1024  # the cache takes this much for each stream, and leaves the rest of the GPU alone
CLONING = GIB // 2  # for each byte of the dtype: the clip encoders, and their largest batch while it is recorded


def fixed_tokens(config: Config) -> dict[str, int]:
    markers = {"<|im_start|>": config.im_start_token_id, "<|im_end|>": config.im_end_token_id}
    return markers | {"assistant": config.assistant_token_id, "user": 872}


def talker(context: StageContext[Qwen3TTS]) -> Worker:
    config = context.family.config
    weights = context.open_weights()
    model = talker_model(weights, config.talker_config)
    positions = max(context.settings.sequences * USUAL_CONTEXT, CONTEXT)
    engine = context.open_engine(model, CONTEXT, max_cache_bytes=positions * model.bytes_per_position)
    reference_encoder = None
    if config.tts_model_type == "base":
        reference_encoder = ReferenceEncoder(
            weights, context.open_weights(CODEC_FOLDER), config, context.family.codec_config
        )
    tokenizer = read_tokenizer(context.checkpoint, config.talker_config.text_vocab_size, fixed_tokens(config))
    return TTSTalker(context.family, engine, model, ChatTemplate(tokenizer), reference_encoder)


def talker_need(family: Qwen3TTS, device: Device) -> MemoryNeed:
    need = model_need(lambda weights: talker_model(weights, family.config.talker_config), device)
    cloning = CLONING * device.dtype.itemsize if family.config.tts_model_type == "base" else 0
    return need._replace(fixed=need.fixed + cloning)


def code2wav(context: StageContext[Qwen3TTS]) -> Worker:
    family = context.family
    config = family.codec_config.decoder_config
    slots = codec_slots(context.settings)
    codec = Code2Wav(context.open_weights(CODEC_FOLDER), config, slots)
    receptive_field = vocoder_receptive_field(config) if family.config.tts_model_type == "base" else None
    return CodecWorker(codec, slots, family.capabilities.sample_rate, receptive_field)


def code2wav_need(family: Qwen3TTS, device: Device) -> MemoryNeed:
    return codec_need(lambda weights: Code2Wav(weights, family.codec_config.decoder_config, 1), family.settings, device)
