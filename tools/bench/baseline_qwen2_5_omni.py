"""transformers' own Qwen2.5-Omni on the benchmark's request."""

import time
from typing import Any

import torch
import transformers

from omnitriton.families.qwen2_5_omni.files import PROCESSORS
from omnitriton.protocol.topology import SAMPLE_RATE
from tools.checkpoints import tiny_qwen2_5_omni


class Baseline:
    def __init__(self, size: str, words: int) -> None:
        config = tiny_qwen2_5_omni.config(size)
        place = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan again for every token, and flatter us
        with place:
            model = transformers.Qwen2_5OmniForConditionalGeneration._from_config(config, dtype=torch.bfloat16).eval()
        model.speaker_map = tiny_qwen2_5_omni.speakers()
        model.talker.codec_head.weight.data[config.token2wav_config.dit_config.num_embeds :] = 0  # never drawn
        processor = PROCESSORS.stand_in(config)
        messages = [{"role": "user", "content": " one" * words}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        self._model = model
        self._inputs = processor(text=text, return_tensors="pt").to(place)
        self.time(3, 3)  # warms up

    def time(self, tokens: int, frames: int) -> dict[str, Any]:
        started = time.monotonic()
        lengths = {"thinker": tokens, "talker": 4 * frames}
        limits = {f"{part}_{end}_new_tokens": count for part, count in lengths.items() for end in ("min", "max")}
        audio = self._model.generate(**self._inputs, **limits)[1].cpu()
        counts = {"input_tokens": self._inputs["input_ids"].shape[1], "audio_seconds": audio.numel() / SAMPLE_RATE}
        return {"version": transformers.__version__, **counts, "seconds": time.monotonic() - started}


def time_one(words: int, tokens: int, frames: int) -> dict[str, Any]:
    return Baseline("7B", words).time(tokens, frames)
