"""`omnitriton.plugin` is enough for a real model: the example in sketchbook/, through the real server."""

import ast
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from omnitriton import plugin
from omnitriton.client import OmnitritonError
from omnitriton.launch.server import COMPLETE
from omnitriton.protocol.messages import Audio
from tests.support import servers
from tests.support.chat_models import write_chat_model

PACKAGE = Path(__file__).with_name("sketchbook")
PALETTE = torch.randint(256, (600, 3), generator=torch.Generator().manual_seed(0))
CELL = 8


def install(site):
    """As pip would."""
    shutil.copytree(PACKAGE, site / "sketchbook")
    info = site / "sketchbook-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sketchbook\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[omnitriton.families]\nsketchbook = sketchbook:Sketchbook\n")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("sketchbook"), "llama")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"palette.weight": PALETTE.float()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "sketchbook.json").write_text(json.dumps({"cell": CELL}))
    return folder


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    models = tmp_path_factory.mktemp("models")
    install(site)
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([servers.OMNITRITON, "build", checkpoint, "-o", models], check=True, env=environment)
    for model in models.glob("*/1/model.py"):  # the Python backend ignores PYTHONPATH, and imports from here
        install(model.parent)
    with servers.triton(models, flags=[COMPLETE]) as running:
        yield running
        running.wait_until_idle()


def greedy(checkpoint, prompt, count):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    written = model.generate(torch.tensor([prompt]), min_new_tokens=count, max_new_tokens=count, do_sample=False)
    return written[0, len(prompt) :]


def test_one_checkpoint_fills_both_kinds_of_stage(server):
    status = server.client.status()
    assert (status["family"], status["drawing"]["family"]) == ("sketchbook", "sketchbook")
    assert status["fronts"] == ["chat", "image"]


def test_it_chats_as_transformers_does(server, checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], add_generation_prompt=True)
    expected = tokenizer.decode(greedy(checkpoint, prompt["input_ids"], 12), skip_special_tokens=True)
    assert server.client.chat("Hello", min_tokens=12, max_tokens=12).result().text == expected
    assert server.client.status()["stages"]["thinker"]["steps"] >= 12


def test_its_picture_is_the_decoders_tokens(server, checkpoint):
    tokens = greedy(checkpoint, transformers.AutoTokenizer.from_pretrained(checkpoint).encode("A red fox"), 15)
    [file] = server.client.draw("A red fox", width=5 * CELL, height=3 * CELL).result().images
    pixels = np.asarray(Image.open(io.BytesIO(file)))
    assert len(set(tokens.tolist())) > 3
    assert pixels.shape == (3 * CELL, 5 * CELL, 3)
    assert np.array_equal(pixels[::CELL, ::CELL], PALETTE[tokens].view(3, 5, 3))
    size = {"width": 5 * CELL, "height": 3 * CELL}
    assert server.client.chat("A red fox", modalities=["image"], image_parameters=size).result().images == [file]


@pytest.mark.parametrize(
    ("call", "options", "complaint"),
    [
        ("draw", {"width": 30, "height": 32}, "must be a multiple of 8"),
        ("draw", {"guidance_scale": 5}, "has no meaning for this model"),
        ("film", {}, "makes no video: call image"),
        ("speak", {}, "cannot speak"),
    ],
)
def test_what_it_cannot_do_is_refused(server, call, options, complaint):
    with pytest.raises(OmnitritonError, match=complaint):
        getattr(server.client, call)("A red fox", **options).result()


def test_the_example_uses_only_public_names():
    nodes = [node for file in PACKAGE.glob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    ours = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) and "omnitriton" in ast.dump(node)]
    assert {node.module for node in ours} == {"omnitriton.plugin"}
    assert {alias.name for node in ours for alias in node.names} <= set(plugin.__all__)
    assert all(getattr(plugin, name).__name__ == name for name in plugin.__all__)


def test_declaring_a_family_loads_no_torch():
    code = "import sys, sketchbook, omnitriton.families.registry; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=PACKAGE.parent)


@pytest.mark.parametrize("rate", [16_000, 44_100])
def test_callers_get_24_khz_whatever_a_familys_rate(rate):
    sent = []
    output = plugin.Output(plugin.Port("talker", lambda _, body: sent.append(body), id, id), 1, rate)
    for piece in np.array_split(8000 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate), 7):
        output.send(piece.astype(np.int16).tobytes())
    output.finish()
    heard = np.frombuffer(b"".join(body.pcm for body in sent if isinstance(body, Audio)), np.int16)
    assert (len(heard), np.abs(np.fft.rfft(heard)).argmax()) == (24_000, 440)
