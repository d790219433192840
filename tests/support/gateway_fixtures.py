"""Gateways on real uvicorn, in front of the session's servers."""

import base64
import json
import re
import socket
import subprocess
from contextlib import contextmanager

import httpx
import numpy as np
import openai
import psutil
import pytest
import torch
import transformers
from openai.types.realtime import RealtimeServerEvent
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from omnitriton.gateway.app import create_app
from omnitriton.gateway.server import run_gateway
from omnitriton.launch import repository
from omnitriton.launch.server import COMPLETE, listen
from omnitriton.loading.tokenizer import stand_in_tokenizer
from omnitriton.protocol.settings import Settings
from tests.support import servers
from tests.support.chains import spoken
from tests.support.launches import launched

TOOL = {"name": "weather", "description": "Today's weather", "parameters": {"type": "object"}}
ENDLESS = {"ignore_eos": True, "talker": {"ignore_eos": True, "max_tokens": 100_000}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
SENTENCES = [
    "The new manager asked a question about the public library before the meeting started, but nobody answered.",
    "My older brother wanted to visit a chocolate factory.",
]


class Gateway:
    def __init__(self, app, port, key):
        self.app = app
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        # Strict: every response must validate against the package's own types.
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120, _strict_response_validation=True
        )
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {key}"}, timeout=120)

    def speak(self, text="Good day.", voice=openai.omit, response_format="pcm", **extra):
        create = self.openai.audio.speech.create
        return create(model="tts-1", input=text, voice=voice, response_format=response_format, extra_body=extra).content

    def chat(self, content="Hello", **options):
        options.setdefault("messages", [{"role": "user", "content": content}])
        return self.openai.chat.completions.create(model="gpt-4o", **options)

    def respond(self, input="Hello", **options):
        return self.openai.responses.create(model="gpt-4o", input=input, **options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        wanted = [each for each in samples if each.name == f"omnitriton_gateway_{name}"]
        return sum(each.value for each in wanted if labels.items() <= each.labels.items())


class Talk:
    """A realtime session, and every event that it has had."""

    EVENT = TypeAdapter(RealtimeServerEvent)

    def __init__(self, connection):
        self.connection = connection
        self.events = []

    @classmethod
    @contextmanager
    def open(cls, api, query=None, **session):
        with api.openai.realtime.connect(
            model="gpt-realtime", extra_query=query or {}, websocket_connection_options={"max_queue": None}
        ) as connection:
            talk = cls(connection)
            talk.send("session.update", session={"type": "realtime", **session})
            assert [talk.next().type for _ in range(2)] == ["session.created", "session.updated"], talk.events
            yield talk

    def send(self, kind, **fields):
        self.connection.send({"type": kind, **fields})

    def say(self, audio, size=10**7):
        for at in range(0, len(audio), size):
            self.send("input_audio_buffer.append", audio=base64.b64encode(audio[at : at + size]).decode())

    def write(self, text):
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        self.send("conversation.item.create", item=item)

    def ask(self, text=None, **response):
        if text:
            self.write(text)
        self.send("response.create", response=response)
        return self.until("response.done").response

    def next(self):
        self.events.append(self.EVENT.validate_json(self.connection.recv_bytes()))
        return self.events[-1]

    def until(self, kind):
        while (event := self.next()).type != kind:
            assert event.type != "error", event
        return event

    def of(self, kind):
        return [event for event in self.events if event.type == kind]

    def audio(self):
        return np.concatenate([samples(b""), *(samples(each.delta) for each in self.of("response.output_audio.delta"))])


@contextmanager
def gateway(*servers, stall_seconds=60, grace=1, send_buffer=None, **options):
    app = create_app([server.url for server in servers], **options)
    app.state.warm = True
    with listen("127.0.0.1", 0) as listener, run_gateway(app, listener, grace, stall_seconds):
        if send_buffer:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_buffer)
        running = Gateway(app, listener.getsockname()[1], options.get("api_key") or "none")
        with running.openai, running.http:
            yield running


@contextmanager
def calling_server(folder):
    """A cascade with room for one `speech` stream, whose chat model answers everything with two calls to a tool."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=600, eos_token_id=599, **sizes))
    with torch.no_grad():  # the layers add nothing, so token 597 leads to the end, and any other leads to 597
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        model.model.embed_tokens.weight[:597, 0] = model.model.embed_tokens.weight[598:, 0] = 1
        model.model.embed_tokens.weight[597, 1] = model.lm_head.weight[597, 0] = model.lm_head.weight[599, 1] = 9
    model.save_pretrained(folder / "chat")
    calls = f"Let me look.<tool_call>{json.dumps(CALL)}</tool_call><tool_call>{json.dumps(CALL)}</tool_call>"
    # A model with no token for the marker counts as untrained, and its calls are held to a grammar.
    fixed = {"<tool_call>": 596, calls.replace(" ", "Ġ"): 597, "<|im_start|>": 598, "<|im_end|>": 599}
    stand_in_tokenizer(600, fixed).save_pretrained(folder / "chat")
    chosen = Settings(str(folder / "chat"), transcriber="openai/whisper-tiny", max_model_len=512)
    repository.build(folder / "models", chosen)
    config = folder / "models/speech/config.pbtxt"
    config.write_text(config.read_text().replace('"1024"', '"1"'))
    with servers.triton(folder / "models", flags=[COMPLETE]) as running:
        yield running


@contextmanager
def unread(api, route, body):
    """A client that sends a request, and has little room for the answer."""
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        client.connect(("127.0.0.1", api.port))
        head = f"POST /v1/{route} HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: "
        client.sendall(f"{head}{len(json.dumps(body))}\r\n\r\n{json.dumps(body)}".encode())
        yield client


def streamed_response(api, **options):
    """The last event's response, once the events before it are seen to be in order and to add up to it."""
    events = list(api.respond(stream=True, **options))
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for at, item in enumerate(response.output):
        added, *rest = [event for event in events if getattr(event, "output_index", None) == at]
        deltas = "".join(event.delta for event in rest if event.type.endswith(".delta") and event.item_id == item.id)
        assert (added.item.id, deltas) == (item.id, item.content[0].text if item.type == "message" else item.arguments)
    return response


def run_program(name, case, api, folder, environment="agents"):
    """Gives what one of the clients' programs printed."""
    program = [servers.ROOT / f".venv/{environment}/bin/python", servers.ROOT / f"tests/gateway/agents/with_{name}.py"]
    result = subprocess.run(
        [*program, case, f"127.0.0.1:{api.port}", "sesame", folder], capture_output=True, timeout=500
    )
    assert result.returncode == 0, result.stderr.decode()[-4000:]
    return json.loads(result.stdout)


def kill_stage(server, stage):
    [child] = [
        each for each in psutil.Process(server.process.pid).children() if f"/{stage}/" in " ".join(each.cmdline())
    ]
    child.kill()


def data_url(file):
    return f"data:application/octet-stream;base64,{base64.b64encode(file).decode()}"


def samples(pcm):
    return np.frombuffer(base64.b64decode(pcm) if isinstance(pcm, str) else pcm, np.int16)


def plain_words(text):
    return re.findall(r"[\w']+", text.lower())


@pytest.fixture(scope="session")
def sentences():
    """Each of SENTENCES, as samples at 24 kHz."""
    return spoken(*SENTENCES)


@pytest.fixture(scope="module")
def whisper_only(tmp_path_factory):
    """`omnitriton serve` on a Whisper alone. It is too slow to start for the default run."""
    with launched(tmp_path_factory.mktemp("whisper"), "openai/whisper-base") as running:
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
