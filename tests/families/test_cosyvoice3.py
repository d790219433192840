"""A tiny CosyVoice3 against its makers' recorded outputs, and what is ours: windows, sampling and loading."""

import hashlib
import json
import math
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from omnitriton.engine.generation import pack_sampling
from omnitriton.families.cosyvoice3 import token2wav
from omnitriton.families.cosyvoice3.files import own_tokens
from omnitriton.kernels.operands import SamplerColumn
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import Array, Close, Code2WavRequest, Failed, Frames, Text
from omnitriton.protocol.parameters import Sampling
from tests.support import files, servers
from tests.support.chains import assert_idle, local_chain, speech
from tests.support.chat_models import write_chat_model
from tests.support.cosyvoice3 import CASES, EXAMPLE, RECORDED, STRIDE, TEXT
from tests.support.reference import assert_same_audio
from tools.checkpoints import tiny_cosyvoice3

EXPECTED = np.load(RECORDED)
STAGES = ["talker", "code2wav"]
STEPS = 8  # the makers keep the source's phase in float32


@pytest.fixture(scope="module")
def chain(tiny_cosy):
    return local_chain(tiny_cosy, STAGES)


def greedy(frames):
    return {"temperature": 0, "max_tokens": frames}


def finish(chain, opening, *pieces):
    stream, trace = chain.start(opening, "code2wav" if isinstance(opening, Code2WavRequest) else "talker")
    for piece in pieces:
        chain.settle()
        chain.send(stream, "code2wav" if isinstance(opening, Code2WavRequest) else "talker", piece)
    servers.wait_for(lambda: chain.settle() or trace.ended)
    return trace


def frames(codes):
    return Frames(Array("int16", (len(codes), 1), np.array(codes, np.int16).tobytes()))


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.mark.parametrize("case", [case for case in CASES if case != "long"])
def test_codes_and_samples_are_the_makers_own(cosy, case):
    text, inputs, most = CASES[case]
    if case == "live":
        reply = cosy.client.speak_live(text, talker=greedy(most), **inputs).result()
    else:
        reply = cosy.client.speak(text, talker=greedy(most), **inputs).result()
        written = {name: json.dumps(value) if isinstance(value, list) else value for name, value in inputs.items()}
        inside = cosy.trace(speech(text, talker=greedy(most), **written), STAGES[:1])
        assert np.ravel(inside.codes).tolist() == EXPECTED[f"{case} codes"].tolist()
    assert (reply.num_output_tokens, len(reply.audio)) == (most, most * 1920)
    assert_same_audio(reply.audio[::STRIDE], EXPECTED[f"{case} audio"], STEPS)


def test_live_codes_are_the_makers_own_however_the_text_is_cut(chain):
    text, inputs, most = CASES["live"]
    for pieces in ([text], list(text)):
        trace = finish(chain, speech("", live=True, talker=greedy(most), **inputs), *map(Text, pieces), Close())
        assert np.ravel(trace.codes).tolist() == EXPECTED["live codes"].tolist()


def test_steps_launched_ahead_and_padded_windows_give_the_makers_own(tiny_cosy, as_on_a_gpu):
    chain = local_chain(tiny_cosy, STAGES)
    cases = ("live", "example", "clip alone")
    started = [chain.start(speech(CASES[c][0], c == "live", talker=greedy(CASES[c][2]), **CASES[c][1])) for c in cases]
    chain.send(started[0][0], "talker", Close())
    servers.wait_for(lambda: chain.settle() or all(trace.ended for _, trace in started))
    for case, (_, trace) in zip(cases, started, strict=True):
        assert np.ravel(trace.codes).tolist() == EXPECTED[f"{case} codes"].tolist()
        assert_same_audio(trace.audio[::STRIDE], EXPECTED[f"{case} audio"], STEPS)


def test_a_long_utterance_costs_the_same_for_each_chunk_and_stays_near_the_makers(chain, monkeypatch):
    worker = chain.workers["code2wav"]
    features = token2wav._Clone.features
    mels = []
    solved = []

    def watch(voice, mel, position, played):
        mels.append(mel[played, ::16].numpy()), solved.append(worker.counters()["solved_frames"])
        return features(voice, mel, position, played)

    monkeypatch.setattr(token2wav._Clone, "features", watch)
    text, inputs, most = CASES["long"]
    trace = finish(chain, speech(text, talker=greedy(most), **inputs))
    expected = EXPECTED["long mel"]
    error = np.concatenate(mels) - expected
    assert np.ravel(trace.codes).tolist() == EXPECTED["long codes"].tolist()
    assert_same_audio(trace.audio[:72_000:STRIDE], EXPECTED["long audio"], STEPS)
    assert np.abs(error[:170]).max() < 1e-4  # until the window leaves something out
    assert 25 < 20 * math.log10(expected.std() / error[170:].std()) < 60
    assert np.diff(solved)[-4:-1].tolist() == [250] * 3  # the clip's end, 2 s of history and 2 s of new speech


def test_a_long_pause_is_shortened(chain):
    long, short = (finish(chain, Code2WavRequest(), frames([7, *[28, 29] * n, 9]), Close()).audio for n in (20, 3))
    assert len(long) == 7 * 960
    assert np.array_equal(long, short)


def test_the_makers_way_of_writing_the_prompt_is_understood_and_text_stays_text(chain):
    def codes(text=TEXT, **inputs):
        return finish(chain, speech(text, talker=greedy(3), **EXAMPLE | inputs)).codes

    marked = "You are a helpful assistant.<|endofprompt|>"
    assert codes(ref_text=marked + EXAMPLE["ref_text"]) == codes()
    assert codes(instructions=marked.replace("<", " low<")) == codes(instructions="low") != codes()
    assert 151646 not in chain.workers["talker"]._format.plain(marked)


def test_draws_follow_the_makers_rule(chain, monkeypatch):
    """Top-p counts everything's mass, so the nucleus has 0, 1 and 2. A 0 that repeats gives way to any other code."""
    model = chain.workers["talker"].model
    odds = torch.zeros(6761)
    odds[:3] = torch.tensor([0.4, 0.2, 0.1])
    odds[3:103] = 0.003
    monkeypatch.setattr(model.device.ops, "linear", lambda *_: odds.log()[None])

    def shares(history):
        drawn = Counter()
        out = torch.zeros(1, 1, dtype=torch.int32)
        for seed in range(600):
            sampler_rows = pack_sampling(Sampling(temperature=1, top_k=3, top_p=0.8), seed, "")[None]
            sampler_rows[0, SamplerColumn.STEP] = len(history)
            model.admit(SimpleNamespace(sampler_rows=sampler_rows, slot=0, history=history))
            model.sample(None, torch.from_numpy(sampler_rows)[None], out)
            drawn[min(int(out), 3)] += 1 / 600
        return [drawn[code] for code in range(4)]

    assert shares([0] + [5000] * 10) == pytest.approx([4 / 7, 2 / 7, 1 / 7, 0], abs=0.05)
    assert shares([0] + [5000] * 9) == pytest.approx([0, 10 / 21, 5 / 21, 6 / 21], abs=0.05)


@pytest.mark.slow
def test_streams_that_give_way_for_pages_speak_as_they_would_alone(chain, tiny_cosy):
    requests = [speech(f"{n} go", seed=n, talker={"min_tokens": 40, "max_tokens": 40}) for n in range(3)]
    tight = local_chain(tiny_cosy, ["talker"], max_cache_tokens=192)
    assert [trace.codes for trace in tight.run(*requests)] == [chain.run(each)[0].codes for each in requests]
    assert tight.workers["talker"].counters()["preemptions"]


@pytest.mark.parametrize(
    ("bodies", "message"),
    [
        ([Code2WavRequest(unplayed=751)], "the prompt is too long"),
        (
            [Code2WavRequest(speaker=Array("float32", (192,), np.full(192, np.nan, np.float32).tobytes()))],
            "does not fit",
        ),
        ([Code2WavRequest(unplayed=2, mel=Array("float32", (1, 80), bytes(320)))], "does not fit"),
        ([Code2WavRequest(), frames([6561])], "outside the codebook"),
    ],
)
def test_a_bad_message_to_the_decoder_fails_only_its_stream(chain, bodies, message):
    assert message in finish(chain, *bodies).bodies(Failed, "front")[0].message
    assert_idle(chain)


def test_the_tokens_and_tensors_are_the_makers_own_at_the_published_shape(tmp_path):
    shapes = tiny_cosyvoice3.saved_shapes(tiny_cosyvoice3.describe(tmp_path))
    assert [len(file) for file in shapes.values()] == [293, 330, 328]
    assert digest(json.dumps(shapes, sort_keys=True)) == "d2bdd2b6e5c9d4c8"
    assert digest(" ".join(own_tokens())) == "54f787457bdaa08d"


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_code_from_the_folder_is_run(tiny_cosy, tmp_path):
    folder = shutil.copytree(tiny_cosy, tmp_path / "model")
    mark = tmp_path / "ran"
    with (folder / "cosyvoice3.yaml").open("a") as file:
        file.write(f"a: !apply:os.mkdir [{mark}]\nb: !!python/object/apply:os.mkdir [{mark}]\n")
    torch.save({"weight": Payload(mark)}, folder / "flow.pt")
    with pytest.raises(SetupError, match=r"flow\.pt is damaged, or holds more than tensors"):
        local_chain(folder, ["code2wav"])
    assert not mark.exists()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("cosyvoice3.yaml", lambda text: "", "no cosyvoice3.yaml that is supported"),
        ("cosyvoice3.yaml", lambda text: text.replace("hift:", "gift:"), "cosyvoice3.yaml lacks 'hift'"),
        ("cosyvoice3.yaml", lambda text: text.replace("24000", "22050"), "sample_rate"),
        ("cosyvoice3.yaml", lambda text: text.replace("depth: 2", "depth: 3"), r"flow\.pt has no tensor .*blocks\.2"),
        ("campplus.onnx", None, "lacks campplus.onnx"),
        ("CosyVoice-BlankEN/config.json", None, "lacks CosyVoice-BlankEN/config.json"),
    ],
)
def test_a_folder_that_cannot_be_used_says_why(tiny_cosy, tmp_path, file, change, message):
    path = shutil.copytree(tiny_cosy, tmp_path / "model") / file
    path.write_text(change(path.read_text())) if change else path.unlink()
    with pytest.raises(SetupError, match=message):
        local_chain(tmp_path / "model", STAGES[::-1])


@pytest.mark.slow
def test_dummy_weights_need_only_the_configs_and_take_the_longest_clip(tmp_path):
    chain = local_chain(tiny_cosyvoice3.describe(tmp_path, tiny=True), STAGES, load_format="dummy")
    clip = files.wav(files.chirp(30.1))
    limits = {"min_tokens": 120, "max_tokens": 120}
    audio = finish(chain, speech(TEXT, ref_audio=clip, ref_text="Hm.", talker=limits)).audio
    assert (len(audio), audio.std() > 100) == (120 * 1920, True)


@pytest.mark.slow
def test_a_talker_in_two_ranks_gives_the_makers_samples(tiny_cosy, tmp_path):
    text, inputs, most = CASES["example"]
    with servers.built(tmp_path, tiny_cosy, stages='{"talker": {"tensor_parallel_size": 2}}') as server:
        reply = server.client.speak(text, talker=greedy(most), **inputs).result()
        assert server.client.status()["stages"]["talker"]["ranks"] == 2
    assert_same_audio(reply.audio[::STRIDE], EXPECTED["example audio"], STEPS)


@pytest.mark.slow
def test_it_is_the_voice_of_a_chat_model(tiny_cosy, tmp_path):
    arguments = (write_chat_model(tmp_path / "chat", "llama"), tiny_cosy)
    brief = {"seed": 1, "talker": greedy(20)}
    with servers.built(tmp_path / "models", *arguments, transcriber="openai/whisper-tiny") as server:
        reply = server.client.chat("hi", max_tokens=12, **brief).result()
        assert_same_audio(reply.audio, server.client.speak_live([reply.text], **brief).result().audio, steps=1)
