"""Servers are slow to start, so tests share these."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports the kernel language

from tests.support import qwen_tts, servers
from tests.support.chat_models import write_chat_model
from tests.support.reference import Reference
from tools.checkpoints import tiny_omni

pytest_plugins = [
    "tests.support.drawing_fixtures",
    "tests.support.flow_fixtures",
    "tests.support.gateway_fixtures",
    "tests.support.shared_servers",
    "tests.support.voice_fixtures",
]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_omni.write(tmp_path_factory.mktemp("tiny omni"))


@pytest.fixture(scope="session")
def reference(tiny):
    return Reference(tiny)


@pytest.fixture(scope="session")
def omni(tiny, tmp_path_factory):
    """The tiny Qwen3-Omni, in a repository that `omnitriton build` wrote."""
    with servers.built(tmp_path_factory.mktemp("models"), tiny, max_model_len=4096) as running:
        yield running


@pytest.fixture(scope="session")
def tts_checkpoints(tmp_path_factory):
    """A tiny Qwen3-TTS of each kind, written by the makers' package."""
    folder = tmp_path_factory.mktemp("tiny tts")
    qwen_tts.run("write", folder)
    return {kind.name: kind for kind in folder.iterdir()}


@pytest.fixture(scope="session")
def cloning(tts_checkpoints, tmp_path_factory):
    """A cascade of a tiny chat model and the tiny Qwen3-TTS Base, with a deploy file and a data folder."""
    folder = tmp_path_factory.mktemp("cloning")
    (folder / "deploy.yaml").write_text("voice_aliases:\n  alloy: Aunt Ada\n  nova: nobody\n")
    arguments = [write_chat_model(folder / "chat", "llama"), tts_checkpoints["base"], "--data-dir", folder / "data"]
    arguments += ["--deploy-config", folder / "deploy.yaml"]
    with servers.built(folder / "models", *arguments, transcriber="openai/whisper-tiny") as running:
        running.voice_folder = folder / "data/voices"
        yield running


@pytest.fixture(scope="session")
def cascade():
    """The repository as it is committed, with trained weights."""
    with servers.triton(servers.ROOT / "model_repository") as running:
        yield running
