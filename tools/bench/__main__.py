"""`make bench`: the GPU figures in the docs, from random weights at the published shapes and no network.

python -m tools.bench [CASE ...]
"""

import sys
import tempfile
from pathlib import Path

import torch

from omnitriton.protocol.lazy import lazy
from tools.bench.serving import apart

# Each is given an empty folder. Only the chosen ones are imported.
CASES = {
    "headline": "headline:table",
    "qwen3-tts": "speech:tts",
    "qwen3-tts-checks": "speech:tts_checks",
    "qwen3-tts-cloning": "media:cloning",
    "qwen3-omni": "speech:omni",
    "qwen3-omni-media": "media:omni",
    "qwen3-omni-checks": "speech:omni_checks",
    "qwen3-omni-transformers": "speech:omni_baseline",
    "cascade": "media:cascade",
    "structured-output": "structured_output:cost",
    "encoder-checks": "check_encoders:check",
    "qwen-image": "images:qwen_image",
    "glm-image": "images:glm_image",
    "bagel": "bagel:pictures",
    "bagel-checks": "bagel:checks",
    "mimo-audio": "mimo_audio:speak",
    "mimo-audio-checks": "mimo_audio:checks",
    "mammoth": "mammoth:pictures",
    "mammoth-checks": "mammoth:checks",
    "ming-flash-layers": "ming_flash:layers",
    "ming-flash-checks": "ming_flash:checks",
    "dreamid": "dreamid:videos",
    "dreamid-checks": "dreamid:checks",
    "wan": "video:wan",
    "hunyuan-image-layers": "hunyuan_image:layers",
    "qwen2.5-omni": "flow_voices:qwen2_5_omni",
    "cosyvoice3": "flow_voices:cosyvoice3",
    "flow-checks": "flow_voices:checks",
    **{name: f"voices:{name}" for name in ("voxcpm2", "ming", "ming_moe", "omnivoice", "fish", "voxtral")},
    "voice-checks": "check_voices:checks",
    "small-cards": "small_cards:speech_models",
    "small-cards-image": "small_cards:qwen_image",
}


def main(names: list[str]) -> None:

    if unknown := set(names) - set(CASES):
        raise SystemExit(f"there is no case {unknown.pop()}; choose from {', '.join(CASES)}")
    if not torch.cuda.is_available():
        raise SystemExit("make bench needs a GPU with 80 GB; `omnitriton bench` measures any running server")
    print(f"{apart(torch.cuda.get_device_name)}, torch {torch.__version__}, random bf16 weights", flush=True)
    for name in names or CASES:
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            lazy(f"tools.bench.{CASES[name]}")(Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
