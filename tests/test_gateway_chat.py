"""`/v1/chat/completions`, through the `openai` package."""

import base64
import io

import numpy as np
import pytest
import soundfile

from support import files
from support.gateway_fixtures import data_url, samples
from support.reference import assert_same_audio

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
    [message], deltas = (
        [choice.message for choice in whole.choices],
        [each.delta for chunk in chunks for each in chunk.choices],
    )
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


def test_temperature_zero_reaches_the_thinker_only(omni_api):
    def speech(talker):
        parameters = {"ignore_eos": True, "talker": {"min_tokens": 5, "max_tokens": 5, **talker}}
        reply = omni_api.chat(max_tokens=4, temperature=0, **SPOKEN, extra_body={"sampling_parameters": parameters})
        return reply.choices[0].message.audio.data

    assert speech({}) == speech({"temperature": 0.9}) != speech({"temperature": 0})


def test_a_reply_that_stops_before_its_first_word_still_ends(omni_api):
    first = omni_api.chat(max_tokens=1).choices[0].message.content
    [choice] = omni_api.chat(stop=first, **SPOKEN).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


def test_pictures_videos_and_their_sound_reach_the_model_the_same_each_time(omni, omni_api):
    def ask(kind, file, **extra):
        parts = [{"type": f"{kind}_url", f"{kind}_url": {"url": data_url(file)}}, {"type": "text", "text": "What?"}]
        reply = omni_api.chat(parts, max_tokens=6, extra_body=extra)
        return reply.choices[0].message.content, reply.usage.prompt_tokens

    frames, hear = [files.pixels(seed) for seed in range(4)], {"mm_processor_kwargs": {"use_audio_in_video": True}}
    loud, mute = files.video(frames, sound=files.chirp(2)), files.video(frames)
    for kind, file in (("image", files.picture(frames[0])), ("audio", files.wav(files.chirp(1))), ("video", loud)):
        direct = omni.client.chat("What?", **{kind: file}, max_tokens=6, modalities=["text"]).result()
        assert ask(kind, file) == ask(kind, file) == (direct.text, direct.num_input_tokens)
    assert ask("video", loud, **hear)[1] > ask("video", loud)[1] == ask("video", mute, **hear)[1]
