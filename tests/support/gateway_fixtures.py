"""Gateways on real uvicorn, in front of the session's servers."""

from contextlib import contextmanager

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from omnitriton.gateway.app import create_app
from omnitriton.gateway.server import run_gateway
from omnitriton.launch.server import listen


class Gateway:
    def __init__(self, app, port, key):
        self.app, self.port, self.url = app, port, f"http://127.0.0.1:{port}"
        # Strict: every response must validate against the package's own types.
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120, _strict_response_validation=True
        )
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {key}"}, timeout=120)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        wanted = [each for each in samples if each.name == f"omnitriton_gateway_{name}"]
        return sum(each.value for each in wanted if labels.items() <= each.labels.items())


@contextmanager
def gateway(*servers, stall_seconds=60, **options):
    app = create_app([server.url for server in servers], **options)
    app.state.warm = True
    with listen("127.0.0.1", 0) as listener, run_gateway(app, listener, 1, stall_seconds):
        running = Gateway(app, listener.getsockname()[1], options.get("api_key", "none"))
        with running.openai, running.http:
            yield running


@pytest.fixture(scope="session")
def cascade_api(cascade):
    with gateway(cascade) as running:
        yield running


@pytest.fixture(scope="session")
def omni_api(omni):
    with gateway(omni) as running:
        yield running


@pytest.fixture(scope="session")
def cloning_api(cloning):
    with gateway(cloning) as running:
        yield running
