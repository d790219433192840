"""transformers' own Qwen3-Omni on the benchmark's request, with its default expert code."""

import time
from typing import Any

import torch
import transformers

from omnitriton.families.qwen3_omni.processor import stand_in_processor
from omnitriton.protocol.topology import SAMPLE_RATE
from tools.checkpoints import presets


def qwen3_omni(tokens: int, frames: int, tiny: bool = False) -> dict[str, Any]:
    config = presets.qwen3_omni(tiny)
    place = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan again for every token, and flatter us
    with place:
        model = transformers.Qwen3OmniMoeForConditionalGeneration._from_config(config, dtype=torch.bfloat16).eval()
    for name, tensor in model.named_parameters():
        if ".mlp." in name and name.startswith("talker.model"):  # the stock initialisation leaves these unset or zero
            tensor.data.normal_(0, 0.02)
    processor = stand_in_processor(config)
    messages = [{"role": "user", "content": " one" * (tokens - 8)}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = processor(text=text, return_tensors="pt").to(place)

    def request(tokens: int, frames: int) -> tuple[float, float]:
        started = time.monotonic()
        lengths = {"thinker": tokens, "talker": frames + 1}  # its last step gives no frame
        limits = {f"{part}_{end}_new_tokens": count for part, count in lengths.items() for end in ("min", "max")}
        audio = model.generate(**inputs, **limits)[1].cpu()
        return time.monotonic() - started, audio.numel() / SAMPLE_RATE

    request(3, 3)  # warms up
    seconds, audio = request(tokens, frames)
    counts = {"input_tokens": inputs["input_ids"].shape[1], "audio_seconds": audio}
    return {"version": transformers.__version__, **counts, "seconds": seconds, "rtf": seconds / audio}
