"""`serve` in an operator's world: proxies, kills, restarts, and an LLM that is down."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from omnitriton.client import AsyncClient, Client, OmnitritonError
from omnitriton.launch.log import Log
from omnitriton.launch.scratch import temporary_repository
from omnitriton.launch.server import free_port, listen
from omnitriton.protocol.proxies import proxy_options
from tests.support.launches import launched
from tests.support.servers import wait_for

NO_GPU = b"""\
W0101 03:33:06.673299 31252 pinned_memory_manager.cc:273] "Unable to allocate pinned system memory"
E0101 03:33:06.673518 31252 server.cc:241] "CudaDriverHelper has not been initialized."
E0101 03:34:12.201460 31252 ensemble_scheduler.cc:1468] "unable to create stream for text_chain: CUDA driver version"
Error: Failed to initialize NVML
W0101 03:34:12.220991 31252 metrics.cc:798] "DCGM unable to start: DCGM initialization error"
"""
TROUBLE = b'E0101 03:34:12.3 31252 model_lifecycle.cc:654] "failed to load talker: there are no CUDA devices"\n'
HOLD = """
from omnitriton.launch.scratch import temporary_repository
with temporary_repository() as folder:
    print(folder, flush=True)
    input()
"""


@pytest.fixture
def proxied():
    """The environment of a machine whose proxy takes connections and never answers."""
    with listen("127.0.0.1", 0) as proxy:
        yield {"https_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}", "no_proxy": "", "HF_HUB_OFFLINE": "1"}


@pytest.mark.parametrize("has_gpu", [False, True])
def test_tritons_complaints_about_cuda_are_shown_only_where_there_is_a_gpu(capsys, has_gpu):
    with closing(Log(has_gpu)) as log:
        log.sink.write(NO_GPU + TROUBLE)
    assert capsys.readouterr().err.encode() == NO_GPU * has_gpu + TROUBLE


def test_a_killed_launchers_folder_goes_at_the_next_start_and_a_living_ones_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (users := tmp_path / "omnitriton-notes/models").mkdir(parents=True)
    with subprocess.Popen([sys.executable, "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        theirs = Path(other.stdout.readline().decode().strip())
        with temporary_repository():
            assert theirs.is_dir()
        other.kill()
    assert theirs.is_dir()
    with temporary_repository():
        pass
    assert [*tmp_path.iterdir()] == [users.parent]


def test_only_loopback_passes_a_proxy_by():
    near = ["localhost:8001", "127.0.0.1:8001", "127.1.2.3:1", "[::1]:8001", "dns:///localhost:8001", "0.0.0.0:8001"]
    far = ["triton:8001", "localhost.example:8001", "127.0.0.1.example:8001", "[fd00::1]:8001"]
    assert [url for url in near + far if proxy_options(url)] == near


def test_the_clients_reach_loopback_beside_a_proxy(omni, proxied, monkeypatch):
    async def status():
        async with AsyncClient(omni.url, timeout=30) as client:
            return await client.status()

    for key in ("https_proxy", "no_proxy"):
        monkeypatch.setenv(key, proxied[key])
    with Client(omni.url, timeout=30) as client:
        assert client.status()["healthy"]
    assert asyncio.run(status())["healthy"]


def test_a_model_that_was_not_built_is_refused_as_if_it_had_been(omni):
    async def film():
        async with AsyncClient(omni.url) as client:
            await client.film("A fox").result()

    for attempt in (omni.client.draw("A fox").result, lambda: asyncio.run(film())):
        with pytest.raises(OmnitritonError, match=r"^model: this server has no image or video model"):
            attempt()
    with Client(omni.url, prefix="other_") as client, pytest.raises(OmnitritonError, match="model: 'other_speech'"):
        client.speak("Hi").result()


@pytest.mark.slow
def test_a_speech_model_under_another_name_beside_a_proxy_through_a_restart(tts_checkpoints, tmp_path, proxied):
    (scratch := tmp_path / "scratch").mkdir()
    arguments = [tts_checkpoints["custom_voice"], "--served-model-name", "narrator"]
    with launched(tmp_path, *arguments, TMPDIR=str(scratch), **proxied) as serve:
        http = httpx.Client(base_url=serve.gateway, timeout=60)
        assert list(serve.client.status()["stages"]) == ["talker", "code2wav"]
        assert [each["id"] for each in http.get("/v1/models").json()["data"]] == ["narrator"]
        assert http.post("/v1/audio/speech", json={"model": "narrator", "input": "Hi", "max_new_tokens": 2}).is_success
        chat = http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]})
        assert (chat.status_code, "narrator cannot serve chat" in chat.text) == (400, True)
        assert "narrator only speaks" in serve.command("chat", "Hi", env=os.environ | proxied).stderr
        assert not re.search("cuda|nvml|dcgm|pinned", serve.log.read_text(), re.IGNORECASE)

        serve.models()["talker"].kill()
        wait_for(lambda: "Restarting in" in serve.log.read_text())
        assert re.match("the server is restarting. .*talker", http.get("/health").json()["error"])
        serve.wait_for_health(200)
        serve.process.kill()
        serve.assert_nothing_is_left()
    assert len([*scratch.glob("omnitriton-*")]) == 1
    subprocess.run([sys.executable, "-c", HOLD], input=b"\n", env=os.environ | {"TMPDIR": str(scratch)}, check=True)
    assert not [*scratch.glob("omnitriton-*")]


@pytest.mark.slow
def test_serve_comes_up_without_its_remote_llm_and_says_so(tmp_path):
    flags = ["--llm-url", f"http://127.0.0.1:{free_port()}/v1", "--llm-model", "big"]
    with launched(tmp_path, *flags, OMNITRITON_TRANSCRIBER="openai/whisper-tiny") as serve:
        assert re.search(r"Starting without the LLM.*: .*reached", serve.log.read_text())
        assert len(serve.client.speak("Hello").result().audio)
        with pytest.raises(OmnitritonError, match="LLM"):
            serve.client.chat("Hello").result()
