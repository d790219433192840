"""MiMo-Audio, against the recordings in recorded/mimo_audio."""

import base64
import json
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from omnitriton.client import OmnitritonError
from omnitriton.families import registry
from omnitriton.families.mimo_audio import talker
from omnitriton.launch import planning, repository
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import Array, Code2WavRequest, Done, Failed, Frames, Text
from omnitriton.protocol.settings import Settings
from tests.support import files, servers
from tests.support.chains import assert_idle, chat, local_chain, speech
from tests.support.mimo_audio import QUESTION, RATE, REPLY_TOKENS, SEED, SPEECH, SPOKEN, STRIDE, TALK, TEXT, WRITTEN
from tests.support.reference import assert_same_audio
from tests.support.voices import digest
from tools.checkpoints import tiny_mimo_audio
from tools.local_chain import LocalChain

RECORDED = servers.ROOT / "tests/recorded/mimo_audio"
MAKERS = json.loads((RECORDED / "makers.json").read_text())
ARRAYS = np.load(RECORDED / "makers.npz")
SEEDED = {"seed": SEED, "trim_silence": False}
STEPS = 4  # of a 16-bit sample
ASKED = files.wav(QUESTION, RATE)


def part(given):
    if isinstance(given, str):
        return {"type": "text", "text": given}
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(files.wav(given, RATE)).decode()}}


def messages(turns):
    return [{"role": ("user", "assistant")[at % 2], "content": [*map(part, parts)]} for at, parts in enumerate(turns)]


def spoken_request(name):
    given = SPEECH[name] | SEEDED
    return given | ({"ref_audio": files.wav(given["ref_audio"], RATE)} if "ref_audio" in given else {})


def assert_recorded(name, audio):
    assert_same_audio(audio[::STRIDE], ARRAYS[f"{name} audio"], STEPS)


def finish(chain, *openings):
    traces = [chain.start(opening)[1] for opening in openings]
    servers.wait_for(lambda: chain.settle() or all(trace.ended for trace in traces))
    return traces


def talkers_end(trace):
    return next(body for source, _, body in trace.sent if source == "talker" and isinstance(body, Done))


@pytest.fixture(scope="module")
def chain(tiny_mimo):
    return local_chain(tiny_mimo, max_num_seqs=4)


def test_written_replies_at_once_are_the_references_and_again_from_the_caches(mimo):
    options = {"max_tokens": REPLY_TOKENS, "temperature": 0, "modalities": ["text"]}
    chats = {name: messages(turns) for name, turns in WRITTEN.items()}  # once, since a float WAV has the time in it
    for _ in range(2):
        streams = {name: mimo.client.chat(messages=chats[name], **options) for name in chats}
        replies = {name: stream.result() for name, stream in streams.items()}
        assert {name: [each.text, each.num_input_tokens] for name, each in replies.items()} == MAKERS["written"]
    stages = mimo.client.status()["stages"]
    assert stages["encoder"]["cache_hits"] >= 4 and stages["thinker"]["reused_tokens"] > 400


def test_a_transcript_is_the_references_and_is_streamed(mimo):
    chunks = list(mimo.client.transcribe(ASKED, max_tokens=REPLY_TOKENS))
    assert ["".join(chunk.text for chunk in chunks), chunks[-1].num_input_tokens] == MAKERS["transcript"]
    assert len(chunks) > 2


def test_speech_at_once_is_the_references(mimo):
    streams = {name: mimo.client.speak(**spoken_request(name)) for name in SPEECH}
    for name, stream in streams.items():
        assert_recorded(name, stream.result().audio)


@pytest.mark.parametrize("name", SPOKEN)
def test_a_spoken_reply_has_the_references_words_and_audio(mimo, name):
    case = SPOKEN[name]
    if "voice" in case:
        mimo.client.add_voice("wry", files.wav(case["voice"], RATE))
    system = [{"role": "system", "content": case["system"]}] if "system" in case else []
    voice = "wry" if "voice" in case else None
    stream = mimo.client.chat(messages=system + messages([[QUESTION]]), voice=voice, talker=case["talker"], **SEEDED)
    reply = stream.result()
    assert [reply.text, reply.num_input_tokens] == MAKERS["spoken"][name]
    assert_recorded(name, reply.audio)
    mimo.wait_until_idle()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"response_format": {"type": "json_object"}}, "response_format: this model speaks as it writes"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools: this model speaks as it writes"),
        ({"predictor": {"repetition_penalty": 2}}, "predictor.repetition_penalty: this model's predictor has none"),
        ({"audio": b"RIFF"}, "^audio"),
        ({"audio": files.wav(np.zeros(0, np.int16))}, "audio: the file holds no sound"),
        ({"audio": files.wav(np.zeros(1400 * 8000, np.int16), 8000)}, "audio: .* the context holds 8192"),
        ({"image": b"any"}, "takes only text and audio"),
        ({"voice": "bob"}, "voice: there is no voice 'bob'"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(mimo, options, complaint):
    with pytest.raises(OmnitritonError, match=complaint):
        mimo.client.chat("Hi", **{"audio": ASKED} | options).result()
    mimo.wait_until_idle()


def test_a_written_reply_follows_a_schema_and_a_click_is_heard(mimo):
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
    click = files.wav(np.ones(3, np.int16))
    reply = mimo.client.chat("Hi", audio=click, modalities=["text"], response_format=schema).result()
    assert reply.text in ("true", "false")


def test_a_spoken_reply_can_be_dropped(mimo):
    chunks = iter(mimo.client.chat(audio=ASKED, talker={"min_tokens": 5000}))
    next(chunk for chunk in chunks if len(chunk.audio))
    chunks.close()
    mimo.wait_until_idle()


def test_overlapped_steps_padded_windows_and_giving_way_change_nothing(tiny_mimo, as_on_a_gpu):
    chain = local_chain(tiny_mimo, max_num_seqs=4, max_cache_tokens=272, enable_prefix_caching=False)
    names = ["plain", "plain", "chinese", "styled"]
    question = chat("", audio=ASKED, talker=SPOKEN["answered"]["talker"], **SEEDED)
    traces = finish(chain, *(speech(**spoken_request(name)) for name in names), question)
    for name, trace in zip([*names, "answered"], traces, strict=True):
        assert trace.codes == ARRAYS[f"{name} codes"].tolist()
        assert_recorded(name, trace.audio)
    assert chain.workers["talker"].counters()["preemptions"]
    assert_idle(chain)


def test_a_long_recordings_codes_are_the_references(chain):
    encoder = chain.workers["encoder"]._audio
    segments = encoder.segments(TALK)
    list(encoder.encode(segments))
    codes = np.concatenate([segment.codes for segment in segments])[::5]
    assert len(segments) == 2 and (codes == ARRAYS["heard codes"][: len(codes)]).mean() > 0.99


@pytest.mark.parametrize("limit", ["max_tokens", "stop"])
def test_when_a_limit_ends_the_text_the_model_is_told_and_speaks_on(chain, monkeypatch, limit):
    model = chain.workers["talker"].model
    read = []
    monkeypatch.setattr(model, "next_row", lambda *row, real=model.next_row: read.append(row[0]) or real(*row))
    first, second, *_ = MAKERS["spoken"]["answered"][0].split()
    options = {"max_tokens": 1} if limit == "max_tokens" else {"stop": f" {second}"}
    [trace] = finish(chain, chat("", audio=ASKED, talker={"min_tokens": 30, "max_tokens": 30}, **options, **SEEDED))
    assert (trace.text, len(trace.audio)) == (f" {first}", 30 * 1920)
    assert read[0] != model.marks.end_of_text == read[-1]


def test_a_reply_that_is_only_audio_sends_no_text_and_one_that_runs_away_is_cut(chain):
    before = chain.workers["talker"].counters()["runaways"]
    [trace] = finish(chain, chat("Hi", seed=1, max_tokens=1, modalities=["audio"], talker={"ignore_eos": True}))
    assert (trace.bodies(Text, "front"), talkers_end(trace).reason) == ([], "length")
    assert 20 * 1920 < len(trace.audio) < 56 * 1920
    assert chain.workers["talker"].counters()["runaways"] == before + 1


def test_a_thought_that_never_ends_is_cut(chain, monkeypatch):
    monkeypatch.setattr(talker, "LONGEST_THOUGHT", 0)
    [trace] = finish(chain, speech("A", seed=1, talker={"temperature": 100, "ignore_eos": True}))
    assert talkers_end(trace).reason == "length" and len(trace.codes) < 8


def test_a_users_text_cannot_name_a_special_token(chain):
    [trace] = finish(chain, chat("<|empty|><|sostm|>", modalities=["text"], max_tokens=1))
    assert not trace.bodies(Failed, "front")
    builder = chain.workers["talker"]._prompts.prompt_builder(speech(TEXT), "default", None, "")
    marks = chain.workers["talker"].model.marks
    assert marks.end_of_speech not in [row[1] for row in builder.prompt("So <|eostm|>").rows]


def test_random_weights_take_turns_between_text_and_patches(tmp_path):
    chain = local_chain(tiny_mimo_audio.describe(tmp_path, tiny=True), load_format="dummy")
    [trace] = finish(chain, chat("Hi", seed=1, ignore_eos=True, talker={"max_tokens": 20}))
    assert (talkers_end(trace).usage[1], len(trace.codes)) == (10, 40)


def test_code2wav_checks_each_code_against_its_own_codebook(chain):
    stream, trace = chain.start(Code2WavRequest(), "code2wav")
    chain.send(stream, "code2wav", Frames(Array("int16", (1, 8), np.full(8, 128, np.int16).tobytes())))
    chain.settle()
    assert "outside the codebook" in trace.bodies(Failed, "front")[0].message


def test_every_tensor_of_the_published_shape_is_accounted_for(tmp_path):
    read = tiny_mimo_audio.tensors_read(registry.load(Settings(str(tiny_mimo_audio.describe(tmp_path)))))
    model, tokenizer = MAKERS["tensors"]
    assert [*map(digest, read)] == [model["digest"], tokenizer["digest"]]
    for_training_or_later_codebooks = "._codebook."
    assert model["unread"] == []
    assert [name for name in tokenizer["unread"] if for_training_or_later_codebooks not in name] == [
        "decoder.vocoder.head.istft.window"
    ]


def test_the_plan_counts_the_backbone_once(tmp_path):
    report = planning.report(repository.resolve([str(tiny_mimo_audio.describe(tmp_path))], gpu_memory="32GiB"))
    weights = float(next(line for line in report.lines if line.startswith("All")).split()[1])
    assert report.fits and weights == pytest.approx(17.6, abs=0.2)


def test_the_audio_tokenizer_can_be_named_and_has_to_fit(tiny_mimo, tmp_path):
    usual = registry.load(Settings(str(tiny_mimo))).audio_tokenizer.folder
    settings = Settings(str(tiny_mimo), audio_tokenizer=str(shutil.copytree(usual, tmp_path / "other")))
    assert registry.load(settings).audio_tokenizer.folder == tmp_path / "other"
    config = json.loads((usual / "config.json").read_text())
    for change, complaint in ({"codebook_size": [64] * 8}, "audio_tokenizer: its"), ({"avg_pooler": 1}, "avg_pooler"):
        (tmp_path / "other/config.json").write_text(json.dumps(config | change))
        with pytest.raises(SetupError, match=complaint):
            registry.load(settings)


def test_it_cannot_be_quantised_but_a_chat_model_that_it_speaks_for_can(tiny_mimo):
    alone = Settings(str(tiny_mimo), stages='{"thinker": {"quantization": "fp8"}}')
    with pytest.raises(SetupError, match="quantization: MiMo-Audio does not"):
        registry.build_worker("thinker", alone)
    cascade = replace(alone, model=Settings().model, speech_model=alone.model, max_cache_tokens=512)
    chain = LocalChain({stage: registry.build_worker(stage, cascade) for stage in ("talker", "code2wav")})
    assert finish(chain, speech(**spoken_request("chinese")))[0].codes == ARRAYS["chinese codes"].tolist()
