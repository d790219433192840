"""A tiny Qwen3-Omni, through the real server, against transformers."""

import base64
import json

import numpy as np
import pytest

from omnitriton.backends.fronts import parsing
from omnitriton.protocol.topology import STAGES
from tests.support import files
from tests.support.reference import assert_same_audio, greedy

TOKENS = 9
FRAMES = 30  # the speech outlasts its text, and the codec's window
SOUND = files.chirp(2.3)
OTHER_SOUND = files.chirp(0.7, pitch=500)
PICTURES = [files.pixels(1), files.pixels(2, 128, 64)]
FRAMES_OF_VIDEO = np.stack([files.pixels(seed) for seed in range(6)])


def part(kind, data):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": f"data:;base64,{base64.b64encode(data).decode()}"}}


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


AUDIO = part("audio", files.wav(SOUND))
IMAGES = [part("image", files.picture(each)) for each in PICTURES]
CASES = {
    "text": ([user("what can you say")], {}),
    "turns": (
        [{"role": "system", "content": "be kind"}, user("one"), {"role": "assistant", "content": "two"}, user("six")],
        {},
    ),
    "audio": ([user(AUDIO, "who was that")], {"audio": [SOUND]}),
    "image": ([user(IMAGES[0], "and", IMAGES[1], "are they alike")], {"images": PICTURES}),
    "video": ([user(part("video", files.video(FRAMES_OF_VIDEO)), "what goes on")], {"videos": [FRAMES_OF_VIDEO]}),
    "video with sound": (
        [user(part("video", files.video(FRAMES_OF_VIDEO, sound=SOUND)), "what goes on")],
        {"videos": [FRAMES_OF_VIDEO], "audio": [SOUND], "use_audio_in_video": True},
    ),
    "media in two turns": (
        [user(IMAGES[0]), {"role": "assistant", "content": "a map"}, user(AUDIO, "and now")],
        {"images": PICTURES[:1], "audio": [SOUND]},
    ),
}


def for_transformers(messages):
    def plain(each):
        return each if each["type"] == "text" else {"type": each["type"].removesuffix("_url")}

    return [m if isinstance(m["content"], str) else m | {"content": [*map(plain, m["content"])]} for m in messages]


@pytest.mark.parametrize("case", CASES)
def test_tokens_codes_and_samples_are_transformers_own(omni, reference, case):
    messages, media = CASES[case]
    expected = reference.run(for_transformers(messages), TOKENS, FRAMES, **media)
    parameters = greedy(TOKENS, FRAMES, use_audio_in_video=media.get("use_audio_in_video", False))

    reply = omni.client.chat(messages=messages, **parameters).result()
    inputs = {"messages": [json.dumps(messages).encode()], "sampling_parameters": [json.dumps(parameters).encode()]}
    inside = omni.trace(parsing.chat(parsing.Inputs(inputs)), STAGES[:3])  # this time from the prefix cache

    assert (reply.text, reply.num_input_tokens, reply.num_output_tokens) == (
        expected.text,
        len(expected.prompt),
        TOKENS,
    )
    assert inside.tokens == expected.tokens
    assert inside.codes == expected.codes
    assert len(expected.codes) == FRAMES
    assert_same_audio(reply.audio, expected.audio)


@pytest.mark.parametrize("voice", ["Chelsie", "aiden"])
def test_each_voice_is_transformers_own(omni, reference, voice):
    expected, usual = (reference.run([user("hello")], 3, 5, voice=name) for name in (voice, "ethan"))
    assert_same_audio(omni.client.chat("hello", voice=voice, **greedy(3, 5)).result().audio, expected.audio)
    assert np.abs(expected.audio - usual.audio).max() > 1000


@pytest.mark.parametrize(("tokens", "frames"), [(1, 1), (2, 2), (20, 3), (1, 24), (2, 25)])
def test_the_shortest_replies_lose_nothing(omni, reference, tokens, frames):
    expected = reference.run([user("hello")], tokens, frames)
    reply = omni.client.chat("hello", **greedy(tokens, frames)).result()
    assert (reply.text, reply.finish_reason) == (expected.text, "length")
    assert_same_audio(reply.audio, expected.audio)


def test_media_inputs_mean_the_same_as_parts_of_a_message(omni):
    parameters = greedy(4, 3)
    direct = omni.client.chat(
        "hm", audio=files.wav(SOUND), image=[*map(files.picture, PICTURES)], **parameters
    ).result()
    in_message = omni.client.chat(messages=[user(*IMAGES, AUDIO, "hm")], **parameters).result()
    other = omni.client.chat(
        "hm", audio=files.wav(OTHER_SOUND), image=files.picture(PICTURES[0]), **parameters
    ).result()
    assert direct.text == in_message.text != other.text


def test_a_clip_with_no_sound_is_still_answered(omni):
    clip = files.video(FRAMES_OF_VIDEO, lossless=False)
    asked, plain = (
        omni.client.chat(video=clip, **greedy(4, 2, use_audio_in_video=on)).result() for on in (True, False)
    )
    assert asked.text == plain.text != ""


def test_only_a_spoken_reply_gets_the_makers_system_prompt(omni, reference):
    bare = reference.run([user("hello")], 3, 1, system=None)
    written = omni.client.chat("hello", modalities=["text"], **greedy(3, 1)).result()
    assert (written.text, written.num_input_tokens) == (bare.text, len(bare.prompt))
    assert omni.client.chat("hello", **greedy(3, 1)).result().num_input_tokens > len(bare.prompt) + 40
