"""Refines kernels/plans_h100.json for small batches, where a product's best plan depends on its neighbours.

    python -m tools.tuning.tune_layers [FILE]

Run it after `tools.tuning.tune`. Each of a layer's four products is varied in turn, and whole layers are timed.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from omnitriton.kernels import plans
from omnitriton.kernels.operands import PAGE, Layout
from omnitriton.layers.decoder import Decoder, DecoderVariant
from omnitriton.layers.decoder_config import DecoderConfig
from omnitriton.loading.weights import RandomWeights
from omnitriton.ops.device import Device
from omnitriton.protocol.settings import Settings
from tools.tuning import tune

HEAD = 128
KV_HEADS = 8


class DecoderShape(NamedTuple):
    width: int
    inner: int
    heads: int
    layers: int  # to time
    pages: int  # of history
    rows: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64)

    @property
    def products(self) -> list[tune.Shape]:
        return [
            ((self.heads + 2 * KV_HEADS) * HEAD, self.width, "store"),
            (self.width, self.heads * HEAD, "add"),
            (2 * self.inner, self.width, "swiglu"),
            (self.width, self.inner, "add"),
        ]

    @property
    def config(self) -> DecoderConfig:
        return DecoderConfig(
            hidden_size=self.width,
            intermediate_size=self.inner,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=KV_HEADS,
            head_dim=HEAD,
            rms_norm_eps=1e-6,
            rope_parameters={"rope_theta": 1e6},
        )


DECODERS = (
    DecoderShape(1024, 3072, heads=16, layers=10, pages=1),  # Qwen's code predictor
    DecoderShape(2048, 6144, heads=16, layers=4, pages=5),  # Qwen3-TTS 1.7B's talker
    DecoderShape(2560, 9728, heads=32, layers=4, pages=1, rows=(1, 2)),  # Fish Speech's two decoders
    DecoderShape(3072, 9216, heads=32, layers=4, pages=1, rows=(1, 2, 8)),  # Voxtral's talker, and its flow
)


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
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        tune.compile_all(pool, [case for each in DECODERS for case in tune.product_cases(each.products, each.rows)])
    weights = RandomWeights(Device.open(Settings()))
    with torch.cuda.stream(torch.cuda.Stream()):
        for shape in DECODERS:
            decoder = Decoder(weights, shape.config, DecoderVariant())
            for rows in shape.rows:
                refine(decoder, shape.products, rows, shape.pages)
    tune.save(plans.tuned(), target)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else plans.TUNED_FILE)
