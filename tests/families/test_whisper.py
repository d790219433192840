"""Whisper on the engine, with trained weights, against transformers."""

import json
import re

import jiwer
import numpy as np
import pytest
import torch
import transformers

from omnitriton.backends.fronts import parsing
from omnitriton.backends.fronts.sent_files import RequestFiles, SentFiles
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.ops.device import Device
from omnitriton.ops.fused import FusedOps
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.messages import Done, Failed, Prompt
from tests.families.test_qwen3_omni import part, user
from tests.support import files
from tests.support.chains import assert_idle, inputs, local_chain
from tests.support.chat_models import write_chat_model
from tools import meetings
from tools.checkpoints.random_weights import randomise

WHISPER = "openai/whisper-tiny"
RATE = 16_000
SENTENCES = [
    "The ferry leaves the harbour early in the morning, and returns after dark.",
    "Could you tell me the way to the nearest library?",
    "My sister planted apple trees behind the old school.",
    "Yes.",
    "When the storm had passed, the whole village came out to look at the river, which had covered the bridge.",
]


@pytest.fixture(scope="module")
def spoken():
    return [*map(meetings.spoken, SENTENCES)]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"), "llama")


@pytest.fixture(scope="module")
def chain(chat_model):
    return local_chain(chat_model, ["encoder"], transcriber=WHISPER, encoder_cache_bytes=0)


def transcription(samples, language="", **parameters):
    return parsing.transcription(inputs(parameters, audio=files.wav(samples), language=language))


def greedy(folder, samples, **options):
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, dtype="float32")
    features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    tokens = [model.generate(each[None], task="transcribe", **options)[0].tolist() for each in features]
    return [(processor.decode(each, skip_special_tokens=True).strip(), len(each)) for each in tokens]


def heard(trace):
    return trace.text, trace.bodies(Done, "front")[0].usage[1]


def counter(chain, key):
    return chain.workers["encoder"].counters()[key]


@pytest.mark.parametrize("language", [pytest.param("", marks=pytest.mark.slow), "de"])
def test_windows_give_transformers_greedy_tokens_alone_and_together(chain, spoken, language):
    sounds = [*spoken[: 2 if language else None], files.chirp(2) + np.resize(spoken[1], 2 * RATE)]
    expected = greedy(WHISPER, sounds, language=language or None, max_new_tokens=40)
    requests = [transcription(each, language, max_tokens=40) for each in sounds]
    before = counter(chain, "steps")
    assert [heard(trace) for trace in chain.run(*requests)] == expected
    assert counter(chain, "steps") - before < sum(count + 2 for _, count in expected)
    assert heard(chain.run(requests[1])[0]) == expected[1]
    assert_idle(chain)


@pytest.mark.parametrize("language", [None, "german"])
def test_a_checkpoint_may_lack_a_generation_config_or_name_its_language(chat_model, chain, spoken, tmp_path, language):
    for file in Checkpoint(WHISPER).weight_files()[0].parent.iterdir():
        if file.name != "generation_config.json":
            (tmp_path / file.name).symlink_to(file)
    if language:
        (tmp_path / "generation_config.json").write_text(json.dumps({"language": language}))
    own = local_chain(chat_model, ["encoder"], transcriber=str(tmp_path))
    [ours] = own.run(transcription(spoken[1], max_tokens=16))
    [expected] = chain.run(transcription(spoken[1], language or "", max_tokens=16))
    assert ours.text == expected.text
    assert (ours.text == SENTENCES[1]) == (not language)


@pytest.mark.slow
def test_several_steps_at_a_time_equal_one_at_a_time(chat_model, chain, spoken, monkeypatch):
    monkeypatch.setattr(Device, "open", lambda _: Device(torch.device("cpu"), torch.float32, PlainOps(), queues=True))
    ahead = local_chain(chat_model, ["encoder"], transcriber=WHISPER, max_num_seqs=2)
    requests = [*map(transcription, spoken[1:]), transcription(spoken[3], min_tokens=5, max_tokens=12)]
    assert [*map(heard, ahead.run(*requests))] == [*map(heard, chain.run(*requests))]
    assert_idle(ahead)


@pytest.mark.skipif(torch.cuda.is_available(), reason="make bench checks this on a GPU")
@pytest.mark.slow
def test_the_fused_path_with_its_padding_gives_the_same_tokens(chat_model, tmp_path, monkeypatch):
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 2}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_source_positions": 50}
    tokens = {"vocab_size": 600, "pad_token_id": 590, "bos_token_id": 590, "eos_token_id": 590}
    config = transformers.WhisperConfig(**sizes, **tokens, decoder_start_token_id=591, tie_word_embeddings=False)
    randomise(model := transformers.WhisperForConditionalGeneration(config))
    for name, tensor in model.state_dict().items():  # or the sound would hardly count
        tensor *= 10 if name.endswith(("encoder_attn.out_proj.weight", "conv1.weight")) else 1
        tensor *= 0.05 if "embed_positions" in name else 1
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(chat_model).save_pretrained(tmp_path)
    generation = {"no_timestamps_token_id": 592, "begin_suppress_tokens": [590], "suppress_tokens": [*range(256)]}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    sounds = [
        files.chirp(0.9, pitch=100),
        files.chirp(0.3, pitch=2000),
        np.random.default_rng(0).random(RATE, np.float32),
    ]

    options = {"max_tokens": 4, "vad_filter": False}

    def run():
        chain = local_chain(chat_model, ["encoder"], transcriber=str(tmp_path), max_num_seqs=4)
        return [trace.text for trace in chain.run(*(transcription(each, **options) for each in sounds))]

    expected = run()
    monkeypatch.setattr(Device, "open", lambda _: Device(torch.device("cpu"), torch.float32, FusedOps(), queues=True))
    assert run() == expected
    assert len(set(expected)) > 1


def long_talk(spoken, rounds):
    order = [at for turn in range(rounds) for at in np.random.default_rng(turn).permutation([0, 1, 2, 4])]
    pause = np.random.default_rng(0).normal(0, 0.002, RATE // 2).astype(np.float32)
    return np.concatenate([each for at in order for each in (spoken[at], pause)]), " ".join(
        SENTENCES[at] for at in order
    )


def test_a_long_recording_is_heard_whole_and_a_short_one_overtakes_it(chain, spoken):
    samples, text = long_talk(spoken, 5)
    before = counter(chain, "encoder_calls")
    _, long = chain.start(transcription(samples))
    while counter(chain, "encoder_calls") == before:
        chain.turn()
    _, short = chain.start(transcription(spoken[1]))
    while not short.ended:
        chain.turn()
    assert not long.ended
    busiest = 0
    while not long.ended:
        chain.turn()
        busiest = max(busiest, counter(chain, "running"))
    assert busiest >= 3
    assert short.text == SENTENCES[1]
    said, written = (" ".join(re.findall(r"[a-z]+", each.lower())) for each in (text, long.text))
    assert jiwer.wer(said, written) < 0.05
    chain.settle()
    assert_idle(chain)


def test_an_abort_at_any_moment_gives_every_slot_back(chain, spoken):
    request = transcription(long_talk(spoken, 3)[0])
    whisper = chain.workers["encoder"]._whisper._transcriber
    for key, count in (("encoder_calls", 1), ("steps", 1), ("steps", 6)):
        stream, _ = chain.start(request)
        goal = counter(chain, key) + count
        while counter(chain, key) < goal:
            chain.turn()
        chain.abort(stream)
        chain.settle()
        assert (len(set(whisper._free)), whisper._slots.used, whisper._long_slots.used) == (12, 0, 0)
    assert chain.run(transcription(spoken[1]))[0].text == SENTENCES[1]
    assert_idle(chain)


@pytest.mark.slow
def test_the_tenth_turn_of_a_conversation_transcribes_one_recording(chat_model, spoken):
    chain = local_chain(chat_model, ["encoder"], transcriber=WHISPER)
    sent = SentFiles()
    messages = []
    for turn in range(10):
        messages.append(user(part("audio", files.wav((spoken[3] * (20_000 - turn)).astype(np.int16)))))
        before = counter(chain, "encoder_calls")
        _, trace = chain.start(parsing.chat(inputs({}, messages=json.dumps(messages)), RequestFiles(sent)))
        chain.settle()
        assert counter(chain, "encoder_calls") - before == 1
        messages.append({"role": "assistant", "content": "go on"})
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    assert tokenizer.decode(trace.bodies(Prompt, "thinker")[0].tokens).lower().count("yes") == 10


def test_a_transcript_is_cached_for_its_language_and_limits_only(chat_model, spoken):
    chain = local_chain(chat_model, ["encoder"], transcriber=WHISPER)
    options = [{}, {}, {"max_tokens": 2}, {"language": "English"}, {"language": "en"}]
    samples = (spoken[1] * 20_000).astype(np.int16)  # a WAV file of floats holds the time at which it was written
    traces = chain.run(*(transcription(samples, **each) for each in options))
    assert [trace.text == SENTENCES[1] for trace in traces] == [True, True, False, True, True]
    assert [trace.bodies(Done, "front")[0].reason for trace in traces[1:3]] == ["stop", "length"]
    assert counter(chain, "files_encoded") == 3


def test_a_file_that_is_damaged_after_its_start_fails_alone(chain, spoken):
    samples = long_talk(spoken, 3)[0]
    samples[-100] = np.nan
    (_, bad) = chain.start(transcription(samples))
    (_, good) = chain.start(transcription(spoken[1]))
    chain.settle()
    assert "audio: the file holds samples that are not numbers" in bad.bodies(Failed, "front")[0].message
    assert good.text == SENTENCES[1]
    assert_idle(chain)
