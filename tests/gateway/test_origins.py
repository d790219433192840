"""Calls from web pages. The guard comes before Triton, so there is none here, and what passes it gets a 503."""

from functools import cache

import pytest
from starlette.testclient import TestClient, WebSocketDenialResponse

from omnitriton.gateway.app import create_app
from omnitriton.protocol.errors import SetupError

OTHER = "https://other-site.example"


@cache
def client(*allowed, key=None):
    return TestClient(create_app([], allowed_origins=allowed, api_key=key), base_url="http://voice.example:8080")


def statuses(through, headers):
    """Of a form, and of each WebSocket."""
    seen = {through.post("/v1/audio/voices", files={"audio_sample": b"a"}, headers=headers).status_code}
    for path in ("realtime", "audio/speech/stream"):
        with pytest.raises(WebSocketDenialResponse) as denial:
            through.websocket_connect(f"ws://voice.example:8080/v1/{path}", headers=dict(headers)).__enter__()
        seen.add(denial.value.status_code)
    return seen


@pytest.mark.parametrize(
    "origin",
    [OTHER, "null", "http://voice.example:9", "http://localhost.other-site.example", "http://127.0.0.1.example"],
)
def test_another_sites_page_is_refused_unless_it_is_allowed_or_has_the_key(origin):
    headers = {"origin": origin, "sec-fetch-site": "cross-site"}
    assert statuses(client(), headers) == statuses(client("https://app.example"), headers) == {403}
    assert statuses(client(origin), headers) == statuses(client("*"), headers) == {503}
    assert statuses(client(key="sesame"), headers | {"authorization": "Bearer sesame"}) == {503}
    assert "--allowed-origin" in client().delete("/v1/audio/voices/a", headers=headers).json()["error"]["message"]


@pytest.mark.parametrize(
    "headers",
    [
        {},
        *({"origin": f"http://{host}"} for host in ("voice.example:8080", "localhost:3000", "127.0.0.1", "[::1]:5")),
        {"origin": "https://proxy.example", "x-forwarded-host": "proxy.example"},
        {"origin": "https://proxy.example", "sec-fetch-site": "same-origin"},
    ],
)
def test_the_servers_own_page_loopback_pages_and_programs_pass(headers):
    assert statuses(client(), headers) == {503}


def test_an_allowed_page_passes_the_preflight_with_no_key_and_can_read_a_refusal():
    guarded = client("https://Other-Site.example:443/", key="sesame")
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
    preflight = guarded.options("/v1/audio/speech", headers=asking | {"origin": OTHER})
    refusal = guarded.post("/v1/audio/speech", headers={"origin": OTHER})
    assert (preflight.status_code, refusal.status_code) == (200, 401)
    assert [each.headers["access-control-allow-origin"] for each in (preflight, refusal)] == [OTHER] * 2
    for through in (guarded, client()):
        reply = through.options("/v1/audio/speech", headers=asking | {"origin": "https://third.example"})
        assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize("origin", ["app.example", "https://app.example/chat", "https://*.example", ""])
def test_an_origin_that_no_browser_would_send_stops_the_start(origin):
    with pytest.raises(SetupError, match="is not an origin"):
        client(origin)
