"""Families from other packages, by the example in the docs."""

import sys

import numpy as np
import pytest

from omnitriton.families import registry
from omnitriton.protocol.errors import RequestError, SetupError
from omnitriton.protocol.messages import Capabilities, Close, Text
from omnitriton.protocol.settings import Settings
from omnitriton.stages.talker.voices import VoiceResolver
from tests.support.chains import assert_idle, local_chain, speech
from tests.support.tones import BLOCKS, install


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "config.json").write_text(BLOCKS["json"])
    yield tmp_path
    sys.modules.pop("tones", None)


def test_the_example_speaks(checkpoint):
    install(checkpoint, BLOCKS["python"])
    chain = local_chain(checkpoint, ["talker", "code2wav"])
    low, high, fast = chain.run(speech("ab"), speech("ab", voice="High"), speech("ab", speed=2))
    pitches = [np.abs(np.fft.rfft(tone)).argmax() * 10 for each in (low, high) for tone in each.audio.reshape(2, -1)]
    assert (pitches, len(fast.audio), low.ended) == ([230, 240, 670, 680], 2400, True)

    stream, live = chain.start(speech("a", live=True))
    chain.settle()
    assert (len(live.audio), live.ended) == (2400, False)
    chain.send(stream, "talker", Text("b")), chain.send(stream, "talker", Close())
    chain.settle()
    assert np.array_equal(live.audio, low.audio)
    with pytest.raises(RuntimeError, match="voice: there is no voice 'bass'; choose from low, high"):
        chain.run(speech("ab", voice="bass"))
    assert_idle(chain)


@pytest.mark.parametrize("config", ['{"model_type": "bert"}', "{}", "", "[]"])
def test_a_checkpoint_of_no_family_lists_the_known_ones(checkpoint, config):
    install(checkpoint, BLOCKS["python"])
    (checkpoint / "config.json").write_text(config)
    with pytest.raises(SetupError, match=r"the supported ones are tones, cosyvoice3, .*qwen3_tts, qwen2_5_omni"):
        registry.load(Settings(str(checkpoint)))


@pytest.mark.parametrize("code", ["import no_such_package", "Tones = dict"])
def test_a_broken_package_is_named_and_stops_no_other_family(checkpoint, caplog, code):
    install(checkpoint, code)
    (checkpoint / "config.json").write_text('{"model_type": "qwen2_5_omni"}')
    assert registry.load(Settings(str(checkpoint))).capabilities.family == "qwen2_5_omni"
    assert "the family tones (tones:Tones) cannot be loaded" in caplog.text


@pytest.mark.parametrize("voice", [None, "alloy", "bob"])
@pytest.mark.parametrize("speech_inputs", [[], ["ref_audio"]])
def test_a_family_with_no_preset_voice_says_so(tmp_path, voice, speech_inputs):
    capabilities = Capabilities("tones", "tones", ["speech"], ["text"], ["audio"], [], speech_inputs)
    voices = VoiceResolver(capabilities, Settings(data_dir=str(tmp_path)), {})
    with pytest.raises(RequestError, match=r"^voice: .*this model has no preset voice") as raised:
        voices.resolve(voice)
    assert ("send ref_audio" in str(raised.value)) == bool(speech_inputs)
