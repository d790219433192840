"""The family that docs/families.md gives as its example."""

import os
import re
import subprocess
from contextlib import contextmanager

from omnitriton.launch.server import COMPLETE
from tests.support import servers
from tests.support.servers import ROOT

BLOCKS = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/families.md").read_text(), re.DOTALL))


def install(folder, code):
    """As pip would."""
    (info := folder / "tones-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tones\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(BLOCKS["toml"].replace("project.entry-points.", "").replace('"', ""))
    (folder / "tones.py").write_text(code)


HIGH = 18_000  # hertz, which 24 kHz cannot carry


@contextmanager
def served_at_48_khz(folder):
    """Its voice sounds `HIGH` for each `@`, for a twentieth of a second."""
    code = BLOCKS["python"].replace("24_000", "48_000").replace("parameters.speed", "parameters.speed, 48_000")
    code = code.replace("voices=list(self.pitches),", "voices=list(self.pitches), sample_rate=48_000,")
    code = code.replace("hertz = self.pitch +", f"hertz = {HIGH} +")
    install(folder, code)
    (folder / "config.json").write_text(BLOCKS["json"])
    command = [servers.OMNITRITON, "build", folder, "-o", folder / "models"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(folder)})
    for model in folder.glob("models/*/1/model.py"):  # the Python backend ignores PYTHONPATH, and imports from here
        install(model.parent, code)
    with servers.triton(folder / "models", flags=[COMPLETE]) as running:
        yield running
