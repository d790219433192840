"""Starting, stopping and building: `serve`, `build` and the `tritonserver` command."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tritonclient.grpc

from omnitriton.client import OmnitritonError
from omnitriton.launch.server import COMPLETE, free_port, listen
from tests.support import files, servers
from tests.support.launches import memory_capped, metric
from tests.support.reference import assert_same_audio
from tests.support.servers import OMNITRITON, wait_for

REPLICAS = """
model: shape
limits: {max_waiting_streams: 1}
stages: [{stage_id: talker, num_replicas: %d, max_num_seqs: 1}, {stage_id: code2wav}]
"""


def omnitriton(*arguments):
    return subprocess.run([OMNITRITON, *map(str, arguments)], capture_output=True, text=True, timeout=400)


@pytest.mark.slow
def test_a_prefixed_build_with_replicas_joins_a_repository_and_spreads_its_streams(tiny, tmp_path):
    (shape := tmp_path / "shape").mkdir()
    shutil.copy(tiny / "config.json", shape)
    deploy = tmp_path / "deploy.yaml"
    theirs = (models := tmp_path / "models") / "chat"
    (theirs / "1").mkdir(parents=True)
    (theirs / "1/model.py").write_text("theirs")
    assert "chat is in the way" in omnitriton("build", tiny, "-o", models).stderr
    assert [*models.iterdir()] == [theirs]
    for copies in (3, 2):
        deploy.write_text(REPLICAS % copies)
        assert (
            omnitriton("build", deploy, "-o", models, "--prefix", "chat_v2.", "--load-format", "dummy").returncode == 0
        )
    assert (theirs / "1/model.py").read_text() == "theirs"
    assert not [*models.glob("*_3")]
    shutil.rmtree(theirs)
    with servers.triton(models, "chat_v2.", [COMPLETE]) as server:

        def streams(*stages):
            return [server.client.status()["stages"][stage]["streams"] for stage in stages]

        calls = []
        playing = []
        for _ in range(2):
            calls.append(server.client.speak("go on", talker={"ignore_eos": True}))
            playing.append(iter(calls[-1]))
            assert len(next(playing[-1]).audio)
        assert streams("talker", "talker_2", "code2wav") == [1, 1, 2]
        calls.append(server.client.speak("the talkers are full"))
        wait_for(lambda: sum(streams("talker", "talker_2")) == 3)
        with (
            memory_capped(server),
            pytest.raises(OmnitritonError, match=r"busy with 1 streams waiting \(max_waiting_streams\)"),
        ):
            server.client.speak("and so is the queue").result()
        for call in calls:
            call.cancel()
        server.wait_until_idle()


def test_a_busy_port_or_a_missing_model_is_one_line(tmp_path):
    with listen("127.0.0.1", port := free_port()):
        busy = omnitriton("serve", "--port", port).stderr
    missing = omnitriton("serve", tmp_path / "nothing", "--port", port).stderr
    assert busy.startswith(f"omnitriton: cannot listen on 127.0.0.1, port {port}")
    assert missing.startswith(f"omnitriton: {tmp_path / 'nothing'} is not on this machine")
    assert busy.count("\n") == missing.count("\n") == 1


@pytest.mark.slow
def test_a_stage_that_cannot_load_is_one_line(tiny, tmp_path):
    config = json.loads((tiny / "config.json").read_text())
    config["thinker_config"]["text_config"]["vocab_size"] = 1 << 32
    (tmp_path / "config.json").write_text(json.dumps(config | {"enable_audio_output": False}))
    port = free_port()
    failed = omnitriton("serve", tmp_path, "--load-format", "dummy", "--triton-port", port, "--port", port + 3)
    loading, error = failed.stderr.splitlines()
    assert loading.startswith("Loading") and failed.returncode == 1
    assert re.fullmatch(r"omnitriton: the thinker needs 1536\.0 GiB of memory, and this machine has [\d.]+", error)


def test_the_tritonserver_command_is_the_real_one_and_never_shadows_the_systems(tmp_path):
    ours = Path(sys.executable).with_name("tritonserver")
    bundled = subprocess.run([ours, "--help"], capture_output=True, text=True)
    assert "--model-control-mode" in bundled.stdout + bundled.stderr
    (system := tmp_path / "tritonserver").write_text('#!/bin/sh\necho system "$@"\n')
    system.chmod(0o755)
    path = {"PATH": f"{ours.parent}:{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output([ours, "--a", "b c"], env=os.environ | path, text=True) == "system --a b c\n"


def assert_a_reload_fails_the_stream_that_it_cuts(server, models):
    book = "Hello there, and welcome to one of very many sentences. " * 5000
    chunks = iter(server.client.speak(book, voice="me", seed=1, talker={"min_tokens": 50, "max_tokens": 100_000}))
    next(chunks)
    (models / "talker/1/model.py").touch()
    with tritonclient.grpc.InferenceServerClient(server.url) as control:
        control.load_model("talker")
    with pytest.raises(OmnitritonError, match="the talker was reloaded"):
        list(chunks)
    assert len(server.client.speak("hi", voice="me", talker={"max_tokens": 4}).result().audio)


@pytest.mark.slow
def test_voices_outlast_a_kill_and_a_restart_and_models_can_be_reloaded(tts_checkpoints, tmp_path):
    models = tmp_path / "models"
    options = {"voice": "me", "seed": 1, "talker": {"max_tokens": 4}}
    with servers.built(models, tts_checkpoints["base"], "--data-dir", tmp_path) as server:
        server.client.add_voice("Me", files.wav(files.chirp(2)), "Hello.")
        before = server.client.speak("hi", **options).result().audio
        os.killpg(server.process.pid, signal.SIGKILL)
    with servers.triton(models, flags=["--model-control-mode=explicit", "--load-model=*"]) as server:
        with tritonclient.grpc.InferenceServerClient(server.url) as control:
            for name in ("code2wav", "metrics", "speech"):
                assert_same_audio(server.client.speak("hi", **options).result().audio, before, steps=1)
                (models / name / "1/model.py").touch()
                control.load_model(name)
        assert_same_audio(server.client.speak("hi", **options).result().audio, before, steps=1)
        wait_for(lambda: server.client.speak("hi", **options).result() and metric(server, "finished_total"))
        assert_a_reload_fails_the_stream_that_it_cuts(server, models)
        server.process.terminate()
        assert server.process.wait(60) == 0
