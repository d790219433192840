"""`make bench`: the GPU figures in the docs, from random weights at the published shapes and no network.

python -m tools.bench [CASE ...]
"""

import pkgutil
import sys
import tempfile
from pathlib import Path

from tools.serving import apart

# Each is given an empty folder. They are imported when chosen, since every client process imports this module again.
CASES = {
    "qwen3-tts": "bench_speech:tts",
    "qwen3-tts-checks": "bench_speech:tts_checks",
    "qwen3-omni": "bench_speech:omni",
    "qwen3-omni-checks": "bench_speech:omni_checks",
    "qwen3-omni-transformers": "bench_speech:omni_baseline",
    "qwen-image": "bench_images:qwen_image",
    "glm-image": "bench_images:glm_image",
    "hunyuan-image-layers": "bench_hunyuan:layers",
    "qwen2.5-omni": "bench_voices:qwen2_5_omni",
    "cosyvoice3": "bench_voices:cosyvoice3",
    "flow-checks": "bench_voices:checks",
}


def main(names: list[str]) -> None:
    import torch

    if unknown := set(names) - set(CASES):
        raise SystemExit(f"there is no case {unknown.pop()}; choose from {', '.join(CASES)}")
    if not torch.cuda.is_available():
        raise SystemExit("make bench needs a GPU with 80 GB; `omnitriton bench` measures any running server")
    print(f"{apart(torch.cuda.get_device_name)}, torch {torch.__version__}, random bf16 weights", flush=True)
    for name in names or CASES:
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            pkgutil.resolve_name(f"tools.{CASES[name]}")(Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
