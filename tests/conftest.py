"""Servers are slow to start, so all tests share these two."""

import os
import subprocess

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports the kernel language

from support import servers
from support.reference import Reference
from tools import tiny_omni


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_omni.write(tmp_path_factory.mktemp("tiny omni"))


@pytest.fixture(scope="session")
def reference(tiny):
    return Reference(tiny)


@pytest.fixture(scope="session")
def omni(tiny, tmp_path_factory):
    """The tiny Qwen3-Omni, in a repository that `omnitriton build` wrote."""
    models = tmp_path_factory.mktemp("models")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMNITRITON_MAX_MODEL_LEN", "4096")
        subprocess.run([servers.OMNITRITON, "build", tiny, "-o", models], check=True)
    with servers.triton(models) as running:
        yield running


@pytest.fixture(scope="session")
def cascade():
    """The repository as it is committed, with trained weights."""
    with servers.triton(servers.ROOT / "model_repository") as running:
        yield running
