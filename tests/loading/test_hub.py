"""What is asked of the hub, and what is said when it fails."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest
from typer.testing import CliRunner

from omnitriton import cli
from omnitriton.families.piper.voices import find_voice
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.errors import SetupError


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It has a Whisper under every name, and notes what it is asked for."""
    asked = SimpleNamespace(versions=set(), patterns=set())
    (tmp_path / "config.json").write_text('{"model_type": "whisper"}')
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "voice.json").write_text(json.dumps({}))

    def snapshot(repository, revision, allow_patterns, ignore_patterns):
        asked.versions.add((repository, revision))
        asked.patterns.update(allow_patterns)
        return tmp_path

    def file(repository, name, revision):
        asked.versions.add((name.rpartition("/")[2], revision))
        return tmp_path / "voice"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", file)
    return asked


@pytest.mark.parametrize("revision", ["v2", "refs/pr/3", None])
def test_download_fetches_the_weights_of_a_revision_and_build_does_not(hub, tmp_path, revision):
    name = f"org/ears@{revision}" if revision else "org/ears"
    assert CliRunner().invoke(cli.app, ["build", name, "-o", str(tmp_path / "models")]).exit_code == 0
    assert f'"{name}"' in (tmp_path / "models/encoder/config.pbtxt").read_text()
    assert "model.safetensors" not in hub.patterns
    assert CliRunner().invoke(cli.app, ["download", name]).exit_code == 0
    assert "model.safetensors" in hub.patterns
    assert hub.versions == {("org/ears", revision)}


def test_a_piper_voice_takes_a_revision(hub):
    assert find_voice("en_US-amy-low@v1.0.0").name == "amy"
    assert hub.versions == {("en_US-amy-low.onnx", "v1.0.0"), ("en_US-amy-low.onnx.json", "v1.0.0")}


def test_an_at_sign_in_a_folders_name_is_no_revision(hub, tmp_path):
    (folder := tmp_path / "me@work").mkdir()
    assert (Checkpoint(str(folder)).folder, hub.versions) == (folder, set())


def test_the_hubs_whole_error_is_shown_with_its_cause(monkeypatch):
    def refuse(*_, **__):
        raise OSError("401 Client Error.\n\nThis repository is gated.\nPlease log in.") from TimeoutError()

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(SetupError, match=r"Error\. This repository is gated\. Please log in\. \(TimeoutError\)$"):
        Checkpoint("org/gated")
