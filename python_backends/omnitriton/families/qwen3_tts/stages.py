"""Builds Qwen3-TTS's workers, and says what they need of a card."""

from omnitriton.engine import memory
from omnitriton.engine.engine import Engine
from omnitriton.families.chat_format import ChatFormat, read_tokenizer
from omnitriton.families.code2wav import CodecWorker, codec_need, codec_slots
from omnitriton.families.loading import model_need, open_weights
from omnitriton.families.qwen3_tts import Qwen3TTS
from omnitriton.families.qwen3_tts.config import CODEC_FOLDER, Config
from omnitriton.families.qwen3_tts.models import Code2Wav, talker_model
from omnitriton.families.qwen3_tts.talker import TTSTalker
from omnitriton.layers.device import Device
from omnitriton.worker import Worker

CONTEXT = 4096  # holds the longest passage at its frame budget, after an example
USUAL_CONTEXT = 1024  # the cache takes this much for each stream, and leaves the rest of the card alone
CLONING = memory.GIB  # the clip encoders and their activations


def fixed_tokens(config: Config) -> dict[str, int]:
    markers = {"<|im_start|>": config.im_start_token_id, "<|im_end|>": config.im_end_token_id}
    return markers | {"assistant": config.assistant_token_id, "user": 872}


def talker(family: Qwen3TTS) -> Worker:
    checkpoint, settings, config, cloner = family.checkpoint, family.settings, family.config, None
    weights = open_weights(checkpoint, settings)
    share, model = family.cache_bytes("talker", weights.device), talker_model(weights, config.talker_config)
    positions = max(settings.sequences * USUAL_CONTEXT, CONTEXT)
    engine = Engine(model, settings, CONTEXT, min(share, positions * model.bytes_per_position))
    if config.tts_model_type == "base":
        from omnitriton.families.qwen3_tts.cloning import Cloner  # only this kind needs transformers' models

        cloner = Cloner(weights, open_weights(checkpoint, settings, CODEC_FOLDER), config, family.codec_config)
    tokenizer = read_tokenizer(checkpoint, config.talker_config.text_vocab_size, fixed_tokens(config))
    return TTSTalker(family, engine, model, ChatFormat(tokenizer), cloner)


def code2wav(family: Qwen3TTS) -> Worker:
    weights, slots = open_weights(family.checkpoint, family.settings, CODEC_FOLDER), codec_slots(family.settings)
    return CodecWorker(Code2Wav(weights, family.codec_config.decoder_config, slots), slots)


def needs(family: Qwen3TTS, device: Device) -> dict[str, memory.Need]:
    fixed, per_position = model_need(lambda weights: talker_model(weights, family.config.talker_config), device)
    codec = codec_need(
        lambda weights: Code2Wav(weights, family.codec_config.decoder_config, 1), family.settings, device
    )
    return {
        "talker": memory.Need(fixed + CLONING * (family.config.tts_model_type == "base"), per_position),
        "code2wav": codec,
    }
