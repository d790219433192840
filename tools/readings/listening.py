"""What the default voice really says. wav2vec2 spells out what it hears, where Whisper would tidy it into digits."""

import re

import jiwer
import numpy as np
import soxr
import transformers

from omnitriton.backends.fronts import parsing
from omnitriton.families import registry
from omnitriton.protocol.settings import Settings
from omnitriton.protocol.topology import SAMPLE_RATE, SPEECH_CHAIN
from omnitriton.text.front_end import TextRules
from tools.local_chain import LocalChain
from tools.readings.sets import Sentence

RATE = 16_000


def listen(rules: TextRules, sentences: list[Sentence]) -> None:
    hear = transformers.pipeline("automatic-speech-recognition", "facebook/wav2vec2-base-960h", device="cpu")
    chain = LocalChain({stage: registry.build_worker(stage, Settings(device="cpu")) for stage in SPEECH_CHAIN.stages})
    given = []
    heard = []
    for sentence in sentences:
        inputs = parsing.Inputs({"text_input": [sentence.text.encode()], "sampling_parameters": [b'{"seed": 1}']})
        (trace,) = chain.run(parsing.speech(inputs))
        given.append(" ".join(re.findall(r"[\w']+", rules.preview(sentence.text, language="en-us").lower())))
        heard.append(hear(soxr.resample(trace.audio / np.float32(32768), SAMPLE_RATE, RATE))["text"].lower())
        print(f"  {sentence.text!r}\n    {heard[-1]}")
    print(f"wav2vec2's letters differ from the words that the voice was given by {jiwer.cer(given, heard):.1%}")
