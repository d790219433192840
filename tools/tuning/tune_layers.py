"""Refines kernels/plans_h100.json for small batches, where a product's best plan depends on its neighbours.

    python -m tools.tuning.tune_layers [FILE]

Run it after `tools.tuning.tune`. Each of a layer's four products is varied in turn, and whole layers are timed.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch

from omnitriton.kernels import plans
from omnitriton.kernels.operands import PAGE, Layout
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.loading.weights import RandomWeights
from omnitriton.ops.device import Device
from omnitriton.protocol.settings import Settings
from tools.tuning import tune

# Width, inner width, layers to time and pages of history: the code predictor, and Qwen3-TTS 1.7B's talker.
DECODERS = ((1024, 3072, 10, 1), (2048, 6144, 4, 5))
ROWS = (1, 2, 4, 8, 16, 32, 64)
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}


def shapes(width: int, inner: int) -> list[tune.Shape]:
    return [(4096, width, "store"), (width, 2048, "add"), (2 * inner, width, "swiglu"), (width, inner, "add")]


def refine(decoder: Decoder, products: list[tune.Shape], rows: int, pages: int) -> None:
    device = decoder.device
    table = plans.tuned()
    index = pages * PAGE - PAGE // 2
    row = torch.arange(rows, dtype=torch.int32, device=device.place)
    tiles = torch.stack([row, torch.ones_like(row), torch.full_like(row, index), row * pages], 1)
    every_page = torch.arange(rows * pages, dtype=torch.int32, device=device.place)
    layout = Layout(row * pages * PAGE + index, tiles, every_page, 1, one_page=pages == 1)
    cache = [layer.zero_() for layer in decoder.new_cache(rows * pages * PAGE)]
    x = tune.random(rows, decoder.width)
    rope = decoder.rotary(torch.zeros(rows, 3, device=device.place))

    def timed(key: str, plan: plans.Plan) -> float:
        table[key] = plan
        decoder.run_layer(1, x, rope, cache, layout, decoder.run_layer(0, x, rope, cache, layout))  # compiles
        return tune.replay_microseconds(lambda: decoder(x, rope, cache, layout)) / len(decoder.layers)

    history = []
    for shape in products * 2:
        key = plans.key(rows, *shape)
        times = {plan: timed(key, plan) for plan in dict.fromkeys([table[key], *tune.candidates(rows, *shape)])}
        table[key] = min(times, key=times.__getitem__)
        history += [next(iter(times.values())), times[table[key]]]
    print(f"width {decoder.width}, {rows} rows: from {history[0]:.1f} to {history[-1]:.1f} us a layer", flush=True)


def main(target: Path) -> None:
    every_shape = [shape for width, inner, *_ in DECODERS for shape in shapes(width, inner)]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        tune.compile_all(pool, tune.product_cases(every_shape, ROWS))
    weights = RandomWeights(Device.open(Settings()))
    with torch.cuda.stream(torch.cuda.Stream()):
        for width, inner, layers, pages in DECODERS:
            sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
            rest = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_parameters": {"rope_theta": 1e6}}
            decoder = Decoder(weights, SimpleNamespace(**sizes, **HEADS, **rest), DecoderVariant())
            for rows in ROWS:
                refine(decoder, shapes(width, inner), rows, pages)
    tune.save(plans.tuned(), target)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else plans.TUNED_FILE)
