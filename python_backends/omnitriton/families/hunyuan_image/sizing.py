"""The bytes of weights that rank 0 of each stage holds, from the config alone."""

from collections.abc import Callable

from omnitriton.engine.memory import Need
from omnitriton.families.hunyuan_image.backbone import VARIANT, load_table
from omnitriton.families.hunyuan_image.config import Config
from omnitriton.families.hunyuan_image.patches import PatchesIn, PatchesOut
from omnitriton.families.hunyuan_image.pictures import Eyes
from omnitriton.families.hunyuan_image.vae import VaeDecoder
from omnitriton.layers.decoder import Decoder
from omnitriton.layers.device import Device
from omnitriton.layers.weights import Inventory, Weights


def weight_needs(config: Config, device: Device, sees: bool) -> dict[str, Need]:
    def size(load: Callable[[Weights, Config], object]) -> int:
        load(inventory := Inventory(device.dtype), config)
        return inventory.size

    decoder, table = Decoder(share := Inventory(device.dtype, device.split), config, VARIANT), size(load_table)
    return {
        "ar": Need(share.size + 2 * table + (size(Eyes) if sees else 0), decoder.bytes_per_position),
        "dit": Need(share.size + table + size(PatchesIn) + size(PatchesOut)),
        "vae": Need(size(lambda weights, _: VaeDecoder(weights, config.vae))),
    }
