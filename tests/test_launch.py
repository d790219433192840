"""Starting, stopping and building: `serve`, `build` and the `tritonserver` command."""

import os
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

from omnitriton.client import OmnitritonError
from omnitriton.launch.server import free_port, listen
from support import servers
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
