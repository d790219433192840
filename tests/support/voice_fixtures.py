"""Tiny checkpoints of the families in `voice_presets`, their servers, and their references' outputs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import servers
from tools.checkpoints import tiny_mimo_audio, tiny_ming_flash, tiny_voices, voice_presets

RECORDED = servers.ROOT / "tests/recorded/voices"
PACKAGES = Path(sys.prefix, "voices")


@pytest.fixture(scope="session")
def tiny_voice(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny voices")
    return {kind: tiny_voices.write(folder / kind, kind) for kind in voice_presets.PRESETS}


@pytest.fixture(scope="session")
def makers(tiny_voice):
    """By a name such as "ming plain audio" an array, and by a kind its account of the published tensors."""
    assert (PACKAGES / "voxcpm").is_dir(), "`make test` installs the references"
    folder = tiny_voice["voxcpm"].parent
    paths = PACKAGES, servers.ROOT / "tests/support/stand_ins", servers.ROOT
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    subprocess.run([sys.executable, "-m", "tests.support.voice_makers", folder], env=environment, check=True)
    found = {}
    for source in (folder, RECORDED):
        found |= dict(np.load(source / "makers.npz")) | json.loads((source / "makers.json").read_text())
    return found


def served(kind, tiny_voice, folder):
    return servers.built(
        folder / "models", tiny_voice[kind], data_dir=folder / "data", ref_audio_silence=0, max_num_seqs=8
    )


@pytest.fixture(scope="session")
def tiny_mimo(tmp_path_factory):
    return tiny_mimo_audio.write(tmp_path_factory.mktemp("tiny mimo"))


@pytest.fixture(scope="session")
def mimo(tiny_mimo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mimo")
    with servers.built(folder / "models", tiny_mimo, data_dir=folder / "data", max_num_seqs=8) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_ming(tmp_path_factory):
    return tiny_ming_flash.write(tmp_path_factory.mktemp("tiny ming"))


@pytest.fixture(scope="session")
def ming_flash(tiny_ming, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ming")
    settings = {"data_dir": folder / "data", "ref_audio_silence": 0, "max_num_seqs": 8}
    with servers.built(folder / "models", tiny_ming, "--tensor-parallel-size", "2", **settings) as running:
        yield running


def _server_fixture(kind):
    @pytest.fixture(scope="session", name=kind)
    def server(tiny_voice, tmp_path_factory):
        with served(kind, tiny_voice, tmp_path_factory.mktemp(kind)) as running:
            yield running

    return server


voxcpm2, ming, omnivoice, fish, voxtral = map(_server_fixture, ("voxcpm2", "ming", "omnivoice", "fish", "voxtral"))
