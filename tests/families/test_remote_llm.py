"""The cascade's stages in this process, in front of an OpenAI-compatible server that follows a script."""

import asyncio
import base64
import io
import json
import threading
import time

import pytest
from msgspec.structs import replace
from PIL import Image

from omnitriton.backends.fronts import parsing
from omnitriton.families import registry
from omnitriton.families.remote_llm.thinker import RemoteThinker
from omnitriton.launch import repository
from omnitriton.launch.server import free_port
from omnitriton.protocol import settings
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import Close, Done, Speech, Text, ToolCalls
from omnitriton.stages.worker import Port
from tests.support import files
from tests.support.chains import chat, inputs
from tests.support.chat_models import write_chat_model
from tests.support.remote_llms import DONE, data, event, failure, is_over, remote_chain, scripted_llm
from tests.support.servers import wait_for
from tools.checkpoints import tts_presets

KEY = "sk-not-for-anyone"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
URL = "http://127.0.0.1:9/v1"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OMNITRITON_LLM_API_KEY", f"{KEY}\n")


@pytest.fixture
def llm():
    with scripted_llm() as running:
        yield running


@pytest.fixture
def chain(llm):
    with remote_chain(llm.url) as running:
        yield running


def endless(piece):
    while True:
        yield piece
        time.sleep(0.01)


def test_text_reaches_the_caller_and_the_talker_as_it_is_written(llm, chain):
    heard = threading.Event()

    def script(_):
        yield ": a comment\n\n" + event(role="assistant", content=None) + event(reasoning_content="Hm.")
        first = event(content="Olá\u2028").encode()
        yield from (first[at : at + 1] for at in range(len(first)))
        heard.wait(60)
        yield event("length", content="there").replace("\n", "\r\n").replace("data: ", "data:")
        yield data({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}) + DONE

    llm.script = script
    _, trace = chain.start(replace(chat("Hi"), voice="ljspeech"), "thinker")
    chain.until(lambda: trace.text)
    assert trace.text == "Olá\u2028"
    heard.set()
    chain.until(lambda: is_over(trace))
    opening, *spoken = (body for _, to, body in trace.sent if to == "talker")
    assert (type(opening), opening.live, opening.voice) == (Speech, True, "ljspeech")
    assert spoken == [Text("Olá\u2028"), Text("there"), Close()]
    assert trace.bodies(Done, "front") == [Done("length", False, (7, 2))]
    [(path, headers, body)] = llm.requests
    assert (path, headers["Authorization"]) == ("/v1/chat/completions", f"Bearer {KEY}")
    messages = [{"role": "user", "content": "Hi"}]
    assert body == {"model": "big", "messages": messages, "stream": True, "stream_options": {"include_usage": True}}


def test_a_requests_parameters_go_over_the_operators_and_log_probabilities_come_back(llm):
    same = {"temperature": 0, "seed": 0, "top_k": 4, "logit_bias": {"5": -100}, "presence_penalty": 1, "logprobs": True}
    same["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}
    logprobs = {"content": [{"token": "{}", "logprob": -0.5, "bytes": None, "top_logprobs": []}]}
    llm.script = lambda _: [data({"choices": [{"delta": {"content": "{}"}, "logprobs": logprobs}]}), DONE]
    extra = {"temperature": 1, "max_tokens": 99, "reasoning_effort": "low", "stream_options": None}
    with remote_chain(llm.url, llm_extra_body=json.dumps(extra)) as chain:
        trace = chain.ask(chat("Hi", max_tokens=5, stop="x", tool_choice="auto", speed=2, **same))
    body = llm.requests[0][2]
    ours = {"model": "big", "messages": body["messages"], "stream": True}
    assert body == ours | same | {"max_tokens": 5, "stop": ["x"], "reasoning_effort": "low"}
    assert [each.logprob for each in trace.bodies(Text, "front")[0].logprobs] == [-0.5]


@pytest.mark.parametrize("second", [1, 0, None])
def test_tool_calls_come_back_whole_and_their_results_go_with_matching_ids(llm, chain, second):
    llm.script = lambda _: [
        event(tool_calls=[{"index": 0, "id": "a", "function": {"name": "weather", "arguments": '{"city":'}}]),
        event(tool_calls=[{"index": 0, "function": {"arguments": '"Oslo"}'}}]),
        event(tool_calls=[{"index": second, "id": "b", "function": {"name": "weather"}}]),
        event("tool_calls"),
    ]
    choice = {"tool_choice": {"type": "function", "function": {"name": "weather"}}, "parallel_tool_calls": False}
    trace = chain.ask(parsing.chat(inputs(choice, text_input="Rain?", tools=json.dumps(TOOLS))))
    calls = json.loads(trace.bodies(ToolCalls, "front")[0].json)
    assert [(call["id"], call["function"]["arguments"]) for call in calls] == [("a", '{"city":"Oslo"}'), ("b", "{}")]
    assert trace.bodies(Done, "front")[0].reason == "tool_calls"
    assert (choice | {"tools": TOOLS}).items() <= llm.requests[0][2].items()

    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "ba"]
    messages = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "tool_calls": calls}, *results]
    chain.ask(parsing.chat(inputs({}, messages=json.dumps(messages), tools=json.dumps(TOOLS))))
    _, asked, *answers = llm.requests[1][2]["messages"]
    functions = {call["id"]: call["function"] for call in asked["tool_calls"]}
    answered = {answer["content"]: functions[answer["tool_call_id"]] for answer in answers}
    assert answered == {call["id"]: call["function"] for call in calls}


@pytest.mark.parametrize("piece", [event(content="on "), ": nothing yet\n\n"])
def test_cancelling_hangs_up_on_the_llm(llm, chain, piece):
    llm.script = lambda _: endless(piece)
    stream, _ = chain.start(chat("Go on."), "thinker")
    chain.until(lambda: llm.requests)
    chain.abort(stream)
    chain.until(lambda: llm.hang_ups)
    assert not chain.loops["thinker"].streams


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((400, '{"error": {"message": "too long"}}'), "text_input: the LLM refused the request: too long"),
        ((401, f"Incorrect key {KEY[:8]}***"), "answered 401: check OMNITRITON_LLM_API_KEY"),
        ((500, f"no luck with\nBearer {KEY}"), "answered 500: no luck with Bearer [key]"),
        ((307, ""), "answered 307"),
        ((200, "{}"), "answered with application/json, not a stream"),
        ([event(content="Half")], "broke off before its end"),
        ([event(content="Half"), data({"error": {"message": f"{KEY} ran out"}})], "the LLM failed: [key] ran out"),
        (["data: {oops\n\n"], "an event that is not OpenAI's"),
        ([b'data: {"choices": [{"delta": {"content": "\xff"}}]}\n\n'], "an event that is not OpenAI's"),
        (["data: " + "x" * (5 << 20)], "the connection to the LLM broke"),
    ],
    ids=range(10),
)
def test_a_failure_is_named_without_the_key_and_the_next_request_works(llm, chain, caplog, answer, message):
    working = llm.script
    llm.script = lambda _: answer
    failed = failure(chain.ask(chat("Hi")))
    assert message in failed.message
    assert failed.callers_fault == ("refused" in message)
    assert KEY[:8] not in failed.message + caplog.text
    llm.script = working
    assert chain.ask(chat("Hi")).text == "Fine."


def test_an_llm_that_stalls_or_is_absent_fails_the_request(llm):
    llm.script = lambda _: endless(": still here\n\n")
    with remote_chain(llm.url, llm_timeout=0.3) as chain:
        assert "wrote nothing for 0.3 s (llm_timeout)" in failure(chain.ask(chat("Hi"))).message
        assert chain.workers["thinker"].counters() == {"llm_requests": 1, "llm_failures": 1}
    with remote_chain(f"http://127.0.0.1:{free_port()}/v1") as chain:
        assert "the LLM cannot be reached" in failure(chain.ask(chat("Hi"))).message


def test_recordings_go_as_words_and_pictures_upright_and_within_the_budget(llm):
    exif = Image.Exif()
    exif[274] = 6  # on its side
    Image.new("RGB", (400, 200), "red").save(photo := io.BytesIO(), "TIFF", exif=exif)
    options = {"transcriber": "openai/whisper-tiny", "image_pixel_budget": 20_000}
    with remote_chain(llm.url, ("encoder", "thinker"), **options) as chain:
        trace = chain.ask(chat("What?", photo.getvalue(), files.wav(files.chirp(1) * 0), modalities=["text"]))
        assert "image: the file is damaged" in failure(chain.ask(chat("What?", photo.getvalue()[:200]))).message
    assert (trace.text, trace.bodies(Speech, "talker")) == ("Fine.", [])
    picture, question = llm.requests[0][2]["messages"][0]["content"]
    kind, encoded = picture["image_url"]["url"].split(",")
    sent = Image.open(io.BytesIO(base64.b64decode(encoded)))
    assert (kind, sent.size, dict(sent.getexif())) == ("data:image/jpeg;base64", (100, 200), {})
    assert question == {"type": "text", "text": "What?"}


def test_the_key_is_in_no_file_of_a_built_repository(tmp_path):
    repository.build(tmp_path, repository.resolve(llm_url=URL, llm_model="big"))
    written = "".join(file.read_text() for file in tmp_path.rglob("*") if file.is_file())
    assert URL in written
    assert KEY not in written


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"llm_url": f"https://me:{KEY}@host/v1"}, "llm_url: .* set OMNITRITON_LLM_API_KEY"),
        ({"llm_url": f"https://host/v1?key={KEY}"}, "llm_url: .* set OMNITRITON_LLM_API_KEY"),
        ({"llm_api_key": KEY}, "unknown field `llm_api_key`"),
        ({"llm_url": "host:8000"}, "llm_url: expected a base URL"),
        ({"llm_url": None}, "llm_url: .* mean nothing without it"),
        ({"llm_model": None}, "llm_model: name the model"),
        ({"llm_url": "grpc://host:8001"}, "llm_tokenizer: "),
        ({"llm_url": "grpc://host:8001/vllm"}, "with the model's name in llm_model"),
        ({"llm_extra_body": "[]"}, "llm_extra_body: "),
    ],
)
def test_a_setting_that_cannot_work_is_named(values, message):
    with pytest.raises(SetupError, match=message) as raised:
        settings.parse({"llm_url": URL, "llm_model": "big"} | values)
    assert KEY not in str(raised.value)


def test_the_model_beside_a_remote_llm_is_the_one_that_speaks(tmp_path):
    remote = {"llm_url": URL, "llm_model": "big"}
    with pytest.raises(SetupError, match="is not a speech model"):
        registry.load(settings.Settings(str(write_chat_model(tmp_path, "llama")), **remote))
    (tmp_path / "config.json").write_text(json.dumps(tts_presets.qwen3_tts("custom_voice", tiny=True)))
    family = registry.load(settings.Settings(str(tmp_path), load_format="dummy", **remote))
    assert (family.capabilities.model, family.speaker.capabilities.family) == ("big", "qwen3_tts")
    assert family.need("thinker") is None


def test_a_cancellation_that_comes_together_with_a_piece_is_not_lost():
    jobs = []
    ended = []

    class Llm:
        async def reply(self, _):
            wait_for(lambda: jobs)
            try:
                jobs[0].release()
                yield Text("One")
                await asyncio.Event().wait()
            finally:
                ended.append(True)

        async def close(self):
            pass

    thinker = RemoteThinker(Llm(), timeout=600)
    jobs.append(thinker.open(Port("thinker", lambda *_: None, id, id), chat("Hi", modalities=["text"])))
    wait_for(lambda: ended, seconds=10)
    thinker.close()
