"""The wheel and the git install, each in a new environment of about 7 GB, serving from another folder."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest

from omnitriton.launch.server import free_port
from tests.support.gateway_fixtures import Gateway, Talk
from tests.support.servers import ROOT, wait_for

pytestmark = [pytest.mark.install, pytest.mark.timeout(3600)]


def wheel(folder):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    return f"{next(folder.glob('*.whl'))}[all]"


def git(_):
    """What is committed. The pip that comes with Python 3.11 refuses a URL that has no host."""
    return f"omnitriton[all] @ git+file://localhost{ROOT}"


def is_up(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


@pytest.mark.parametrize("source", [wheel, git])
def test_it_serves_from_any_folder(source):
    with tempfile.TemporaryDirectory() as scratch:
        programs = Path(scratch, "venv/bin")
        elsewhere = Path(scratch, "my files")
        port = free_port()
        elsewhere.mkdir()
        subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
        subprocess.run([programs / "pip", "install", "--quiet", "--no-compile", source(Path(scratch))], check=True)
        line = [programs / "omnitriton", "serve", "--triton-port", str(port), "--port", str(port + 3)]
        with subprocess.Popen(line, cwd=elsewhere, env=os.environ | {"PATH": os.defpath}) as server:
            try:
                api = Gateway(None, port + 3, "none")
                wait_for(lambda: server.poll() is not None or is_up(api.url), seconds=900)
                assert_works(api)
            finally:
                server.terminate()
        assert (server.returncode, list(elsewhere.iterdir())) == (0, [])


def assert_works(api):
    assert [api.http.get(path).status_code for path in ("/", "/playground/app.js")] == [200, 200]
    question = api.speak("What is the capital of France?", response_format="mp3", seed=1)
    assert "France" in api.openai.audio.transcriptions.create(model="whisper-1", file=question).text
    with Talk.open(api, max_output_tokens=12) as talk:
        talk.say(api.speak("What is the capital of France?", seed=1) + bytes(48_000))
        assert "Paris" in talk.until("response.done").response.output[0].content[0].transcript
