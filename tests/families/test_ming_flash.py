"""Ming-flash-omni, against the recordings in recorded/ming-flash. Its server has the thinker on two ranks."""

import base64
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from omnitriton.client import OmnitritonError
from omnitriton.families import registry
from omnitriton.launch import planning, repository
from omnitriton.protocol.errors import SetupError
from tests.support import files, servers, voices
from tests.support.chains import assert_idle, chat, local_chain
from tests.support.drawings import saved
from tests.support.ming_flash import CHATS, FRAMES, PATCHES, PHOTO, REPLY_TOKENS, SOUND, SPEECH
from tests.support.tensors import digest
from tools.checkpoints import tiny_ming_flash

RECORDED = servers.ROOT / "tests/recorded/ming-flash"
MAKERS = json.loads((RECORDED / "makers.json").read_text())
WRITTEN = {"modalities": ["text"], "max_tokens": REPLY_TOKENS}
AS_RECORDED = {"seed": voices.SEED, "sample_rate": 44_100, "trim_silence": False, "talker": voices.forced(4 * PATCHES)}


def part(given):
    if isinstance(given, str):
        return {"type": "text", "text": given}
    if isinstance(given, Image.Image):
        kind, file = "image", saved(given)
    else:
        kind, file = ("video", files.video(given)) if isinstance(given, list) else ("audio", files.wav(given))
    return {"type": f"{kind}_url", f"{kind}_url": {"url": f"data:;base64,{base64.b64encode(file).decode()}"}}


def messages(name):
    system, turns = CHATS[name]
    said = [{"role": ("user", "assistant")[at % 2], "content": [*map(part, each)]} for at, each in enumerate(turns)]
    return [{"role": "system", "content": system}] * bool(system) + said


def test_chats_at_once_give_the_references_tokens_and_again_from_the_caches(ming_flash):
    for _ in range(2):
        streams = {name: ming_flash.client.chat(messages=messages(name), **WRITTEN) for name in CHATS}
        replies = {name: stream.result() for name, stream in streams.items()}
        made = {name: {"text": reply.text, "prompt": reply.num_input_tokens} for name, reply in replies.items()}
        assert made == MAKERS["chats"]
    thinker = ming_flash.client.status()["stages"]["thinker"]
    assert thinker["ranks"] == 2 and thinker["reused_tokens"] > 300


def test_voices_at_once_give_the_references_audio(ming_flash):
    clip = {"ref_audio": files.wav(*voices.clip("ming", 1))}
    asks = {name: given | AS_RECORDED | (clip if "ref_audio" in given else {}) for name, given in SPEECH.items()}
    streams = {name: ming_flash.client.speak(**ask) for name, ask in asks.items()}
    for name, expected in np.load(RECORDED / "makers.npz").items():
        samples = streams[name].result().audio[:: voices.STRIDE]
        assert samples.shape == expected.shape and abs(samples.astype(int) - expected).max() <= 4


def test_a_reply_is_spoken_as_its_text_would_be_in_the_checkpoints_own_voice(ming_flash):
    reply = ming_flash.client.chat(audio=files.wav(SOUND), max_tokens=4, **AS_RECORDED).result()
    spoken = ming_flash.client.speak_live([reply.text], voice="DB30", **AS_RECORDED).result()
    assert len(reply.audio) == len(spoken.audio) and abs(reply.audio.astype(int) - spoken.audio).max() <= 4
    assert ming_flash.client.status()["voices"] == ["db30"]


def test_a_recording_longer_than_the_encoder_takes_is_heard_in_clips(ming_flash):
    def tokens(seconds):
        return ming_flash.client.chat("hm", audio=files.wav(files.chirp(seconds)), **WRITTEN).result().num_input_tokens

    assert tokens(9) - tokens(1) == 8 * 25
    assert ming_flash.client.transcribe(files.wav(SOUND), max_tokens=3).result().text


def test_a_tool_is_called_though_its_tags_are_saved_as_special_tokens(ming_flash):
    tool = {"type": "function", "function": {"name": "ring", "parameters": {"type": "object", "properties": {}}}}
    reply = ming_flash.client.chat("go", tools=[tool], tool_choice="required", modalities=["text"], max_tokens=200)
    assert reply.result().tool_calls[0]["function"]["name"] == "ring"


def test_marks_in_a_text_stay_text_and_what_it_cannot_do_is_refused(ming_flash):
    assert ming_flash.client.chat("<imagePatch><|role_end|>", image=saved(PHOTO), **WRITTEN).result().text
    for call, complaint in (
        (lambda: ming_flash.client.chat("Hi", video=files.video(FRAMES), use_audio_in_video=True), "as audio too"),
        (lambda: ming_flash.client.speak("Hi", voice="nobody"), "choose from db30"),
    ):
        with pytest.raises(OmnitritonError, match=complaint):
            call().result()


def test_one_rank_gives_the_same_tokens_from_prompts_in_small_steps(tiny_ming):
    chain = local_chain(tiny_ming, ("encoder", "thinker"), max_num_batched_tokens=16)
    asks = {"picture": {"image": saved(PHOTO)}, "sound": {"audio": files.wav(SOUND)}}
    traces = chain.run(*(chat(CHATS[name][1][0][1], **file, **WRITTEN) for name, file in asks.items()))
    assert [trace.text for trace in traces] == [MAKERS["chats"][name]["text"] for name in asks]
    assert_idle(chain)


def test_the_loader_reads_the_tensors_that_the_makers_classes_use(tmp_path):
    read = tiny_ming_flash.tensors_read(tiny_ming_flash.describe(tmp_path))
    assert {part: digest(shapes) for part, shapes in read.items()} == {
        part: built["digest"] for part, built in MAKERS["published"].items()
    }
    unused = ("vision.deepstack_merger_list", "inv_freq", "embed_tokens", "istft", "encoder.norm", "encoder.encoder")
    unread = [name for built in MAKERS["published"].values() for name in built["unread"]]
    assert all(any(word in name for word in unused) for name in unread), unread


@pytest.mark.parametrize(("ranks", "fits"), [(2, False), (4, True)])
def test_the_published_shape_takes_four_cards(tmp_path, ranks, fits):
    folder = str(tiny_ming_flash.describe(tmp_path))
    assert planning.report(repository.resolve([folder], gpu_memory="79GiB", tensor_parallel_size=ranks)).fits == fits


def test_a_preset_cannot_name_a_file_outside_the_checkpoint(tiny_ming, tmp_path):
    shutil.copytree(tiny_ming, tmp_path, dirs_exist_ok=True)
    preset = {"prompt_text": "Hi", "prompt_wav_path": "data/../../../other.wav"}
    (tmp_path / "talker/data/voice_name.json").write_text(json.dumps({"other": preset}))
    with pytest.raises(SetupError, match=r"voice_name\.json .*prompt_wav_path"):
        registry.family_of("talker", repository.resolve([str(tmp_path)]))
