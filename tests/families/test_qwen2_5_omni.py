"""A tiny Qwen2.5-Omni, through the real server, against transformers."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers

from omnitriton.backends.fronts import parsing
from omnitriton.families import registry
from omnitriton.families.qwen2_5_omni import files as own_files
from omnitriton.families.qwen2_5_omni import models, thinker, token2wav
from omnitriton.families.qwen2_5_omni.encoder import ChunkedTowers
from omnitriton.loading import memory
from omnitriton.loading.weights import MetaWeights
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import Progress, Text
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import STAGES
from tests.families.test_qwen3_omni import CASES, for_transformers, part, user
from tests.loading.test_checkpoints import H100, names_on_disk
from tests.support import files, servers
from tests.support.chains import assert_idle, chat, inputs, local_chain, needs_on_a_gpu, speech
from tests.support.chat_models import write_chat_model
from tests.support.qwen2_5_omni import SEED, Reference
from tests.support.reference import assert_same_audio, greedy
from tools.checkpoints import tiny_qwen2_5_omni

TOKENS = 9
FRAMES = 8  # the speech outlasts its text, and is one chunk
LONG_SOUND = files.chirp(4.1)
PICTURES = np.stack([files.pixels(seed) for seed in range(10)])
CASES = (
    CASES
    | {
        "video with sound, then more": (  # three turns of pictures and sound, and positions after them
            [user(part("video", files.video(PICTURES, sound=LONG_SOUND)), "and", *CASES["image"][0][0]["content"][:1])],
            {"videos": [PICTURES], "audio": [LONG_SOUND], "images": CASES["image"][1]["images"][:1]}
            | {"use_audio_in_video": True},
        )
    }
)


@pytest.fixture(scope="module")
def reference(tiny_qwen25):
    return Reference(tiny_qwen25)


@pytest.fixture(scope="module")
def chain(tiny_qwen25):
    return local_chain(tiny_qwen25, STAGES[:3], max_num_batched_tokens=32)


@pytest.mark.parametrize("case", CASES)
def test_tokens_codes_and_samples_are_transformers_own(qwen25, reference, case):
    messages, media = CASES[case]
    expected = reference.run(for_transformers(messages), TOKENS, FRAMES, **media)
    parameters = greedy(TOKENS, FRAMES, seed=SEED, use_audio_in_video=media.get("use_audio_in_video", False))

    reply = qwen25.client.chat(messages=messages, **parameters).result()
    inside = qwen25.trace(parsing.chat(inputs(parameters, messages=json.dumps(messages))), STAGES[:3])  # from the cache

    assert (reply.text, reply.num_input_tokens, reply.num_output_tokens) == (
        expected.text,
        len(expected.prompt),
        TOKENS,
    )
    assert (inside.tokens, inside.codes) == (expected.tokens, expected.codes)
    assert len(expected.codes) == 4 * FRAMES
    assert_same_audio(reply.audio, expected.audio)


def test_each_voice_is_transformers_own_and_a_single_token_is_spoken(qwen25, reference):
    expected = reference.run([user("hello")], 1, 2, voice="Ethan")
    reply = qwen25.client.chat("hello", voice="Ethan", **greedy(1, 2, seed=SEED)).result()
    assert (reply.text, reply.finish_reason) == (expected.text, "length")
    assert_same_audio(reply.audio, expected.audio)
    codes = np.ravel(expected.codes).tolist()
    assert np.abs(expected.audio - reference.decode(codes, "Chelsie")).max() > 1000
    assert np.abs(expected.audio - reference.decode(codes[::-1], "Ethan")).max() > 1000


def test_streamed_audio_is_close_to_one_pass_over_all_the_codes(qwen25, reference):
    expected = reference.run([user("hello")], 3, 45).audio
    chunks = [chunk.audio for chunk in qwen25.client.chat("hello", **greedy(3, 45, seed=SEED)) if len(chunk.audio)]
    assert [len(chunk) // 240 for chunk in chunks] == [36, 48, 48, 72, 96, 60]
    assert_same_audio(np.concatenate(chunks), expected, steps=20)


def test_speech_is_the_reply_to_read_this_aloud(qwen25, reference):
    system = thinker.READ_ALOUD.split("\n")[1].removesuffix("<|im_end|>")
    messages = [{"role": "system", "content": system}, user("Read this aloud.")]
    text = "Six old men sat."
    tokens = reference.processor.tokenizer.encode(text)
    expected = reference.run(messages, len(tokens), FRAMES, forced=tokens).audio
    for stream in (qwen25.client.speak, qwen25.client.speak_live):
        reply = stream(text, seed=SEED, talker={"temperature": 0, "max_tokens": FRAMES}).result()
        assert (reply.num_input_tokens, reply.num_output_tokens) == (len(tokens), FRAMES)
        assert_same_audio(reply.audio, expected)


def test_a_transcript_is_the_thinkers_reply(qwen25, reference):
    sound = files.chirp(1)
    task = "Transcribe the audio into text."
    expected = reference.run(
        for_transformers([user(part("audio", files.wav(sound)), task)]), 4, 1, system=None, audio=[sound]
    )
    assert qwen25.client.transcribe(files.wav(sound), max_tokens=4, temperature=0).result().text == expected.text


def test_a_reply_that_stops_is_spoken_up_to_its_stop(chain):
    whole = chain.run(chat("hello", **greedy(6, 3)))[0]
    fifth = whole.text.split()[4]
    stopped, cut = chain.run(chat("hello", stop=f" {fifth}", **greedy(9, 3)), chat("hello", **greedy(4, 3)))
    assert (stopped.tokens, stopped.codes) == (whole.tokens[:4], cut.codes)
    assert cut.codes != whole.codes


@pytest.mark.slow
def test_streams_that_share_steps_and_give_way_for_pages_speak_as_they_would_alone(tiny_qwen25):
    requests = [chat(f"number {n}", **greedy(40, 12)) for n in range(3)]
    roomy = local_chain(tiny_qwen25, STAGES[:3], spoken_system_prompt="none")  # the default alone would fill the cache
    tight = local_chain(tiny_qwen25, STAGES[:3], spoken_system_prompt="none", max_cache_tokens=128)
    assert [trace.codes for trace in tight.run(*requests)] == [roomy.run(each)[0].codes for each in requests]
    assert all(tight.workers[stage].counters()["preemptions"] for stage in ("thinker", "talker"))


@pytest.mark.slow
def test_steps_launched_ahead_and_padded_windows_give_transformers_own(chain, tiny_qwen25, reference, as_on_a_gpu):
    ahead = local_chain(tiny_qwen25)
    text = speech("Six old men sat.", talker={"max_tokens": 5}, seed=1)
    reads = [each.start(text, "encoder")[1] for each in (chain, ahead)]
    replies = ahead.run(chat("hello", **greedy(3, 2, seed=SEED)), chat("go on", **greedy(5, 7, seed=SEED)))
    chain.settle()
    assert reads[0].codes == reads[1].codes != []
    for reply, expected in zip(
        replies, (reference.run([user("hello")], 3, 2), reference.run([user("go on")], 5, 7)), strict=True
    ):
        assert (reply.tokens, reply.codes) == (expected.tokens, expected.codes)
        assert_same_audio(reply.audio, expected.audio)


def test_the_thinker_reads_a_book_only_a_little_ahead_of_the_talker(chain, monkeypatch):
    monkeypatch.setattr("omnitriton.stages.talker.worker.BUDGET_PER_LETTER", 0)
    stream, trace = chain.start(speech("The old man sat and ate his pie. " * 200), "encoder")
    while len(spoken := trace.bodies(Progress, "front")) < 2:
        chain.turn()
    assert 0 < spoken[0].fraction < spoken[1].fraction < 0.2
    assert 3 <= len(trace.bodies(Text, "talker")) <= 3 + thinker.AHEAD
    chain.abort(stream)
    chain.settle()
    assert_idle(chain)


@pytest.mark.parametrize(("size", "billions"), [("7B", 10.7), pytest.param("3B", 5.5, marks=pytest.mark.slow)])
def test_the_loader_accounts_for_every_tensor_at_the_published_shapes(size, billions, tmp_path):
    config = tiny_qwen2_5_omni.config(size)
    inventory = MetaWeights(torch.bfloat16)
    speaker = own_files.Speaker(0, torch.zeros(1, 192), torch.zeros(1, 40, 80))
    ChunkedTowers(inventory, config.thinker_config)
    models.ThinkerModel(inventory, config), models.TalkerModel(inventory, config)
    token2wav.Token2Wav(inventory / "token2wav", config.token2wav_config, {"chelsie": speaker})
    unused = {"thinker.audio_tower.audio_bos_eos_token.weight": (2, config.thinker_config.audio_config.output_dim)}
    with torch.device("meta"):
        assert inventory.shapes | unused == dict(
            names_on_disk(transformers.Qwen2_5OmniForConditionalGeneration(config))
        )
    assert round(sum(map(math.prod, inventory.shapes.values())) / 1e9, 1) == billions
    config.save_pretrained(tmp_path)
    assert memory.cache_bytes("thinker", needs_on_a_gpu(registry.load(Settings(str(tmp_path)))), H100) > 16 * memory.GIB


def test_it_cannot_speak_for_another_chat_model(tiny_qwen25, tmp_path):
    with pytest.raises(SetupError, match="speaks only for its own thinker"):
        registry.load(Settings(str(write_chat_model(tmp_path, "llama")), speech_model=str(tiny_qwen25)))


@pytest.mark.slow
def test_a_thinker_in_two_ranks_gives_the_talker_the_same_states(tiny_qwen25, reference, tmp_path):
    with servers.built(tmp_path, tiny_qwen25, stages='{"thinker": {"tensor_parallel_size": 2}}') as server:
        reply = server.client.chat("hello", **greedy(TOKENS, FRAMES, seed=SEED)).result()
        assert server.client.status()["stages"]["thinker"]["ranks"] == 2
    assert_same_audio(reply.audio, reference.run([user("hello")], TOKENS, FRAMES).audio)


@pytest.mark.slow
def test_dummy_weights_need_only_a_config(tiny_qwen25, tmp_path):
    shutil.copy(tiny_qwen25 / "config.json", tmp_path)
    request = chat("héllo", files.picture(files.pixels(0)), files.wav(files.chirp(31)), **greedy(3, 12))
    reply = local_chain(tmp_path, load_format="dummy").run(request)[0]
    assert (len(reply.tokens), len(reply.audio), reply.audio.std() > 100) == (3, 12 * 1920, True)


@pytest.mark.slow
def test_a_checkpoint_without_audio_output_serves_text(tiny_qwen25, tmp_path):
    folder = shutil.copytree(tiny_qwen25, tmp_path / "model", ignore=shutil.ignore_patterns("*.pt"))
    with pytest.raises(SetupError, match=r"lacks spk_dict\.pt"):
        local_chain(folder, ["talker"])
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"enable_audio_output": False}))
    reply = local_chain(folder).run(chat("hi", max_tokens=4))[0]
    assert (len(reply.text.split()), len(reply.audio), reply.ended) == (4, 0, True)
