"""`omnitriton bench` and the rows of `make bench`: their media, their loads, and both ways to a server."""

import asyncio
import io
import json
import random
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from PIL import Image
from typer.testing import CliRunner

from omnitriton.bench import load, recordings, summary
from omnitriton.bench.request import Request
from omnitriton.bench.target import Target, connect
from omnitriton.bench.workload import Seconds, Size, Workload
from omnitriton.cli import app
from omnitriton.sdk import wire
from tests.support.servers import OMNITRITON, system_prompt_tokens
from tools.bench import media_rows

BRIEF = Workload(requests=1, tokens=2, frames=2, audio=Seconds(1, 1))


def tokens_in(url, request):
    async def call():
        async with connect(Target(url)) as caller:
            return [arrival.tokens async for arrival in caller(request)][-1][0]

    return asyncio.run(call())


def test_an_open_loop_gives_a_row_for_each_rate_and_a_plot(omni, tmp_path):
    flags = ["--task", "speech", "--rate", 5, "--rate", 20, "--requests", 3, "--frames", 2, "--json"]
    rows = json.loads(omni.command("bench", *flags, "--plot", tmp_path / "rates.png", check=True).stdout)
    assert [(row["rate"], row["requests"], row["failed"]) for row in rows] == [(5, 3, 0), (20, 3, 0)]
    assert len(Image.open(tmp_path / "rates.png").getcolors(1 << 20)) > 10


@pytest.mark.parametrize("task", ["speech", "chat"])
def test_the_gateway_carries_the_forced_lengths(omni_api, task):
    flags = ["--task", task, "--requests", "1", "--frames", "3", "--tokens", "4", "--json"]
    done = subprocess.run([OMNITRITON, "bench", "--url", omni_api.url, *flags], capture_output=True, check=True)
    [row] = json.loads(done.stdout)
    assert row["seconds"] / row["rtf"] == pytest.approx((3 * 1920 - 555) / 24_000)
    assert row["output_tokens"] == (4 if task == "chat" else 0)


def test_recordings_pause_every_few_seconds_and_never_repeat_themselves():
    workload = Workload(audio=Seconds(60, 60))
    files = [workload.request(random.Random(seed)).audio for seed in range(2)]
    described = soundfile.info(io.BytesIO(files[0]))
    assert (described.samplerate, described.channels, described.subtype, described.duration) == (16000, 1, "PCM_16", 60)
    seconds = np.concatenate([soundfile.read(io.BytesIO(file))[0] for file in files]).reshape(120, -1)
    assert len(np.unique(seconds, axis=0)) == 120
    quiet = np.abs(seconds.reshape(24, 50, -1)).max(axis=2) < 0.002  # each tenth of each five seconds
    assert quiet.any(axis=1).all()
    assert quiet.mean() < 0.2


def test_photos_differ_and_are_as_large_as_a_cameras():
    files = [Workload(image=Size(1024, 768)).request(random.Random(seed)).image for seed in range(2)]
    first, second = (Image.open(io.BytesIO(file)) for file in files)
    assert (first.format, first.size) == ("JPEG", (1024, 768))
    assert len(files[0]) == pytest.approx(200_000, rel=0.2)
    assert first.tobytes() != second.tobytes()


def test_a_spoken_question_about_a_picture_is_the_same_prompt_whichever_way_it_goes(omni, omni_api):
    request = replace(BRIEF, image=Size(768, 576), detail="low", words=3).request(random.Random(0))
    direct = tokens_in(omni.url, request)
    assert direct == tokens_in(omni.url, replace(request, history=[])) == tokens_in(omni_api.url, request)
    assert direct > tokens_in(omni.url, replace(request, image=None))
    assert direct > tokens_in(omni.url, replace(request, audio=None))
    assert direct < tokens_in(omni.url, replace(request, detail=None))


def test_detail_is_sent_only_when_it_is_asked_for():
    for detail, keys in ((None, {"url"}), ("high", {"url", "detail"})):
        [message] = Workload(image=Size(8, 8), detail=detail).request(random.Random(0)).messages
        assert message["content"][0]["image_url"].keys() == keys


def test_each_turn_carries_the_whole_conversation(omni):
    workload = replace(BRIEF, turns=3)
    turns = load.run(Target(omni.url), workload)
    prompts = [turn.tokens[0] for turn in turns]
    assert min(np.diff(prompts)) > prompts[0] - system_prompt_tokens(omni)  # a reply, and a question like the first
    row = summary.summarise(workload, turns)
    assert (row["first_turn_ms"], row["last_turn_ms"]) == (1e3 * turns[0].first_audio, 1e3 * turns[2].first_audio)


def test_a_row_that_fails_stops_no_other_and_a_heavy_client_is_reported_apart(omni, capsys):
    rows = {
        "too long": media_rows.Row(replace(BRIEF, words=5000)),
        "left out": media_rows.Row(BRIEF),
        "beside": media_rows.Row(replace(BRIEF, streams=2), heavy=replace(BRIEF, audio=None, words=92)),
    }
    failed, beside = media_rows.measure(Target(omni.url), rows, ["too long", "beside"]).values()
    assert next(iter(failed["errors"])) in capsys.readouterr().out
    assert (beside["requests"], beside["errors"]) == (2, {})
    assert beside["heavy"]["input_tokens"] == 100 + system_prompt_tokens(omni)


def test_transcription_is_timed_against_the_length_of_its_recordings(cloning):
    flags = ["--task", "transcribe", "--audio", 2, "--tokens", 3, "--requests", 1, "--json"]
    [row] = json.loads(cloning.command("bench", *flags, check=True).stdout)
    assert row["output_tokens"] == 3
    assert row["times_real_time"] == pytest.approx(2 * row["requests_per_second"])
    assert row["latency_ms"] == pytest.approx(1e3 / row["requests_per_second"])


def test_a_recording_to_transcribe_arrives_whole_through_the_gateway(cloning, cloning_api):
    request = Request("transcribe", {}, audio=recordings.wav(np.zeros(32_000, np.int16), 16_000))
    assert tokens_in(cloning_api.url, request) == tokens_in(cloning.url, request) > 0


def test_each_request_brings_a_clip_that_is_new_to_the_server(cloning):
    before = cloning.client.status()["stages"]["talker"]["clips_encoded"]
    cloning.command("bench", "--task", "speech", "--ref-audio", "1-2", "--requests", 2, "--frames", 2, check=True)
    assert cloning.client.status()["stages"]["talker"]["clips_encoded"] == before + 2


@pytest.mark.parametrize("size", [0, 123, 124, 16_380, 3_000_000])
def test_the_sdk_serialises_a_request_as_protobuf_does(size):
    inputs = {"audio": bytes(size), "text_input": "né", "image": [b"a", b"bc"], "video": None, "mask": []}
    assert wire.serialised_request("chat", inputs) == wire.request("chat", inputs).SerializeToString()


@pytest.mark.parametrize("value", ["né", "\ud800", np.float64(0.5), (1, {2: None})])
def test_the_sdk_writes_whatever_the_standard_library_does_as_json(value):
    assert json.loads(wire.to_json([value])) == json.loads(json.dumps([value]))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--streams", "2", "--rate", "2"], "not both"),
        (["--plot", "a.txt"], "--plot takes"),
        (["--audio", "8-3"], "--audio takes"),
        (["--image", "large"], "--image takes"),
        (["--detail", "high"], "--detail needs"),
        (["--ref-audio", "4"], "--ref-audio needs"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_any_load(flags, named):
    result = CliRunner().invoke(app, ["bench", *flags])
    assert result.exit_code == 2
    assert named in result.output
