"""The families with flow-matching decoders."""

import pytest
import torch

from omnitriton.ops.device import Device
from omnitriton.ops.plain import PlainOps
from tests.support import servers
from tools.checkpoints import tiny_cosyvoice3, tiny_qwen2_5_omni


@pytest.fixture(scope="session")
def tiny_qwen25(tmp_path_factory):
    return tiny_qwen2_5_omni.write(tmp_path_factory.mktemp("tiny qwen2.5"))


@pytest.fixture(scope="session")
def qwen25(tiny_qwen25, tmp_path_factory):
    with servers.built(tmp_path_factory.mktemp("models"), tiny_qwen25, max_model_len=4096) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_cosy(tmp_path_factory):
    return tiny_cosyvoice3.write(tmp_path_factory.mktemp("tiny cosyvoice3"))


@pytest.fixture(scope="session")
def cosy(tiny_cosy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cosy")
    settings = {"data_dir": folder / "data", "voice_aliases": "alloy=Aunt Ada,nova=nobody"}
    with servers.built(folder / "models", tiny_cosy, **settings) as running:
        running.voice_folder = folder / "data/voices"
        yield running


class _Replaying(Device):
    def capture(self, work, *_):
        return work


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Later chains launch each step before the last is read, and pad their windows to the sizes that have graphs."""
    monkeypatch.setattr(
        Device, "open", lambda *_: _Replaying(torch.device("cpu"), torch.float32, PlainOps(), True, True)
    )
