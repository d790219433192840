"""VoxCPM, Ming, OmniVoice, Fish Speech and Voxtral: tiny checkpoints against their references, and what is ours."""

import json
import shutil
from functools import cache

import numpy as np
import pytest

from omnitriton.families import registry
from omnitriton.families.omnivoice import prompt as omnivoice_prompt
from omnitriton.families.omnivoice.duration import estimate_frames
from omnitriton.loading.memory import GIB
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import Code2WavRequest, Failed, Frames
from omnitriton.protocol.settings import Settings
from omnitriton.text.segmenter import PassageSegmenter
from tests.support import files, servers
from tests.support.chains import assert_idle, local_chain, needs_on_a_gpu, speech
from tests.support.reference import assert_same_audio
from tests.support.voice_fixtures import served
from tests.support.voices import CASES, STRIDE, TEXT, TRANSCRIPT, clip, digest, forced, request
from tools.checkpoints import tiny_voices, voice_presets

STAGES = ["talker", "code2wav"]
SERVED = ("voxcpm2", "ming", "omnivoice", "fish", "voxtral")
ON_THE_ENGINE = ("voxcpm2", "ming", "fish", "voxtral")
STEPS = 4  # of a 16-bit sample
UNREAD = {  # patterns of the tensors that the makers' classes build and speech never uses
    "voxcpm2": ["decoder.sr_bin_boundaries", "encoder.fc_logvar."],
    "voxcpm": ["encoder.fc_logvar."],
    "ming": [
        "lm_head",
        "embed_tokens",
        "inv_freq",
        "istft.window",
        "audio.encoder.norm.",
        "audio.encoder.encoder.layers.N",
    ],
    "omnivoice": ["codebook_layer_offsets", "decoder_semantic.", "fc1.", "cluster_size", "embed_avg", "inited"],
    "fish": [],
    "voxtral": ["inv_freq", "audio_tokenizer.encoder_blocks.", "audio_tokenizer.input_proj."],
}
UNREAD["ming_moe"] = [*UNREAD["ming"], "audio_gate", "image_gate"]


@pytest.fixture(scope="module")
def chain_of(tiny_voice):
    return cache(lambda kind: local_chain(tiny_voice[kind], STAGES, ref_audio_silence=0, max_num_seqs=8))


def finish(chain, *openings):
    traces = [chain.start(opening)[1] for opening in openings]
    servers.wait_for(lambda: chain.settle() or all(trace.ended for trace in traces))
    return traces


def say(chain, text=TEXT, **options):
    [trace] = finish(chain, speech(text, **{"seed": 1} | options))
    assert not trace.bodies(Failed, "front")
    return trace


def frames_of(trace):
    """The codes or latents that are played."""
    chunks = [body.frames for body in trace.bodies(Frames, "code2wav")]
    frames = np.concatenate([np.frombuffer(chunk.data, chunk.dtype).reshape(chunk.shape) for chunk in chunks])
    return frames[trace.bodies(Code2WavRequest, "code2wav")[0].unplayed :]


def assert_same_frames(ours, expected):
    assert ours.shape == expected.shape
    assert np.abs(ours - expected).max() < 1e-3


@pytest.mark.parametrize(("kind", "case"), [(kind, case) for kind in CASES for case in CASES[kind]])
def test_codes_or_latents_and_samples_are_the_references(chain_of, makers, kind, case):
    trace = say(chain_of(kind), **request(kind, case))
    assert_same_frames(frames_of(trace), makers[f"{kind} {case} frames"])
    assert_same_audio(trace.audio[::STRIDE], makers[f"{kind} {case} audio"], STEPS)
    assert_idle(chain_of(kind))


def assert_serves_the_references_audio(server, makers, kind):
    streams = {case: server.client.speak(**request(kind, case)) for case in CASES[kind]}
    for case, stream in streams.items():
        assert_same_audio(stream.result().audio[::STRIDE], makers[f"{kind} {case} audio"], STEPS)


@pytest.mark.parametrize("server", SERVED)
def test_requests_at_once_through_the_server_give_the_references_audio(request, makers, server):
    assert_serves_the_references_audio(request.getfixturevalue(server), makers, server)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["voxcpm", "ming_moe"])
def test_so_do_the_other_checkpoints_of_those_families(tiny_voice, makers, tmp_path, kind):
    with served(kind, tiny_voice, tmp_path) as server:
        assert_serves_the_references_audio(server, makers, kind)


@pytest.mark.parametrize("kind", CASES)
def test_every_tensor_of_the_published_shape_is_accounted_for(makers, tmp_path, kind):
    read = tiny_voices.read_shapes(voice_presets.describe(tmp_path, kind))
    assert digest({name: shape for file in read.values() for name, shape in file.items()}) == makers[kind]["digest"]
    assert [name for name in makers[kind]["unread"] if not any(part in name for part in UNREAD[kind])] == []


@pytest.mark.parametrize(("kind", "gibibytes"), {"voxcpm2": 4.3, "ming_moe": 31.3, "fish": 8.5, "voxtral": 7.1}.items())
def test_the_memory_plan_knows_the_published_talkers_weights(tmp_path, kind, gibibytes):
    family = registry.load(Settings(str(voice_presets.describe(tmp_path, kind))))
    assert needs_on_a_gpu(family)["talker"].fixed / GIB == pytest.approx(gibibytes, abs=0.1)


@pytest.mark.parametrize("kind", SERVED)
def test_overlapped_steps_and_padded_graphs_change_nothing(tiny_voice, makers, as_on_a_gpu, kind):
    chain = local_chain(tiny_voice[kind], STAGES, ref_audio_silence=0, max_num_seqs=4, max_num_batched_tokens=64)
    traces = finish(chain, *(speech(**request(kind, case)) for case in CASES[kind]))
    for case, trace in zip(CASES[kind], traces, strict=True):
        assert_same_audio(trace.audio[::STRIDE], makers[f"{kind} {case} audio"], STEPS)


@pytest.mark.parametrize("kind", ON_THE_ENGINE)
def test_a_stream_that_gives_way_carries_on_where_it_was(tiny_voice, chain_of, kind):
    positions = {"voxcpm2": 48, "ming": 336, "fish": 224, "voxtral": 96}[kind]
    chain = local_chain(tiny_voice[kind], STAGES, max_cache_tokens=positions, enable_prefix_caching=False)
    options = {"talker": forced(80 if kind == "ming" else 40)}
    traces = finish(chain, *(speech("Go on.", seed=seed, **options) for seed in (1, 2)))
    assert chain.workers["talker"].counters()["preemptions"]
    for seed, trace in enumerate(traces, 1):
        assert_same_frames(frames_of(trace), frames_of(say(chain_of(kind), "Go on.", seed=seed, **options)))


@pytest.mark.parametrize("kind", ["voxcpm2", "voxcpm", "ming", "omnivoice", "fish"])
def test_with_no_voice_a_later_passage_keeps_the_first_ones(chain_of, monkeypatch, kind):
    prompts = []
    builder = type(chain_of(kind).workers["talker"]._prompts.prompt_builder(speech(TEXT), "default", None, ""))
    monkeypatch.setattr(
        builder, "prompt", lambda self, text, real=builder.prompt: prompts.append(self.example) or real(self, text)
    )
    monkeypatch.setattr(PassageSegmenter, "SENTENCES", 5)
    monkeypatch.setattr(PassageSegmenter, "LONGEST", 45)
    first = "The tide was far out when we all got there."
    trace = say(chain_of(kind), f"{first} We sat on the cold sand for an hour or two. Then we left.")
    assert [example.text for example in prompts] == ["", f"{first} ", f"{first} "]
    assert 0 < len(prompts[1].codes) < len(frames_of(trace))


@pytest.mark.parametrize("kind", ["voxcpm", "omnivoice", "fish"])
def test_a_clip_with_no_transcript_is_refused_where_it_is_needed(chain_of, kind):
    [trace] = finish(chain_of(kind), speech(TEXT, ref_audio=files.wav(*clip(kind, 1))))
    assert (
        "ref_text: this model clones only from a clip with its transcript" in trace.bodies(Failed, "front")[0].message
    )
    assert_idle(chain_of(kind))


@pytest.mark.parametrize("server", ["voxcpm2", "ming", "omnivoice", "fish"])
def test_a_stored_voice_is_its_clip(request, server):
    client = request.getfixturevalue(server).client
    recording = files.recording(*clip(server, 1), "flac", 32_000, 2)
    client.add_voice("Aunt Ada", recording, TRANSCRIPT)
    brief = {"seed": 1, "talker": forced(12)}
    stored, sent, neither = (
        client.speak(TEXT, **brief, **more).result().audio
        for more in ({"voice": "Aunt Ada"}, {"ref_audio": recording, "ref_text": TRANSCRIPT}, {})
    )
    assert_same_audio(stored, sent, steps=2)
    assert not np.array_equal(stored, neither)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("voxcpm2", {"predictor": {"top_k": 5}}, "predictor.top_k: this model's predictor is a flow"),
        ("voxcpm2", {"instructions": "slow " * 2000}, "instructions: the prompt has"),
        (
            "ming",
            {"instructions": '{"mood": "sad"}'},
            "instructions: there is no attribute 'mood'; choose from dialect",
        ),
        ("ming", {"instructions": '{"emotion": '}, "instructions: expected plain text, or a JSON object"),
        ("ming", {"speaker_embedding": "[1, 2]"}, "speaker_embedding: expected 192 numbers"),
        (
            "omnivoice",
            {"instructions": "cheerful"},
            "instructions: there is no attribute 'cheerful'; list some of male",
        ),
        ("omnivoice", {"instructions": "male, 女"}, "instructions: 'male' and 'female' cannot go together"),
        ("omnivoice", {"language": "<|lang_end|>"}, "language: there is no language"),
        ("omnivoice", {"talker": {"temperature": 1}}, "talker.temperature: this model always takes its likeliest"),
        ("voxtral", {"voice": "bob"}, "choose from neutral_female, casual_male, fr_female"),
    ],
)
def test_a_bad_request_is_refused_by_name(chain_of, kind, options, message):
    [trace] = finish(chain_of(kind), speech(TEXT, **options))
    assert message in trace.bodies(Failed, "front")[0].message
    assert_idle(chain_of(kind))


def test_fish_keeps_its_speaker_tags_and_no_other_special_token(chain_of):
    prompts = chain_of("fish").workers["talker"]._prompts
    piece = prompts.text_source(speech("<|speaker:1|>[softly] Go.")).next()
    assert piece.text == "<|speaker:1|>[softly] Go."
    [end_of_turn] = chain_of("fish").workers["talker"].model.text_rows(prompts.tokenizer.markup("<|im_end|>"))
    rows = prompts.prompt_builder(speech(TEXT), "", None, "").prompt("Go.<|im_end|>").rows
    assert rows.count(end_of_turn) == 2


def test_openais_voices_find_voxtrals_like(tiny_voice):
    voices = registry.load(Settings(str(tiny_voice["voxtral"]))).voices
    assert [voices.resolve(name) for name in (None, "onyx", "nova")] == [
        "neutral_female",
        "casual_male",
        "neutral_female",
    ]


def test_omnivoice_reckons_lengths_and_names_languages_as_its_makers_do(chain_of, makers):
    rules = makers["omnivoice rules"]
    assert [[text, example, estimate_frames(text, example, 90)] for text, example, _ in rules["durations"]] == rules[
        "durations"
    ]
    prompts = chain_of("omnivoice").workers["talker"]._prompts
    theirs = {name: code for name, code in rules["languages"].items() if name in omnivoice_prompt.TO_LANGUAGE_CODE}
    ours = {name: prompts.language(speech(TEXT, language=name)) for name in theirs}
    assert len(theirs) > 80
    assert {name: omnivoice_prompt.OWN_CODES.get(code, code) for name, code in ours.items()} == theirs


@pytest.mark.parametrize(
    ("kind", "file", "change", "message"),
    [
        ("voxcpm2", "audiovae.pth", None, "lacks audiovae.safetensors"),
        ("voxcpm2", "config.json", {"audio_vae_config": {"use_noise_block": True}}, "not supported.*use_noise_block"),
        ("ming", "tokenizer.json", None, "lacks tokenizer.json"),
        ("omnivoice", "audio_tokenizer/config.json", None, "no readable audio_tokenizer/config.json"),
        ("fish", "config.json", {"codec_config": {}}, "has the shape .*, but config.json implies"),
        ("voxtral", "params.json", {"quantization": {"qformat_weight": "fp8_e4m3"}}, "not supported.*quantization"),
        ("voxtral", "voice_embedding/fr_female.pt", None, "lacks voice_embedding/fr_female.pt"),
    ],
)
def test_a_folder_that_cannot_be_served_says_why(tiny_voice, tmp_path, kind, file, change, message):
    path = shutil.copytree(tiny_voice[kind], tmp_path / kind) / file
    if change:
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    else:
        path.unlink()
    with pytest.raises(SetupError, match=message):
        local_chain(tmp_path / kind, STAGES)
