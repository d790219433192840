"""Tiny image and video checkpoints, each written when it is first asked for, and servers on some of them."""

from functools import cache, partial

import pytest

from omnitriton.protocol.lazy import lazy
from tests.support import servers

tiny_diffusers = lazy("tools.checkpoints.tiny_diffusers")  # it imports diffusers, which one lane never needs
WRITERS = {
    "bagel": lazy("tools.checkpoints.tiny_bagel:write"),
    "dreamid": lazy("tools.checkpoints.tiny_dreamid:write"),
    "mammoth": lazy("tools.checkpoints.tiny_mammoth:write"),
    "mammoth_dev": partial(lazy("tools.checkpoints.tiny_mammoth:write"), dev=True),
}


@pytest.fixture(scope="session")
def tiny_drawing(tmp_path_factory):
    @cache
    def written(name):
        folder = tmp_path_factory.mktemp(name)
        return WRITERS[name](folder) if name in WRITERS else tiny_diffusers.write(folder, name)

    return written


@pytest.fixture(scope="session")
def bagel(tiny_drawing, tmp_path_factory):
    with servers.built(tmp_path_factory.mktemp("models"), tiny_drawing("bagel")) as running:
        yield running


@pytest.fixture(scope="session")
def mammoth(tiny_drawing, tmp_path_factory):
    with servers.built(tmp_path_factory.mktemp("models"), tiny_drawing("mammoth")) as running:
        yield running


@pytest.fixture(scope="session")
def dreamid(tiny_drawing, tmp_path_factory):
    with servers.built(tmp_path_factory.mktemp("models"), tiny_drawing("dreamid")) as running:
        yield running


@pytest.fixture(scope="session")
def drawing(tiny_drawing, tts_checkpoints, tmp_path_factory):
    """Qwen-Image with the adapter `ink`, beside Qwen3-TTS."""
    folder = tiny_drawing("qwen_image")
    models = tmp_path_factory.mktemp("models")
    with servers.built(
        models, tts_checkpoints["custom_voice"], folder, loras=f"ink={folder}/ink.safetensors"
    ) as running:
        yield running


@pytest.fixture(scope="session")
def filming(tiny_drawing, tmp_path_factory):
    """LTX-2 alone. Its videos have sound, and sides of at least 64."""
    with servers.built(tmp_path_factory.mktemp("models"), tiny_drawing("ltx2")) as running:
        yield running
