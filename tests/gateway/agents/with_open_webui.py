"""Open WebUI's backend against a gateway, asked what its page asks: with_open_webui.py CASE HOST:PORT KEY FOLDER."""

import base64
import importlib
import json
import os
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import loopback_only  # noqa: F401
from starlette.testclient import TestClient

case, address, key, folder = sys.argv[1:]
QUESTION = "What is the capital of France?"

# The set-up that docs/apps.md gives
for service in ("", "AUDIO_STT_", "AUDIO_TTS_", "IMAGES_", "IMAGES_EDIT_"):
    os.environ |= {f"{service}OPENAI_API_BASE_URL": f"http://{address}/v1", f"{service}OPENAI_API_KEY": key}
os.environ |= {"AUDIO_STT_ENGINE": "openai", "AUDIO_TTS_ENGINE": "openai"}
os.environ |= {"ENABLE_IMAGE_GENERATION": "true", "ENABLE_IMAGE_EDIT": "true"}
# For the test alone: no log-in, no models of its own, no other hosts, and no files outside the folder
os.environ |= {"WEBUI_AUTH": "false", "USE_SLIM_DOCKER": "true", "OFFLINE_MODE": "true", "ENABLE_OLLAMA_API": "false"}
os.environ |= {"DATA_DIR": folder, "STATIC_DIR": folder + "/static", "WEBUI_SECRET_KEY": "a test's" * 4}
os.environ["FROM_INIT_PY"] = "true"  # as `open-webui serve` sets it


def call(method, path, **options):
    reply = page.request(method, f"/api/{path}", **options)
    assert reply.status_code == 200, (path, reply.text)
    return reply


def chat():
    """With a `session_id`, as from its page, it adds its own tools."""
    model = call("GET", "models").json()["data"][0]["id"]
    message = {"id": "question", "role": "user", "content": QUESTION, "parentId": None}
    body = {"model": model, "stream": True, "messages": [message], "user_message": message, "id": "answer"}
    name = call("POST", "chat/completions", json=body | {"parent_id": None, "session_id": "page"}).json()["chat_id"]
    while not (answer := call("GET", f"v1/chats/{name}").json()["chat"]["history"]["messages"]["answer"])["done"]:
        time.sleep(0.5)
    title = call("POST", "v1/tasks/title/completions", json={"model": model, "messages": [message]}).json()
    return {"answer": answer, "title": title["choices"][0]["message"]["content"]}


def audio():
    speech = call("POST", "v1/audio/speech", json={"input": QUESTION, "voice": "alloy"}).content
    heard = call("POST", "v1/audio/transcriptions", files={"file": ("me.mp3", speech, "audio/mpeg")}).json()
    voices = call("GET", "v1/audio/voices").json()["voices"]
    return {"heard": heard["text"], "voices": [voice["id"] for voice in voices]}


def pictures():
    def saved(name, reply):
        [picture] = reply.json()
        data = call("GET", picture["url"].removeprefix("/api/")).content
        Path(folder, name).write_bytes(data)
        return data

    drawn = saved("drawn.png", call("POST", "v1/images/generations", json={"prompt": "A fox"}))
    edit = {"prompt": "In snow", "image": f"data:image/png;base64,{base64.b64encode(drawn).decode()}"}
    saved("edited.png", call("POST", "v1/images/edit", json=edit))
    return {}


with redirect_stdout(sys.stderr), TestClient(importlib.import_module("open_webui.main").app) as page:
    token = call("POST", "v1/auths/signin", json={"email": "", "password": ""}).json()["token"]
    page.headers["authorization"] = f"Bearer {token}"
    report = {each.__name__: each for each in (chat, audio, pictures)}[case]()
print(json.dumps(report))
