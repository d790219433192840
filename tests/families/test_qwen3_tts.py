"""Tiny Qwen3-TTS checkpoints of all three kinds, through the real server, against the makers' package."""

import json
import re
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from omnitriton.client import SAMPLE_RATE, OmnitritonError
from omnitriton.families import registry
from omnitriton.families.qwen3_tts import config as tts_config
from omnitriton.families.qwen3_tts import models
from omnitriton.families.qwen3_tts import reference_audio as clip_encoders
from omnitriton.loading.weights import MetaWeights
from omnitriton.protocol.settings import Settings
from tests.support import files, qwen_tts, servers
from tests.support.chains import speech
from tests.support.reference import assert_same_audio
from tools.checkpoints import tts_presets

FRAMES = 30
TEXT = "Hello there, 世界. Fine."
SENTENCE = "Hello there, 世界, and welcome."  # a live clone's every sentence is a passage
GREEDY = {"talker": {"temperature": 0, "max_tokens": FRAMES}, "predictor": {"temperature": 0}}
REAL_LISTS = servers.ROOT.parent / "shared/shapes"


def clip(seconds, silence=0):
    noise = np.random.default_rng(0).normal(0, 0.1, int(seconds * SAMPLE_RATE)).astype(np.float32)
    return files.wav(np.pad(files.chirp(seconds, SAMPLE_RATE) + noise, (0, int(silence * SAMPLE_RATE))), SAMPLE_RATE)


SECONDS = {"short": 1.03, "long": 4}
CLIPS = {name: clip(seconds) for name, seconds in SECONDS.items()}
CASES = {  # the kind of checkpoint, and our inputs
    "preset": ("custom_voice", {"voice": "Ryan"}),
    "language and instructions": (
        "custom_voice",
        {"voice": "serena", "language": "German", "instructions": "Whisper."},
    ),
    "dialect": ("custom_voice", {"voice": "eric"}),
    "live": ("custom_voice", {"voice": "ryan", "language": "english"}),
    "design": ("voice_design", {"instructions": "A deep, slow voice."}),
    "clip alone": ("base", {"ref_audio": "long"}),
    "clip shorter than the text": ("base", {"ref_audio": "short", "ref_text": "Hi you."}),
    "clip longer than the text": ("base", {"ref_audio": "long", "ref_text": "Hi.", "language": "english"}),
    "live clone": ("base", {"ref_audio": "short", "ref_text": "Hi you."}),
}


@pytest.fixture(scope="module")
def expected(tts_checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    theirs = {}
    for name, (kind, ours) in CASES.items():
        case = {{"voice": "speaker", "instructions": "instruct"}.get(key, key): value for key, value in ours.items()}
        if kind == "base":
            (path := folder / f"{name}.wav").write_bytes(clip(SECONDS[ours["ref_audio"]], 0.5 * ("ref_text" in ours)))
            case |= {"ref_audio": path, "x_vector_only_mode": "ref_text" not in ours}
        case |= {"non_streaming_mode": "live" not in name, "text": SENTENCE if name == "live clone" else TEXT}
        theirs[name] = case | {"checkpoint": tts_checkpoints[kind], "frames": FRAMES}
    return qwen_tts.expected(folder, theirs)


@pytest.fixture(scope="module")
def served(tts_checkpoints, cloning, tmp_path_factory):
    with ExitStack() as stack:
        yield {"base": cloning} | {
            kind: stack.enter_context(servers.built(tmp_path_factory.mktemp(kind), tts_checkpoints[kind]))
            for kind in ("custom_voice", "voice_design")
        }


@pytest.mark.parametrize("case", [name for name in CASES if "live" not in name])
def test_codes_and_samples_are_the_makers_own(served, expected, case):
    kind, inputs = CASES[case]
    inputs = inputs | ({"ref_audio": CLIPS[inputs["ref_audio"]]} if kind == "base" else {})
    audio = served[kind].client.speak(TEXT, **inputs, **GREEDY).result().audio
    assert served[kind].trace(speech(TEXT, **inputs, **GREEDY), ["talker"]).codes == expected[case]["codes"].tolist()
    assert_same_audio(audio, expected[case]["audio"][-FRAMES * 1920 :])


def test_the_cases_differ_from_each_other(expected):
    assert len({result["codes"][-FRAMES:].tobytes() for result in expected.values()}) == len(CASES)


def test_live_text_gives_the_makers_streaming_mode(served, expected):
    pieces = [TEXT[at : at + 3] for at in range(0, len(TEXT), 3)]
    reply = served["custom_voice"].client.speak_live(pieces, **CASES["live"][1], **GREEDY).result()
    assert_same_audio(reply.audio, expected["live"]["audio"])
    inputs = CASES["live clone"][1] | {"ref_audio": CLIPS["short"]}
    reply = served["base"].client.speak_live(SENTENCE, **inputs, **GREEDY).result()
    assert_same_audio(reply.audio, expected["live clone"]["audio"][-FRAMES * 1920 :])


def test_a_speaker_embedding_clones_as_its_clip_does(served, expected):
    reply = served["base"].client.speak(TEXT, speaker_embedding=expected["clip alone"]["embedding"], **GREEDY).result()
    assert_same_audio(reply.audio, expected["clip alone"]["audio"])


def test_a_checkpoint_refuses_the_tasks_of_the_other_kinds(served):
    presets = served["custom_voice"].client
    designs = served["voice_design"].client
    for attempt, message in (
        (presets.speak("hi", voice="bob").result, "voice: there is no voice 'bob'; choose from ryan, serena, eric"),
        (presets.speak("hi", language="Klingon").result, "language: .* choose from auto, english, german, chinese$"),
        (designs.speak("hi", ref_audio=CLIPS["long"]).result, "ref_audio: .* does not take"),
        (served["base"].client.speak("hi", instructions="Shout.").result, "instructions: .* does not take"),
        (lambda: presets.add_voice("me", CLIPS["long"]), "this model cannot clone"),
        (presets.chat("hi").result, "model: .* only speaks"),
    ):
        with pytest.raises(OmnitritonError, match=message):
            attempt()


@pytest.mark.skipif(not REAL_LISTS.is_dir(), reason="the real checkpoints' tensor lists are not in the repository")
def test_the_loader_accounts_for_every_tensor_of_the_published_checkpoints(tmp_path):
    def real(name):
        tensors = json.loads((REAL_LISTS / f"qwen3-tts-12hz-{name}.tensors.json").read_text())
        return {name: tuple(tensor["shape"]) for name, tensor in tensors.items()}

    (tmp_path / tts_config.CODEC_FOLDER).mkdir()
    (tmp_path / "config.json").write_text(json.dumps(tts_presets.qwen3_tts("voice_design")))
    (tmp_path / tts_config.CODEC_FOLDER / "config.json").write_bytes(
        (REAL_LISTS / "qwen3-tts-12hz-speech-tokenizer.json").read_bytes()
    )
    family = registry.load(Settings(str(tmp_path)))
    (talker, speaker, codec) = (MetaWeights(torch.bfloat16) for _ in range(3))
    models.talker_model(talker, family.config.talker_config)
    models.Code2Wav(codec, family.codec_config.decoder_config, 1)
    clip_encoders.ReferenceEncoder(speaker, codec, family.config, family.codec_config)
    assert (talker.shapes, len(talker.shapes)) == (real("1.7B-voicedesign"), 404)
    published = real("speech-tokenizer")
    # The talker takes 16 of the encoder's 32 codebooks, and no code is turned back into a vector there.
    unused = re.compile(r"encoder\.quantizer\..*(initialized|output_proj|layers\.(1[5-9]|[23]\d)\.)")
    assert len(published) == 496
    assert codec.shapes == {name: shape for name, shape in published.items() if not unused.match(name)}
    assert family.codec_config.decoder_config == tts_config.CodecConfig().decoder_config
