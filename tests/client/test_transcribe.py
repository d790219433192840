"""`omnitriton transcribe`."""

import json
from pathlib import Path

import numpy as np
import pysubs2
import pytest
from typer.testing import CliRunner

from omnitriton.cli import app
from tests.support import files
from tests.support.gateway_fixtures import SENTENCES, plain_words


@pytest.fixture
def run(cascade, sentences, tmp_path, monkeypatch):
    """Runs it in a folder that holds talk.wav, quiet.wav and junk.mp3."""
    monkeypatch.chdir(tmp_path)
    Path("talk.wav").write_bytes(files.wav(sentences[1], 24_000))
    Path("quiet.wav").write_bytes(files.wav(np.zeros(16_000, np.int16)))
    Path("junk.mp3").write_bytes(b"\xffjunk")
    return lambda line: CliRunner().invoke(app, ["transcribe", *line.split(), "--url", cascade.url])


def test_the_extension_chooses_the_format(run):
    assert run("talk.wav -o out.VTT").exit_code == 0
    cues = pysubs2.load("out.VTT")
    assert (cues.format, plain_words(cues[0].plaintext)) == ("vtt", plain_words(SENTENCES[1]))


def test_standard_output_holds_only_the_result(run):
    assert run("quiet.wav").stdout == "\n"
    talk, quiet = map(json.loads, run("talk.wav quiet.wav --format json").stdout.splitlines())
    assert (talk["file"], talk["language"], talk["segments"][0]["words"][1]["word"]) == ("talk.wav", "en", " older")
    assert (quiet["text"], quiet["duration"]) == ("", 1)


def test_a_bad_file_loses_neither_the_others_nor_its_old_output(run):
    Path("out").mkdir()
    Path("out/junk.srt").write_text("old")
    Path("quiet.flac").write_bytes(files.recording(np.zeros(16_000, np.float32), 16_000, "flac", 16_000, 1))
    result = run("junk.mp3 missing.wav quiet.wav quiet.flac talk.wav -o out -f srt")
    assert (result.exit_code, "junk.mp3: " in result.stderr, "missing.wav: " in result.stderr) == (1, True, True)
    written = {path.name: path.read_text() for path in Path("out").iterdir()}
    assert "chocolate" in written.pop("talk.srt")
    assert written == {"junk.srt": "old", "quiet.wav.srt": "", "quiet.flac.srt": ""}


@pytest.mark.parametrize(
    "line",
    [
        "talk.wav -o talk.wav -f srt",
        "talk.wav -o link.srt",
        "talk.wav -o out.doc",
        "talk.wav -o nowhere/out.srt",
        "talk.wav quiet.wav -o out.srt",
        "talk.wav quiet.wav -f srt",
        "talk.wav other/talk.wav -o .",
    ],
)
def test_a_bad_output_is_refused_before_any_work(run, line):
    Path("link.srt").symlink_to("talk.wav")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert run(line).exit_code == 2
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
