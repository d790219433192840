import io
import random

import numpy as np
import onnxruntime
import pytest
import soundfile

from omnitriton.bench.recordings import recording
from omnitriton.media import vad
from omnitriton.media.vad_graph import published_graph


@pytest.mark.parametrize("at_a_time", [1, 7, 200])
def test_the_rearranged_graph_gives_the_published_ones_probabilities(at_a_time):
    samples, _ = soundfile.read(io.BytesIO(recording(6.4, vad.RATE, random.Random(0))), dtype="float32")
    frames = samples.reshape(-1, vad.FRAME)
    padded = np.pad(samples, (vad.CONTEXT, 0))
    heard = np.stack([padded[at : at + vad.CONTEXT + vad.FRAME] for at in range(0, len(samples), vad.FRAME)])
    state = np.zeros((1, 1, 128), np.float32)
    published = onnxruntime.InferenceSession(published_graph().SerializeToString())
    [expected, *_] = published.run(None, {"input": heard, "h": state, "c": state})
    activity = vad.VoiceActivity()
    found = np.concatenate([activity(frames[at : at + at_a_time]) for at in range(0, len(frames), at_a_time)])
    assert expected.min() < 0.3 < 0.9 < expected.max()
    np.testing.assert_allclose(found, expected, atol=1e-4)
