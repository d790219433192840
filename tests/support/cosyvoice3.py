"""The requests that CosyVoice3's makers' code answered on the tiny checkpoint. recorded/README.md says how."""

from pathlib import Path

import numpy as np

from tests.support import files

RECORDED = Path(__file__).parents[1] / "recorded/cosyvoice3.npz"
STRIDE = 7  # of the samples that are kept
TEXT = "the sea was low [breath] and far out"
CLIP = files.chirp(1.5, 24_000) + 0.02 * np.random.RandomState(0).standard_normal(36_000).astype(np.float32)
CLONE = {"ref_audio": files.wav(CLIP, 24_000)}
EXAMPLE = CLONE | {"ref_text": "one two, six"}
CASES = {  # the text, the other inputs, and the most frames
    "example": (TEXT, EXAMPLE, 30),
    "clip alone": ("你好 [j][ǐ] [AH0]", CLONE, 12),
    "instructions": (TEXT, EXAMPLE | {"instructions": "say it low"}, 5),
    "embedding": (TEXT, {"speaker_embedding": np.sin(np.arange(192)).round(3).tolist()}, 26),
    "live": ("the sea was low", EXAMPLE, 30),
    "long": (TEXT, EXAMPLE, 150),
}
