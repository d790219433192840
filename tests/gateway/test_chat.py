"""`/v1/chat/completions`, through the `openai` package."""

import base64
import io
from typing import Literal

import numpy as np
import pydantic
import pytest
import soundfile

from tests.support import files
from tests.support.gateway_fixtures import Talk, data_url, samples, streamed_response
from tests.support.reference import assert_same_audio

HI = [{"role": "user", "content": "Hi"}]
SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}, "seed": 1}
BRIEF = {"sampling_parameters": {"ignore_eos": True, "talker": {"min_tokens": 5, "max_tokens": 5}}}


def test_a_spoken_question_gets_a_spoken_answer_that_a_later_turn_can_name(cascade_api):
    question = base64.b64encode(cascade_api.speak("What is the capital of Italy?", response_format="mp3", seed=1))
    messages = [
        {
            "role": "user",
            "content": [{"type": "input_audio", "input_audio": {"data": question.decode(), "format": "mp3"}}],
        }
    ]
    [choice] = cascade_api.chat(
        messages=messages, max_tokens=12, **SPOKEN | {"audio": {"voice": "marin", "format": "wav"}}
    ).choices
    assert "Rome" in choice.message.audio.transcript
    assert soundfile.info(io.BytesIO(base64.b64decode(choice.message.audio.data))).duration > 1
    named, written = (
        cascade_api.chat(
            messages=[{"role": "assistant", **reply}, {"role": "user", "content": "Why?"}], max_tokens=1
        ).usage
        for reply in ({"audio": {"id": choice.message.audio.id}}, {"content": choice.message.content})
    )
    assert named == written


@pytest.mark.parametrize("tokens", [1, 2, 20])
def test_a_stream_adds_up_to_the_whole_reply_in_one_choice(omni_api, tokens):
    options = SPOKEN | {"max_completion_tokens": tokens, "temperature": 0, "extra_body": BRIEF}
    whole = omni_api.chat(**options)
    *chunks, last = omni_api.chat(**options, stream=True, stream_options={"include_usage": True})
    [message] = [choice.message for choice in whole.choices]
    deltas = [each.delta for chunk in chunks for each in chunk.choices]
    audio = [delta.to_dict().get("audio", {}) for delta in deltas]
    assert "".join(delta.content or "" for delta in deltas) == message.content == message.audio.transcript
    assert "".join(each.get("transcript", "") for each in audio) == message.content
    assert_same_audio(np.concatenate([samples(each.get("data", "")) for each in audio]), samples(message.audio.data), 1)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage, whole.usage.completion_tokens) == ([], whole.usage, tokens)


def test_the_default_is_text_and_what_agent_frameworks_send_is_taken(omni, omni_api):
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    steps = omni.client.status()["stages"]["talker"]["steps"]
    options = {"n": 1, "frequency_penalty": 0, "user": "u", "store": False, "tools": [], "metadata": {"a": "b"}}
    message = omni_api.chat(messages=messages, max_completion_tokens=5, **options).choices[0].message
    assert message.content == omni.client.chat(messages=messages, max_tokens=5, modalities=["text"]).result().text
    assert (message.audio, omni.client.status()["stages"]["talker"]["steps"]) == (None, steps)


def test_each_field_changes_the_reply(omni_api):
    def reply(**extra):
        message = omni_api.chat(
            extra_body={"max_tokens": 12, "seed": 1, "temperature": 2, "voice": "ethan"} | BRIEF | extra
        )
        return message.choices[0].message.content, message.choices[0].message.audio.data

    plain = reply()
    for change in ({"seed": 2}, {"temperature": 0}, {"top_p": 0.01}, {"top_k": 1}, {"stop": plain[0][-4:]}):
        assert reply(**change)[0] != plain[0], change
    stages = [{"detokenize": True}, {"temperature": 0, "seed": 7, "stop_token_ids": [2150]}, {"temperature": 0}]
    for change in ({"voice": None, "speaker": "aiden"}, {"speed": 2}, {"sampling_params_list": stages}):
        text, audio = reply(**change)
        assert (text, audio != plain[1]) == (plain[0], True), change


def test_penalties_and_a_bias_reach_the_model(omni, omni_api):
    plain = omni_api.chat(max_tokens=12, extra_body={"ignore_eos": True}).choices[0].message.content
    for change in ({"presence_penalty": -2}, {"frequency_penalty": -2}, {"logit_bias": {"70": 100}}):
        direct = omni.client.chat("Hello", max_tokens=12, ignore_eos=True, modalities=["text"], **change).result()
        reply = omni_api.chat(max_tokens=12, extra_body={"ignore_eos": True}, **change)
        assert reply.choices[0].message.content == direct.text != plain, change


def test_log_probabilities_are_the_same_whole_streamed_and_in_a_response(cascade_api):
    def tokens(logprobs):
        return [(each.token, each.bytes, len(each.top_logprobs)) for each in logprobs]

    asked = {"max_tokens": 4, "logprobs": True, "top_logprobs": 2}
    [whole] = cascade_api.chat(**asked).choices
    pieces = [chunk.choices[0].logprobs for chunk in cascade_api.chat(**asked, stream=True)]
    response = streamed_response(cascade_api, max_output_tokens=4, top_logprobs=2)
    assert "".join(each.token for each in whole.logprobs.content) == whole.message.content
    assert tokens(each for piece in pieces if piece for each in piece.content) == tokens(whole.logprobs.content)
    assert tokens(response.output[0].content[0].logprobs) == tokens(whole.logprobs.content)
    assert (len(whole.logprobs.content[0].top_logprobs), cascade_api.chat(max_tokens=1).choices[0].logprobs) == (
        2,
        None,
    )


def test_a_schema_and_a_named_tool_hold_on_every_route(cascade_api):
    class Answer(pydantic.BaseModel):
        colour: Literal["red", "green"]

    client = cascade_api.openai
    tool = {"name": "paint", "parameters": Answer.model_json_schema() | {"additionalProperties": False}}
    flat = {"tools": [{"type": "function", **tool}], "tool_choice": {"type": "function", "name": "paint"}}
    nested = {"type": "function", "function": {"name": "paint"}}
    [choice] = client.chat.completions.parse(model="gpt-4o", messages=HI, response_format=Answer).choices
    assert isinstance(choice.message.parsed, Answer)
    assert isinstance(client.responses.parse(model="gpt-4o", input="Hi", text_format=Answer).output_parsed, Answer)
    once = {"parallel_tool_calls": False}
    [choice] = cascade_api.chat(tools=[{"type": "function", "function": tool}], tool_choice=nested, **once).choices
    with Talk.open(cascade_api, output_modalities=["text"], **flat, **once) as talk:
        calls = [choice.message.tool_calls[0].function, *talk.ask("Hi").output]
    calls += cascade_api.respond(**flat, **once).output
    assert [call.name for call in calls if Answer.model_validate_json(call.arguments)] == ["paint"] * 3


def test_temperature_zero_reaches_the_thinker_only(omni_api):
    def speech(talker):
        parameters = {"ignore_eos": True, "talker": {"min_tokens": 5, "max_tokens": 5, **talker}}
        reply = omni_api.chat(max_tokens=4, temperature=0, **SPOKEN, extra_body={"sampling_parameters": parameters})
        return samples(reply.choices[0].message.audio.data)

    usual = speech({})
    assert_same_audio(speech({"temperature": 0.9}), usual, steps=1)  # chunks end where the load has them end
    assert np.abs(speech({"temperature": 0}).astype(int) - usual).max() > 100


def test_a_reply_that_stops_before_its_first_word_still_ends(omni_api):
    first = omni_api.chat(max_tokens=1, extra_body=BRIEF, **SPOKEN).choices[0].message.content
    [choice] = omni_api.chat(stop=first, **SPOKEN).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


def test_pictures_videos_and_their_sound_reach_the_model_the_same_each_time(omni, omni_api):
    def ask(kind, file, **extra):
        parts = [{"type": f"{kind}_url", f"{kind}_url": {"url": data_url(file)}}, {"type": "text", "text": "What?"}]
        reply = omni_api.chat(parts, max_tokens=6, extra_body=extra)
        return reply.choices[0].message.content, reply.usage.prompt_tokens

    frames = [files.pixels(seed) for seed in range(4)]
    hear = {"mm_processor_kwargs": {"use_audio_in_video": True}}
    loud = files.video(frames, sound=files.chirp(2))
    mute = files.video(frames)
    for kind, file in (("image", files.picture(frames[0])), ("audio", files.wav(files.chirp(1))), ("video", loud)):
        direct = omni.client.chat("What?", **{kind: file}, max_tokens=6, modalities=["text"]).result()
        assert ask(kind, file) == ask(kind, file) == (direct.text, direct.num_input_tokens)
    assert ask("video", loud, **hear)[1] > ask("video", loud)[1] == ask("video", mute, **hear)[1]
