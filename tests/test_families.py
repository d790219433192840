"""Families from other packages, by the example in the docs; and that nothing below the families knows one."""

import ast
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import omnitriton
from omnitriton import families
from omnitriton.errors import SetupError
from omnitriton.messages import Close, Text
from omnitriton.settings import Settings
from support.chains import assert_idle, local_chain, speech
from support.servers import ROOT

BLOCKS = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/families.md").read_text(), re.DOTALL))


def install(folder, code):
    """As pip would."""
    (info := folder / "tones-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tones\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(BLOCKS["toml"].replace("project.entry-points.", "").replace('"', ""))
    (folder / "tones.py").write_text(code)


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "config.json").write_text(BLOCKS["json"])
    yield tmp_path
    sys.modules.pop("tones", None)


def test_the_example_speaks(checkpoint):
    install(checkpoint, BLOCKS["python"])
    chain = local_chain(checkpoint, ["talker", "code2wav"])
    low, high, fast = chain.run(speech("ab"), speech("ab", voice="High"), speech("ab", speed=2))
    pitches = [np.abs(np.fft.rfft(tone)).argmax() * 10 for each in (low, high) for tone in each.audio.reshape(2, -1)]
    assert (pitches, len(fast.audio), low.ended) == ([230, 240, 670, 680], 2400, True)

    stream, live = chain.start(speech("a", live=True))
    chain.settle()
    assert (len(live.audio), live.ended) == (2400, False)
    chain.send(stream, "talker", Text("b")), chain.send(stream, "talker", Close())
    chain.settle()
    assert np.array_equal(live.audio, low.audio)
    with pytest.raises(RuntimeError, match="voice: there is no voice 'bass'; choose from low, high"):
        chain.run(speech("ab", voice="bass"))
    assert_idle(chain)


@pytest.mark.parametrize("config", ['{"model_type": "bert"}', "{}", "", "[]"])
def test_a_checkpoint_of_no_family_lists_the_known_ones(checkpoint, config):
    install(checkpoint, BLOCKS["python"])
    (checkpoint / "config.json").write_text(config)
    with pytest.raises(SetupError, match=r"the supported ones are tones, cosyvoice3, .*qwen3_tts, qwen2_5_omni"):
        families.load(Settings(str(checkpoint)))


@pytest.mark.parametrize("code", ["import no_such_package", "Tones = dict"])
def test_a_broken_package_is_named_and_stops_no_other_family(checkpoint, caplog, code):
    install(checkpoint, code)
    (checkpoint / "config.json").write_text('{"model_type": "qwen2_5_omni"}')
    assert families.load(Settings(str(checkpoint))).capabilities.family == "qwen2_5_omni"
    assert "the family tones (tones:Tones) cannot be loaded" in caplog.text


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)


@pytest.mark.parametrize("part", ["engine", "layers", "kernels", "backends", "gateway"])
def test_no_family_is_imported_by(part):
    """The backends may ask the registries, which pick by checkpoint."""
    folders = {path.parent.name for path in Path(families.__file__).parent.glob("*/__init__.py")} - {"drawing"}
    named = tuple(f"omnitriton.families.{name}" for name in folders)
    assert {family.__module__ for family in families.FAMILIES} < set(named)
    found = {name for path in (Path(omnitriton.__file__).parent / part).rglob("*.py") for name in imports(path)}
    assert any(name.startswith("omnitriton.") for name in found)
    assert not [name for name in found if name.startswith(named if part == "backends" else "omnitriton.families")]
