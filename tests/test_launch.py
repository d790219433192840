"""Starting, stopping and building: `serve`, `build` and the `tritonserver` command."""

import os
import queue
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest
import tritonclient.grpc

from omnitriton.client import OmnitritonError
from omnitriton.errors import SetupError
from omnitriton.launch import repository
from omnitriton.launch.server import free_port, listen
from omnitriton.topology import STAGES
from support import files, servers
from support.reference import assert_same_audio
from support.servers import OMNITRITON, Running, wait_for

ENDLESS = {"ignore_eos": True, "talker": {"ignore_eos": True}}


def health(port):
    try:
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=30).status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


def omnitriton(*arguments):
    return subprocess.run([OMNITRITON, *map(str, arguments)], capture_output=True, text=True, timeout=120)


def test_serve_is_healthy_only_while_its_stages_are_and_leaves_nothing_behind(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    port, seen = free_port(), set()
    flags = ["--load-format", "dummy", "--triton-port", str(port), "--port", str(port + 3)]
    serve = psutil.Popen(
        [OMNITRITON, "serve", ".", *flags], cwd=tmp_path, env=os.environ | {"OMNITRITON_MODEL": "beaten"}
    )
    try:
        wait_for(lambda: seen.add(health(port + 3)) or 200 in seen or serve.poll() is not None, seconds=300)
        assert {503, 200} <= seen
        children, client = serve.children(recursive=True), Running(serve, port).client
        assert all(client.status()["stages"][stage]["steps"] for stage in STAGES[1:]), "ready means warm"
        chunks = iter(client.chat("go on", **ENDLESS))
        next(chunk for chunk in chunks if len(chunk.audio))
        next(child for child in children if "/talker/" in " ".join(child.cmdline())).kill()
        with pytest.raises(OmnitritonError, match="talker"):
            list(chunks)
        assert health(port + 3) == 503
        assert client.chat("hi", modalities=["text"], max_tokens=2).result().num_output_tokens == 2
        client.close()
    finally:
        serve.terminate()
        status = serve.wait(60)
    assert status == 0
    wait_for(lambda: not [child for child in children if child.is_running() and child.status() != "zombie"])
    assert not list(Path("/dev/shm").glob(f"omnitriton_{serve.pid}_*"))


def test_a_prefixed_build_joins_a_repository_and_keeps_its_stream_limit(tiny, tmp_path):
    theirs = tmp_path / "chat"
    (theirs / "1").mkdir(parents=True)
    (theirs / "1/model.py").write_text("theirs")
    assert "chat is in the way" in omnitriton("build", tiny, "-o", tmp_path).stderr
    assert [*tmp_path.iterdir()] == [theirs]
    for _ in range(2):
        assert omnitriton("build", tiny, "-o", tmp_path, "--prefix", "chat_v2.").returncode == 0
    assert (theirs / "1/model.py").read_text() == "theirs"
    shutil.rmtree(theirs)
    config = tmp_path / "chat_v2.chat/config.pbtxt"
    config.write_text(config.read_text().replace('"1024"', '"1"'))
    with servers.triton(tmp_path, "chat_v2.") as server:
        only = iter(server.client.chat("go on", **ENDLESS))
        next(chunk for chunk in only if len(chunk.audio))
        with pytest.raises(OmnitritonError, match=r"busy with 1 streams \(max_streams\)"):
            server.client.chat("me too").result()
        only.close()
        server.wait_until_idle()
    assert server.process.returncode == 0


def test_a_busy_port_or_a_missing_model_is_one_line(tmp_path):
    with listen("127.0.0.1", port := free_port()):
        busy = omnitriton("serve", "--port", port).stderr
    missing = omnitriton("serve", tmp_path / "nothing", "--port", port).stderr
    assert busy.startswith(f"omnitriton: cannot listen on 127.0.0.1, port {port}")
    assert missing.startswith(f"omnitriton: {tmp_path / 'nothing'} is not on this machine")
    assert busy.count("\n") == missing.count("\n") == 1


def test_the_tritonserver_command_is_the_real_one_and_never_shadows_the_systems(tmp_path):
    ours = Path(sys.executable).with_name("tritonserver")
    bundled = subprocess.run([ours, "--help"], capture_output=True, text=True)
    assert "--model-control-mode" in bundled.stdout + bundled.stderr
    (system := tmp_path / "tritonserver").write_text('#!/bin/sh\necho system "$@"\n')
    system.chmod(0o755)
    path = {"PATH": f"{ours.parent}:{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output([ours, "--a", "b c"], env=os.environ | path, text=True) == "system --a b c\n"


def test_voices_outlast_a_kill_and_a_restart_and_models_can_be_reloaded(tts_checkpoints, tmp_path):
    models, options = tmp_path / "models", {"voice": "me", "seed": 1, "talker": {"max_tokens": 4}}
    with servers.built(models, tts_checkpoints["base"], "--data-dir", tmp_path) as server:
        server.client.add_voice("Me", files.wav(files.chirp(2)), "Hello.")
        before = server.client.speak("hi", **options).result().audio
        os.killpg(server.process.pid, signal.SIGKILL)
    live = models / "speech_live/config.pbtxt"
    live.write_text(live.read_text().replace('"60"', '"2"'))
    with servers.triton(models, flags=["--model-control-mode=explicit", "--load-model=*"]) as server:
        with tritonclient.grpc.InferenceServerClient(server.url) as control:
            for name in ("code2wav", "speech"):
                assert_same_audio(server.client.speak("hi", **options).result().audio, before, steps=1)
                (models / name / "1/model.py").touch()
                control.load_model(name)
        assert_same_audio(server.client.speak("hi", **options).result().audio, before, steps=1)

        unfinished = queue.SimpleQueue()
        with pytest.raises(OmnitritonError, match="sequence_end: no text came for 2 s"):
            server.client.speak_live(iter(unfinished.get, None)).result()
        unfinished.put(None)
        server.wait_until_idle()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_beats_the_deploy_file(tmp_path, encoding):
    (tmp_path / "local").mkdir()
    (file := tmp_path / "deploy.yml").write_text("model: local\r\nvoice_aliases: {alloy: zoë, no: 007}\r\n", encoding)
    assert repository.resolve([str(file)]).model == str(tmp_path / "local")
    chosen = repository.resolve(["org/chat", "org/tts"], file)
    assert (chosen.model, chosen.speech_model, chosen.aliases) == ("org/chat", "org/tts", {"alloy": "zoë", "no": "007"})


@pytest.mark.parametrize(
    ("text", "message"), [("modle: a", "unknown field `modle`"), ("a: [", "line 1"), ("words", "Expected `object")]
)
def test_a_bad_deploy_file_is_named_with_its_fault(tmp_path, text, message):
    (file := tmp_path / "deploy.yaml").write_text(text)
    with pytest.raises(SetupError, match=f"deploy.yaml: .*{message}"):
        repository.resolve([str(file)])
