"""One `omnitriton serve` with split stages, tight limits and traces, from start to SIGTERM. The order matters."""

import json
import queue
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http

from omnitriton.client import Client, OmnitritonError
from omnitriton.protocol.topology import STAGES
from tests.support import files
from tests.support.chains import chat, local_chain, speech
from tests.support.collector import Parent, attributes, over_http
from tests.support.launches import launched, memory_capped, metric
from tests.support.reference import assert_same_audio, greedy
from tests.support.servers import infer, wait_for

DEPLOY = """
log_requests: true
max_model_len: 4096
limits:
  max_streams: 16
  max_idle_seconds: 2
  max_request_bytes: 400000
  max_json_depth: 10
  max_prompt_characters: 500
  max_speech_characters: 600
  max_media_files: 2
  max_media_seconds: 2
  max_input_pixels: 12288
stages:
  - {stage_id: 1, tensor_parallel_size: 2, subtalker_sampling_params: {do_sample: false}}
  - {stage_id: thinker, default_sampling_params: {max_tokens: 7, ignore_eos: true}}
"""
SHORT = greedy(8, 6)
PICTURE = files.picture(files.pixels(0))
BRIEF = {"modalities": ["text"], "max_tokens": 1}
ENDLESS = {"max_tokens": 4000, "ignore_eos": True, "talker": {"ignore_eos": True}}
ROUTE = "POST /v1/chat/completions"


@pytest.fixture(scope="module")
def collector():
    with over_http() as running:
        yield running


@pytest.fixture(scope="module")
def serve(tiny, tmp_path_factory, collector):
    (folder := tmp_path_factory.mktemp("serve")).joinpath("deploy.yaml").write_text(DEPLOY)
    flags = ["--deploy-config", "deploy.yaml", "--tensor-parallel-size", 2, "--enable-expert-parallel"]
    with launched(folder, tiny, *flags, OMNITRITON_MODEL="beaten", **collector.environment) as launch:
        yield launch


@pytest.fixture(scope="module")
def one_rank(tiny):
    return local_chain(tiny)


def test_ready_means_warm(serve):
    assert all(serve.client.status()["stages"][stage]["steps"] for stage in STAGES[1:])


@pytest.mark.parametrize("media", [{}, {"image": PICTURE, "audio": files.wav(files.chirp(1))}])
def test_two_ranks_give_the_tokens_and_audio_of_one(serve, one_rank, media):
    """The thinker is split by expert, and the talker by tensor."""
    assert [serve.client.status()["stages"][stage]["ranks"] for stage in ("thinker", "talker")] == [2, 2]
    split = serve.client.chat("Hello there", **media, **SHORT).result()
    [whole] = one_rank.run(chat("Hello there", **media, **SHORT))
    assert split.text == whole.text != ""
    assert_same_audio(split.audio, whole.audio)


def test_the_files_sampling_defaults_lie_under_a_requests_own(serve, one_rank):
    assert serve.client.chat("hi", modalities=["text"]).result().num_output_tokens == 7
    talker = {"max_tokens": 4, "temperature": 0}
    [expected] = one_rank.run(speech("hi", talker=talker, predictor={"temperature": 0}))
    assert_same_audio(serve.client.speak("hi", talker=talker).result().audio, expected.audio)


def nested(depth):
    return [
        {"type": "function", "function": {"name": "f", "parameters": json.loads("[" * (depth - 3) + "]" * (depth - 3))}}
    ]


def padded(size):
    """With its parameters, the request has this many bytes."""
    return PICTURE.ljust(size - len(json.dumps(BRIEF)), b"\0")


def frames(count):
    return files.video([files.pixels(0, 32, 32)] * count, fps=10)


@pytest.mark.parametrize(
    ("request_of", "limit", "error"),
    [
        (lambda n: {"image": padded(n)}, 400_000, "request: .*400001 bytes.*max_request_bytes"),
        (lambda n: {"text": "hi", "tools": nested(n)}, 10, "tools: .*11 levels.*max_json_depth"),
        (lambda n: {"text": "\xe9" * n}, 500, "text_input: .*501 characters.*max_prompt_characters"),
        (lambda n: {"image": [files.picture(files.pixels(0, 32, 32))] * n}, 2, "request: .*3 files.*max_media_files"),
        (lambda n: {"audio": files.wav(np.resize(files.chirp(1), n))}, 32_000, "audio: .*limit is 2 seconds"),
        (lambda n: {"video": frames(n)}, 21, "video: .*limit is 2 seconds"),
        (
            lambda n: {"image": files.picture(np.zeros((n, 128), np.uint8))},
            96,
            "image: .*12416 pixels.*max_input_pixels",
        ),
    ],
)
def test_a_limit_admits_its_value_and_refuses_the_next(serve, request_of, limit, error):
    with memory_capped(serve), Client(serve.url, timeout=120) as client:
        assert client.chat(**request_of(limit), **BRIEF).result().num_output_tokens == 1
        with pytest.raises(OmnitritonError, match=error):
            client.chat(**request_of(limit + 1), **BRIEF).result()


def test_the_limits_on_speech_hold_whole_and_live(serve):
    brief = {"talker": {"max_tokens": 1}}
    endless = {"talker": {"ignore_eos": True}}
    with memory_capped(serve), Client(serve.url, timeout=120) as client:
        assert len(client.speak("a " * 300, **brief).result().audio)
        for call in (partial(client.speak, "a " * 300 + "a"), partial(client.speak_live, ["a " * 300, "a"])):
            with pytest.raises(OmnitritonError, match=r"601 characters.*max_speech_characters"):
                call(**endless).result()
        unfinished = queue.SimpleQueue()
        with pytest.raises(OmnitritonError, match=r"no text came for 2 s \(max_idle_seconds\)"):
            client.speak_live(iter(unfinished.get, None)).result()
        unfinished.put(None)
    serve.wait_until_idle()


def test_one_id_follows_a_request_through_the_log_and_its_prompt_does_not(serve):
    infer(serve, "chat_unary", text_input="a secret plan", sampling_parameters=SHORT)
    wait_for(lambda: "chat_unary: request the_same_for_all#" in serve.log.read_text())
    lines = re.findall(r"INFO (\w+): request (the_same_for_all#\w+)", log := serve.log.read_text())
    assert {model for model, _ in lines} == {*STAGES, "chat_unary"}
    assert len({request for _, request in lines}) == 1
    assert "secret" not in log


def test_tritons_port_has_the_metrics(serve):
    def of_twin(name, **labels):
        return metric(serve, name, model="speech_unary", **labels)

    spoken = infer(serve, "speech_unary", text_input="hi", sampling_parameters={"talker": SHORT["talker"]})
    wait_for(lambda: of_twin("real_time_factor_count") == 1)
    assert of_twin("audio_seconds_total") == pytest.approx(len(spoken.as_numpy("audio_output")) / 24_000)
    assert of_twin("finished_total", reason="length") == of_twin("first_audio_seconds_count") == 1
    assert metric(serve, "finished_total", model="chat", reason="refused") == 7
    assert metric(serve, "first_text_seconds_sum", model="chat") > 0

    chunks = iter(serve.client.chat("go on", **ENDLESS))
    wait_for(lambda: metric(serve, "running_streams", model="talker") == 1)
    assert 0 < metric(serve, "cache_tokens_used", model="talker") < metric(serve, "cache_tokens", model="talker")
    assert metric(serve, "steps_total", model="thinker") > metric(serve, "step_seconds_total", model="thinker") > 0
    next(chunks), chunks.close()
    wait_for(lambda: metric(serve, "finished_total", model="chat", reason="cancelled") == 1)
    wait_for(lambda: metric(serve, "running_streams") == 0)


def spoken_chat(serve, parent, **more):
    body = {"messages": [{"role": "user", "content": "a secret plan"}], "modalities": ["text", "audio"], "stream": True}
    body |= {"audio": {"format": "pcm16"}, "sampling_parameters": SHORT} | more
    return httpx.stream("POST", f"{serve.gateway}/v1/chat/completions", json=body, headers=parent.headers, timeout=120)


def test_a_trace_goes_from_the_callers_span_through_the_gateway_the_front_and_every_stage(serve, collector):
    unsampled = Parent(sampled=False)
    parent = Parent()
    for each in (unsampled, parent):
        with spoken_chat(serve, each) as response:
            assert response.read().endswith(b"[DONE]\n\n")
    spans = collector.trace(parent, ROUTE, "chat", *STAGES)
    gateway = spans[ROUTE]
    front = spans["chat"]
    assert (gateway.parent_span_id, front.parent_span_id) == (parent.span_id, gateway.span_id)
    for stage in map(spans.get, STAGES):
        assert stage.parent_span_id == front.span_id
        assert front.start_time_unix_nano < stage.start_time_unix_nano < stage.end_time_unix_nano
        assert stage.end_time_unix_nano < front.end_time_unix_nano
    made = {event.name: event.time_unix_nano for event in spans["code2wav"].events}
    sent = {event.name: event.time_unix_nano for event in front.events}
    assert made["first Audio"] < sent["first audio"]
    assert attributes(front)["omnitriton.request_id"].startswith(response.headers["x-request-id"])
    assert attributes(spans["thinker"])["gen_ai.usage.output_tokens"] == 8
    assert attributes(gateway)["http.response.status_code"] == 200
    assert not collector.of(unsampled)
    assert "secret" not in str(collector.spans)


def test_spans_say_who_refused_and_that_a_caller_left(serve, collector):
    def reasons(parent, *names):
        spans = collector.trace(parent, ROUTE, *names)
        assert not any(span.status.code for span in spans.values())
        return [attributes(spans[name])["omnitriton.reason"] for name in names]

    with spoken_chat(serve, parent := Parent(), messages=[{"role": "user", "content": "a" * 501}]):
        assert reasons(parent, "chat") == ["refused"]
    with spoken_chat(serve, parent := Parent(), audio={"format": "pcm16", "voice": "nobody"}):
        assert reasons(parent, "chat", "encoder") == ["refused"] * 2
    with spoken_chat(serve, parent := Parent(), sampling_parameters=ENDLESS) as response:
        next(line for line in response.iter_lines() if '"data":' in line)
    assert reasons(parent, "chat", *STAGES) == ["cancelled", "stop", "cancelled", "cancelled", "cancelled"]


@pytest.mark.parametrize("protocol", [tritonclient.grpc, tritonclient.http])
@pytest.mark.parametrize("carrier", ["headers", "parameters"])
def test_a_triton_client_gives_its_span_as_a_header_or_a_parameter(serve, collector, protocol, carrier):
    parent = Parent()
    infer(serve, "chat_unary", protocol, {carrier: parent.headers}, text_input="hi", sampling_parameters=BRIEF)
    assert collector.trace(parent, "chat_unary", "encoder", "thinker")["chat_unary"].parent_span_id == parent.span_id


@pytest.mark.parametrize("victim", ["stage", pytest.param("rank", marks=pytest.mark.slow)])
def test_a_death_fails_its_streams_their_spans_and_health_and_the_server_comes_back(serve, collector, victim):
    restarts = serve.log.read_text().count("Restarting in")
    before = serve.client.chat("hi", **SHORT).result()
    chunks = iter(serve.client.chat("go on", **ENDLESS))
    next(chunk for chunk in chunks if len(chunk.audio))
    collector.spans.clear()
    talker = serve.models()["talker"]
    (talker if victim == "stage" else talker.children()[0]).kill()
    print(f"health failed {serve.wait_for_health(503):.1f} s after the {victim} was killed")
    with pytest.raises(OmnitritonError) as failure:
        list(chunks)
    assert "talker" in str(failure.value), serve.log.read_text()[-3000:]
    wait_for(lambda: any(span.name == "chat" and "talker" in span.status.message for span in collector.spans))
    wait_for(lambda: serve.log.read_text().count("Restarting in") == restarts + 1)
    serve.wait_for_health(200)
    with Client(serve.url) as client:
        assert_same_audio(client.chat("hi", **SHORT).result().audio, before.audio, steps=1)


def test_sigterm_finishes_sixteen_streams_and_leaves_nothing_behind(serve):
    talker = {"min_tokens": 100, "max_tokens": 100, "temperature": 0}
    body = json.dumps({"input": "hi", "response_format": "pcm", "sampling_parameters": {"talker": talker}}).encode()
    post = urllib.request.Request(f"{serve.gateway}/v1/audio/speech", body, {"content-type": "application/json"})
    with Client(serve.url) as client, ThreadPoolExecutor(16) as pool:
        expected = client.speak("hi", talker=talker).result().audio
        direct = [pool.submit(client.speak("hi", talker=talker).result) for _ in range(12)]
        over_http = [pool.submit(lambda: urllib.request.urlopen(post).read()) for _ in range(4)]
        wait_for(lambda: client.status()["stages"]["talker"]["streams"] == 16)
        with memory_capped(serve), pytest.raises(OmnitritonError, match=r"busy with 16 streams \(max_streams\)"):
            client.speak("me too").result()
        serve.process.terminate()
        wait_for(lambda: "Finishing the open streams" in serve.log.read_text())
        assert serve.health() == 503
        with pytest.raises(OmnitritonError, match="busy finishing its open streams"):
            client.chat("too late").result()
        assert not all(each.done() for each in direct)
        results = [each.result().audio for each in direct] + [
            np.frombuffer(each.result(), np.int16) for each in over_http
        ]
    for audio in results:
        assert_same_audio(audio, expected)
    assert serve.process.wait(120) == 0
    serve.assert_nothing_is_left()
