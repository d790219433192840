"""What the gateway does for every route: errors, guards, hang-ups, faults, and several servers."""

import http.server
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import openai
import pytest
import websockets
from websockets.sync.client import connect

from omnitriton.gateway import load_balancer
from omnitriton.protocol.lazy import lazy
from omnitriton.sdk import wire
from tests.support import files
from tests.support.chat_models import write_chat_model
from tests.support.gateway_fixtures import ENDLESS, Talk, data_url, gateway, unread
from tests.support.servers import ROOT, built, wait_for

fuzz_hooks = lazy("tests.support.fuzz_hooks")


HI = [{"role": "user", "content": "Hi"}]
ENDLESS_SPEECH = {"input": "Go on.", "response_format": "pcm", "sampling_parameters": {"talker": ENDLESS["talker"]}}
ENDLESS_CHAT = {"messages": HI, "modalities": ["text", "audio"], "sampling_parameters": ENDLESS}
PICTURE = files.picture(files.pixels(0))


def looking_at(url):
    return {
        "messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}],
        "max_tokens": 1,
    }


def responding_to(part):
    return {"instructions": "Be brief.", "input": [*HI, {"role": "user", "content": [part]}], "max_output_tokens": 1}


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("audio/speech", {}, "input"),
        ("audio/speech", {"input": " "}, "input"),
        ("audio/speech", {"input": "a", "voice": "bob", "stream_format": "sse"}, "voice"),
        ("audio/speech", {"input": "a", "speed": 5}, "speed"),
        ("audio/speech", {"input": "a", "response_format": "ogg"}, "response_format"),
        ("audio/speech", {"input": "a", "max_new_tokens": 0}, "max_new_tokens"),
        ("audio/speech", {"input": "a", "task_type": "Base"}, "task_type"),
        ("audio/speech", {"input": "a", "speaker_embedding": [1, 2]}, "speaker_embedding"),
        ("audio/speech", {"input": "a", "sped": 2}, "sped"),
        ("audio/speech", {"input": "a", "sampling_parameters": {"ref_audio": __file__}}, "sampling_parameters"),
        ("audio/speech/batch", {"items": [{"input": "a"}] * 33}, "items"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "pilot", "content": "a"}], "stream": True}, "messages"),
        ("chat/completions", {"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages[0].audio.id"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a " * 4000}], "stream": True}, "messages"),
        ("chat/completions", {"messages": HI, "temperature": -1, "stream": True}, "temperature"),
        ("chat/completions", {"messages": HI, "max_completion_tokens": 0}, "max_completion_tokens"),
        ("chat/completions", {"messages": HI, "audio": {"voice": "bob"}, "stream": True}, "audio.voice"),
        ("chat/completions", {"messages": HI, "stop": 7}, "stop"),
        ("chat/completions", {"messages": HI, "n": 2}, "n"),
        ("chat/completions", {"messages": HI, "frequency_penalty": 3}, "frequency_penalty"),
        ("chat/completions", {"messages": HI, "tool_choice": "required"}, "tool_choice"),
        ("chat/completions", looking_at(data_url(b"\xffjunk")), "messages[0].content[0].image_url"),
        ("chat/completions", {"messages": HI, "response_format": {"type": "yaml"}}, "response_format.type"),
        ("chat/completions", {"messages": HI, "top_logprobs": 2}, "top_logprobs"),
        ("responses", {}, "input"),
        ("responses", {"input": "a", "messages": HI}, "messages"),
        ("responses", {"input": "a", "background": True}, "background"),
        ("responses", {"input": "a", "max_output_tokens": 0, "stream": True}, "max_output_tokens"),
        ("responses", {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"input": "a", "tools": [{"type": "web_search"}]}, "tools[0].type"),
        ("responses", {"input": "a", "tool_choice": "required"}, "tool_choice"),
        ("responses", {"input": [{"type": "function_call", "name": "a"}]}, "input[0]"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].id"),
        ("responses", responding_to({"type": "input_image", "file_id": "a"}), "input[1].content[0]"),
        (
            "responses",
            responding_to({"type": "input_image", "image_url": data_url(b"\xffjunk")}),
            "input[1].content[0]",
        ),
        (
            "responses",
            responding_to({"type": "input_file", "filename": "a.pdf", "file_data": "AA=="}),
            "input[1].content[0]",
        ),
        ("images/generations", {"prompt": "a cat"}, "model"),
    ],
)
def test_bad_input_is_a_400_that_names_the_field(omni_api, route, body, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        omni_api.openai.post(f"/{route}", body=body, cast_to=httpx.Response)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
    assert refusal.value.body["message"].startswith(f"{param}: ")


def test_what_is_passed_over_is_named_in_a_header_and_changes_nothing(omni_api):
    def post(route, body):
        reply = omni_api.http.post(f"/v1/{route}", json=body)
        return reply.headers.get("x-ignored-fields"), reply.content

    speech = {"input": "Hi.", "seed": 1, "max_new_tokens": 2, "response_format": "pcm", "user": None}
    none, plain = post("audio/speech", speech)
    assert none is None
    assert post("audio/speech", speech | {"instructions": "Just read.", "user": "u"}) == ("instructions, user", plain)


def test_json_is_read_as_people_save_it_and_refused_past_its_limits(omni):
    def post(content):
        return api.http.post("/v1/chat/completions", content=content, headers={"content-type": "application/json"})

    def nested(depth):
        return json.dumps({"messages": HI, "max_tokens": 1})[:-1] + f',"metadata":{"[" * depth}{"]" * depth}}}'

    with gateway(omni, max_body_bytes=1000) as api:
        fits = nested(1).ljust(1000).encode()
        assert [post(body).status_code for body in (fits, nested(199), nested(1).encode("utf-8-sig"))] == [200] * 3
        assert [post(body).status_code for body in (fits + b" ", iter([fits, b" "]))] == [413, 413]
        for body in (nested(201), "{", b"\xff", '{"messages": "\\ud800"}', "[]", ""):
            assert (post(body).status_code, "JSON" in post(body).json()["error"]["message"]) == (400, True), body
        assert api.http.get("/v1/nothing").json()["error"]["type"] == "invalid_request_error"


def test_the_key_guards_all_but_health_and_the_page(omni):
    with gateway(omni, api_key="sesame") as api:
        paths = api.http.get("/openapi.json").json()["paths"]
        guarded = [(method, path) for path in paths.keys() - {"/", "/health"} for method in paths[path]]
        assert len(guarded) > 15
        for method, path in [*guarded, ("get", "/openapi.json")]:
            for key in ("", "Bearer wrong", "Bearer sesame2", "Basic sesame"):
                assert api.http.request(method, path, headers={"Authorization": key}).status_code == 401, path
        for path in ("/health", "/", "/playground/app.js"):
            assert api.http.get(path, headers={"Authorization": ""}).status_code == 200
        for path in ("realtime", "audio/speech/stream"):
            with pytest.raises(websockets.InvalidStatus, match="401"):
                connect(f"ws://127.0.0.1:{api.port}/v1/{path}").__enter__()
        in_a_browser = ["realtime", "openai-insecure-api-key.sesame"]
        with connect(f"ws://127.0.0.1:{api.port}/v1/realtime", subprotocols=in_a_browser) as session:
            assert json.loads(session.recv(30))["type"] == "session.created"


def test_a_browser_asks_again_for_the_pages_files(omni_api):
    for path in ("/", "/playground/app.js"):
        assert omni_api.http.get(path).headers["cache-control"] == "no-cache"


@contextmanager
def media_host():
    """It serves one picture, and `/go?URL` redirects."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.headers["host"].partition(":")[0])
            path, _, onward = self.path.partition("?")
            self.send_response({"/go": 302, "/loop": 302, "/missing": 404}.get(path, 200))
            self.send_header("Location", onward or path)
            self.end_headers()
            self.wfile.write(bytes(50_001) if path == "/huge" else PICTURE)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port, asked
        server.shutdown()


def test_media_urls_are_fetched_only_from_allowed_hosts_and_never_from_files(omni, omni_api, cloning_api, tmp_path):
    def look(through, url):
        reply = through.http.post("/v1/chat/completions", json=looking_at(url)).json()
        return reply.get("usage") or reply["error"]["message"]

    (picture := tmp_path / "cat.png").write_bytes(PICTURE)
    (clip := tmp_path / "me.wav").write_bytes(files.wav(files.chirp(2)))
    with (
        media_host() as (port, asked),
        gateway(omni, allowed_media_domains=["127.0.0.1"], max_body_bytes=50_000) as api,
    ):
        allowed = f"http://127.0.0.1:{port}"
        other = f"http://localhost:{port}"
        assert ("may not fetch" in look(omni_api, f"{allowed}/cat"), asked) == (True, [])
        assert look(api, f"{allowed}/cat") == look(api, f"{allowed}/go?/cat") == look(api, data_url(PICTURE))
        for url, why in {
            f"{other}/cat": "may not fetch from 'localhost'",
            f"{allowed}/go?{other}/cat": "may not fetch from 'localhost'",
            f"http://127.0.0.1@localhost:{port}/cat": "may not fetch from 'localhost'",
            f"{allowed}/go?{picture.as_uri()}": "data URL",
            picture.as_uri(): "data URL",
            str(picture): "data URL",
            f"{allowed}/loop": "redirects more than",
            f"{allowed}/missing": "answered 404",
            f"{allowed}/huge": "too large",
        }.items():
            assert why in look(api, url), url
        assert set(asked) == {"127.0.0.1"}
    for reference in (str(clip), clip.as_uri()):
        with pytest.raises(openai.BadRequestError, match="ref_audio"):
            cloning_api.speak(ref_audio=reference, max_new_tokens=1)


def test_a_request_id_is_echoed_and_passed_on_unless_it_is_unfit(omni_api, monkeypatch):
    sent = []
    build = wire.request
    monkeypatch.setattr(wire, "request", lambda *given: sent.append(build(*given)) or sent[-1])
    given = ["trace-1:a.b", "two words", "x" * 129]
    body = {"messages": HI, "max_tokens": 1}
    got = [omni_api.http.post("/v1/chat/completions", json=body, headers={"X-Request-Id": name}) for name in given]
    names = [reply.headers["x-request-id"] for reply in got]
    assert [names[0], names[1][:4], names[2][:4]] == [given[0], "req_", "req_"]
    assert [message.id for message in sent if message.model_name == "chat"] == names


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("audio/speech", ENDLESS_SPEECH),
        ("audio/speech/batch", {"items": [ENDLESS_SPEECH] * 2}),
        ("chat/completions", ENDLESS_CHAT),
        ("chat/completions", ENDLESS_CHAT | {"stream": True}),
    ],
)
def test_a_hang_up_cancels_the_work_and_spares_a_neighbour(omni, omni_api, route, body):
    cancelled = omni_api.metric("finished_total", reason="cancelled")
    alone = omni_api.chat(max_tokens=30).choices
    with ThreadPoolExecutor(1) as pool, unread(omni_api, route, body):
        wait_for(lambda: omni.client.status()["stages"]["code2wav"]["streams"])
        neighbour = pool.submit(omni_api.chat, max_tokens=30)
    assert neighbour.result().choices == alone
    omni.wait_until_idle()
    assert omni_api.metric("finished_total", reason="cancelled") == cancelled + len(body.get("items", [body]))
    assert omni_api.metric("open_streams") == 0


def test_a_client_that_stops_reading_is_cancelled(omni):
    with gateway(omni, stall_seconds=0.5, send_buffer=4096) as api, unread(api, "audio/speech", ENDLESS_SPEECH):
        wait_for(lambda: api.metric("finished_total", reason="cancelled") == 1, seconds=30)
        omni.wait_until_idle()


def test_a_client_that_falls_far_behind_is_cancelled_and_its_body_is_left_unfinished(omni):
    with (
        gateway(omni, max_body_bytes=20_000, send_buffer=4096) as api,
        unread(api, "audio/speech", ENDLESS_SPEECH) as client,
    ):
        wait_for(lambda: api.metric("finished_total", reason="cancelled") == 1, seconds=50)
        omni.wait_until_idle()
        received = client.makefile("rb").read()
        assert (received[:12], received.endswith(b"\r\n0\r\n\r\n")) == (b"HTTP/1.1 200", False)


def test_stopping_lets_a_realtime_reply_finish(omni):
    long = {"ignore_eos": True, "max_tokens": 300}
    with ExitStack() as session:
        with gateway(omni, grace=60) as api:
            talk = session.enter_context(Talk.open(api, sampling_parameters=long, output_modalities=["text"]))
            talk.write("Go on.")
            talk.send("response.create")
            talk.until("response.output_text.delta")
        assert talk.until("response.done").response.usage.output_tokens == 300


def test_a_name_stands_for_its_addresses_and_one_that_goes_finishes_its_streams(omni, cloning, monkeypatch):
    async def resolve(_):
        return addresses

    with gateway(SimpleNamespace(url=f"dns+localhost:{omni.port + 1}")) as api:
        wait_for(lambda: api.metric("server_up", server=omni.url))
        with api.http.stream("POST", "/v1/audio/speech", json=ENDLESS_SPEECH) as reply:
            addresses = [cloning.url]
            monkeypatch.setattr(load_balancer, "_resolve", resolve)
            wait_for(lambda: api.metric("server_up", server=cloning.url))
            assert api.speak(ref_audio=data_url(files.wav(files.chirp(2))), max_new_tokens=1)
            pieces = reply.iter_bytes(100_000)  # dropping it would hang up
            assert (len(next(pieces)), api.metric("open_streams", server=omni.url)) == (100_000, 1)
        wait_for(lambda: omni.url not in api.http.get("/metrics").text)
        addresses = []
        wait_for(lambda: api.http.get("/health").status_code == 503)
        assert "no server" in api.http.post("/v1/audio/speech", json={"input": "a"}).json()["error"]["message"]


def test_load_from_other_clients_counts(omni, cloning):
    elsewhere = omni.client.speak("Go on.", talker=ENDLESS["talker"])
    wait_for(lambda: omni.client.status()["stages"]["talker"]["streams"])
    brief = {"seed": 1, "talker": {"min_tokens": 3, "max_tokens": 3}}
    with gateway(omni, cloning) as api:
        wait_for(lambda: api.metric("server_up") == 2)
        heard = [len(api.speak("Hi.", sampling_parameters=brief)) for _ in range(2)]
    elsewhere.cancel()
    busy, free = (server.client.speak("Hi.", **brief).result().audio.nbytes for server in (omni, cloning))
    assert heard == [free, free] != [busy, busy]


def test_until_it_is_warm_new_work_waits_and_open_streams_go_on(omni):
    with gateway(omni) as api, api.http.stream("POST", "/v1/audio/speech", json=ENDLESS_SPEECH) as reply:
        api.app.state.warm = False
        refused = api.http.post("/v1/audio/speech", json={"input": "a"})
        assert (api.http.get("/health").status_code, refused.status_code, refused.headers["retry-after"]) == (
            503,
            503,
            "1",
        )
        assert len(next(reply.iter_bytes(100_000))) == 100_000


def test_metrics_count_what_a_client_saw(omni):
    with gateway(omni) as api:
        pcm = api.speak(max_new_tokens=5)
        api.chat(max_tokens=2)
        api.http.post("/v1/audio/speech", json={"input": "a", "voice": "bob"})
        assert api.metric("audio_seconds_total", front="speech") == pytest.approx(len(pcm) / 48_000)
        assert [
            api.metric(f"{name}_count") for name in ("first_audio_seconds", "first_text_seconds", "real_time_factor")
        ] == [1] * 3
        assert [api.metric("responses_total", route="/v1/audio/speech", status=code) for code in ("200", "400")] == [
            1,
            1,
        ]
        assert (api.metric("finished_total", reason="refused"), api.metric("server_up")) == (1, 1)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("medium", ["image", "video"])
def test_schemathesis_finds_no_500(medium, tts_checkpoints, tiny_drawing, tmp_path):
    small = {"max_image_pixels": 4096, "max_inference_steps": 3, "max_video_frames": 9, "data_dir": tmp_path}
    drawn = {"width": 64, "height": 64, "num_inference_steps": 2}
    line = [sys.executable, "-m", "schemathesis.cli", "run", "--checks", "not_a_server_error", "--seed", "1"]
    line += ["--max-examples", "150", "--request-timeout", "120", "--suppress-health-check", "all"]
    if medium == "image":
        models = [write_chat_model(tmp_path / "chat", "llama"), tts_checkpoints["base"], tiny_drawing("qwen_image")]
        small["default_sampling_parameters"] = json.dumps({"talker": {"max_tokens": 2}})
        small |= {"transcriber": "openai/whisper-tiny", "max_model_len": 256}
    else:
        models = [tiny_drawing("ltx2")]
        drawn = drawn | {"num_frames": 9}
        line = [*line, "--include-path-regex", "videos"]
    with (
        built(tmp_path / "models", *models, default_draw_parameters=json.dumps(drawn), **small) as server,
        gateway(server) as api,
    ):
        hooked = os.environ | {"SCHEMATHESIS_HOOKS": "tests.support.fuzz_hooks", "PYTHONPATH": str(ROOT)}
        result = subprocess.run([*line, f"{api.url}/openapi.json"], cwd=tmp_path, env=hooked)
        assert (result.returncode, api.metric("responses_total", status="500")) == (0, 0)
        for route in [each for each in fuzz_hooks.GOOD if ("videos" in each) == (medium == "video")]:
            assert api.metric("responses_total", route=route, status="200") > 5, route
