"""The makers' Qwen3-TTS package, in a process of its own, since it needs an older transformers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.support.servers import ROOT

PACKAGES = Path(sys.prefix, "qwen-tts")


def run(*arguments):
    assert (PACKAGES / "qwen_tts").is_dir(), "`make test` installs the reference"
    environment = os.environ | {"PYTHONPATH": f"{PACKAGES}{os.pathsep}{ROOT}"}
    subprocess.run([sys.executable, "-m", "tools.checkpoints.tiny_tts", *arguments], env=environment, check=True)


def expected(folder, cases):
    """For each case, the makers' greedy codes and samples, and the speaker embedding of its clip."""
    (folder / "cases.json").write_text(json.dumps(cases, default=str))
    run("speak", folder)
    return {name: dict(np.load(folder / f"{name}.npz")) for name in cases}
