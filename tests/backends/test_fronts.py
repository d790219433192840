"""The public models' contract, through the real server and plain Triton clients."""

import asyncio
import base64
import json
import urllib.error
import urllib.request

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from omnitriton.client import AsyncClient, OmnitritonError
from omnitriton.protocol.messages import Envelope, Failed, Message, decode_body, encode
from tests.support import files
from tests.support.reference import assert_same_audio, greedy
from tests.support.schemas import SCHEMAS, response_format
from tests.support.servers import infer

SHORT = greedy(6, 5)
SOUND = files.wav(files.chirp(1))
PICTURE = files.picture(files.pixels(0))


def post(server, path, body):
    with urllib.request.urlopen(f"http://{server.http}/v2/models/{path}", json.dumps(body).encode(), 120) as response:
        return response.read().decode()


@pytest.mark.parametrize("protocol", [tritonclient.grpc, tritonclient.http])
def test_the_unary_twins_give_what_the_streams_do(omni, protocol):
    chat = omni.client.chat("hi", image=PICTURE, **SHORT).result()
    result = infer(
        omni, "chat_unary", protocol, text_input="hi", image=base64.b64encode(PICTURE), sampling_parameters=SHORT
    )
    assert_same_audio(result.as_numpy("audio_output"), chat.audio, steps=1)
    ends = [
        result.as_numpy(name)[0] for name in ("text_output", "finish_reason", "num_input_tokens", "num_output_tokens")
    ]
    assert ends == [chat.text.encode(), b"length", chat.num_input_tokens, 6]

    spoken = {"seed": 3, "talker": {"max_tokens": 5}}
    result = infer(omni, "speech_unary", protocol, text_input="hi", ref_text="", sampling_parameters=spoken)
    assert_same_audio(result.as_numpy("audio_output"), omni.client.speak("hi", **spoken).result().audio, steps=1)

    result = infer(omni, "transcribe_unary", protocol, audio=SOUND, sampling_parameters={"max_tokens": 4})
    assert result.as_numpy("text_output")[0].decode() == omni.client.transcribe(SOUND, max_tokens=4).result().text != ""


def test_tritons_generate_routes_carry_text_audio_and_parameters(omni):
    expected = omni.client.chat(audio=SOUND, **SHORT).result()
    body = {"audio": base64.b64encode(SOUND).decode(), "sampling_parameters": json.dumps(SHORT), "stream": True}
    events = [json.loads(line[6:]) for line in post(omni, "chat/generate_stream", body).splitlines() if line]
    assert "".join(event.get("text_output", "") for event in events) == expected.text
    assert_same_audio(np.concatenate([event.get("audio_output", []) for event in events]), expected.audio, steps=1)
    assert events[-1]["finish_reason"] == "length"

    body = {"text_input": "hi", "max_tokens": 3, "temperature": 0.5, "modalities": "text"}
    assert json.loads(post(omni, "chat_unary/generate", body))["num_output_tokens"] == 3
    with pytest.raises(urllib.error.HTTPError) as refusal:
        post(omni, "chat_unary/generate", body | {"max_token": 3})
    assert (refusal.value.code, b"max_token" in refusal.value.read()) == (400, True)


def test_modalities_choose_the_outputs_and_text_alone_never_wakes_the_talker(omni):
    steps = omni.client.status()["stages"]["talker"]["steps"]
    written = omni.client.chat("hi", modalities=["text"], **SHORT).result()
    assert (bool(written.text), len(written.audio), omni.client.status()["stages"]["talker"]["steps"]) == (
        True,
        0,
        steps,
    )
    spoken = omni.client.chat("hi", modalities=["audio"], **SHORT).result()
    assert (spoken.text, len(spoken.audio)) == ("", 5 * 1920 - 555)


def test_status_says_what_the_model_can_do(omni):
    status = json.loads(json.loads(post(omni, "status/generate", {}))["status"])
    assert (status["healthy"], status["family"], status["voices"]) == (
        True,
        "qwen3_omni",
        ["ethan", "aiden", "chelsie"],
    )
    assert list(status["stages"]) == ["encoder", "thinker", "talker", "code2wav"]


def test_media_larger_than_an_envelope_arrive_whole(omni):
    large = files.pixels(3, 1024, 1024)
    raw, packed = (omni.client.chat(image=files.picture(large, kind), **SHORT).result() for kind in ("BMP", "PNG"))
    assert (raw.text, raw.num_input_tokens > 900) == (packed.text, True)


def message(part):
    return [{"role": "user", "content": [part]}]


BAD = [
    ("chat", {}, "text_input: the prompt is empty"),
    ("chat", {"text_input": " \n"}, "text_input: the prompt is empty"),
    ("chat", {"text_input": b"\xff\xfe"}, "text_input: the text is not UTF-8"),
    ("chat", {"text_input": " one" * 5000}, "text_input: the prompt has 5275 tokens, and the context holds 4096"),
    ("chat", {"text_input": "a", "messages": "[]"}, "messages: send either"),
    ("chat", {"messages": "[]"}, "messages: the prompt is empty"),
    ("chat", {"messages": "[" * 100_000}, "messages: "),
    ("chat", {"messages": [{"role": "king", "content": "a"}]}, r"messages: .*king.*\[0\]\.role"),
    ("chat", {"messages": message({"type": "text"})}, r"messages\[0\]\.content\[0\]: .* needs the key text"),
    (
        "chat",
        {"messages": message({"type": "image_url", "image_url": {"url": "cat.png"}})},
        "image_url: the server fetches nothing",
    ),
    (
        "chat",
        {"messages": message({"type": "input_audio", "input_audio": {"data": "AAAA"}})},
        r"\[0\]\.input_audio: the file is damaged",
    ),
    ("chat", {"audio": b"not a sound"}, "audio: the file is damaged, or is not WAV"),
    ("chat", {"audio": SOUND[:30]}, "audio: the file is damaged"),
    ("chat", {"audio": files.wav(np.zeros(0, np.int16))}, "audio: the file holds no sound"),
    ("chat", {"audio": files.wav(np.full(999, np.nan, np.float32))}, "audio: .* not numbers"),
    ("chat", {"audio": files.wav(np.zeros(400 * 8000, np.int16), 8000)}, "audio: the prompt has 54.. tokens"),
    ("chat", {"image": PICTURE[:200]}, "image: the file is damaged"),
    ("chat", {"image": SOUND}, "image: the file is damaged, or is not PNG"),
    ("chat", {"image": files.picture(np.zeros((1, 900, 3), np.uint8))}, "image: .*aspect ratio"),
    ("chat", {"video": SOUND}, "video: the file holds no video"),
    ("chat", {"text_input": "a", "voice": "bob"}, "voice: there is no voice 'bob'; choose from ethan, aiden, chelsie"),
    ("chat", {"text_input": "a", "tools": [{"name": "f"}]}, "tools: .*function"),
    ("chat", {"text_input": "a", "sampling_parameters": "{oops"}, "sampling_parameters: JSON is malformed"),
    ("chat", {"text_input": "a", "sampling_parameters": {"temprature": 1}}, "unknown field `temprature`"),
    ("chat", {"text_input": "a", "sampling_parameters": {"talker": {"top_p": 2}}}, r"talker\.top_p"),
    ("chat", {"text_input": "a", "sampling_parameters": {"temperature": "nan"}}, "temperature"),
    ("chat", {"text_input": "a", "sampling_parameters": {"min_tokens": 3, "max_tokens": 2}}, "min_tokens: is greater"),
    ("speech", {"text_input": ""}, "text_input: there is no text"),
    ("speech", {"text_input": "a", "voice": "bob"}, "voice: there is no voice"),
    ("speech", {"text_input": "a", "ref_audio": SOUND}, "ref_audio: this qwen3_omni checkpoint does not take"),
    ("speech", {"text_input": "a", "sampling_parameters": {"max_tokens": 2}}, r"talker\.max_tokens limits speech"),
    ("transcribe", {"language": "en"}, "audio: there is no audio"),
]


@pytest.mark.parametrize(("model", "inputs", "error"), BAD, ids=[f"{model} {error}" for model, _, error in BAD])
def test_bad_input_names_its_field(omni, model, inputs, error):
    with pytest.raises(InferenceServerException, match=error) as refusal:
        infer(omni, f"{model}_unary", **inputs)
    assert refusal.value.status() == "StatusCode.INVALID_ARGUMENT"


def test_other_streams_do_not_notice_bad_requests_bad_envelopes_or_hang_ups(omni):
    long = greedy(40, 60)
    expected = omni.client.chat("carry on", **long).result()
    bystander = omni.client.chat("carry on", **long)
    with pytest.raises(OmnitritonError, match="audio: "):
        next(iter(omni.client.chat(audio=b"junk!")))
    with pytest.raises(InferenceServerException, match="not an envelope"):
        omni.envelope("voice_chain", b"junk")
    answer = omni.envelope(
        "thinker", encode(Envelope("stranger", "thinker", [Message("front", "thinker", "s", b"junk")]))
    )
    assert isinstance(decode_body(answer.messages[0].payload), Failed)
    for chunk in omni.client.chat("never mind", talker={"ignore_eos": True}):
        if len(chunk.audio):
            break
    reply = bystander.result()
    assert reply.text == expected.text
    assert_same_audio(reply.audio, expected.audio, steps=1)
    omni.wait_until_idle()


def test_a_schema_and_log_probabilities_reach_a_client(omni):
    asked = {"response_format": response_format(SCHEMAS["shape"]), "logprobs": True, "top_logprobs": 2}
    reply = omni.client.chat("Draw", modalities=["text"], **asked).result()
    assert json.loads(reply.text)["kind"] in ("dot", "line")
    assert "".join(each["token"] for each in reply.logprobs) == reply.text
    assert {len(each["top_logprobs"]) for each in reply.logprobs} == {2}
    whole = infer(omni, "chat_unary", text_input="Draw", sampling_parameters=asked | {"modalities": ["text"]})
    assert "".join(each["token"] for each in json.loads(whole.as_numpy("logprobs")[0])) == reply.text


def test_tools_and_earlier_calls_reach_the_prompt_whatever_numbers_they_hold(omni):
    function = {"name": "count", "parameters": {"maximum": 10**30}}
    called = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "count", "arguments": {"n": 10**30}}}],
    }
    messages = [{"role": "user", "content": "count"}, called, {"role": "tool", "content": "done"}]
    plain, equipped = (
        omni.client.chat(messages=messages, tools=tools, modalities=["text"], max_tokens=1).result()
        for tools in (None, [{"type": "function", "function": function}])
    )
    assert equipped.num_input_tokens > plain.num_input_tokens + 30


def test_a_refused_stream_is_read_to_its_end_and_not_cancelled(omni):
    async def refused():
        async with AsyncClient(omni.url) as client:
            stream = client.speak("Hi", voice="nobody")
            with pytest.raises(OmnitritonError, match="voice"):
                await stream.result()
            return await stream._call.code()

    def refused_blocking():
        stream = omni.client.speak("Hi", voice="nobody")
        with pytest.raises(OmnitritonError, match="voice"):
            stream.result()
        return stream._call.code()

    assert {code for _ in range(20) for code in (asyncio.run(refused()), refused_blocking())} == {grpc.StatusCode.OK}
