"""The requests for which Ming-flash-omni's makers' code was recorded."""

import numpy as np

from tests.support import files, voices
from tests.support.drawings import ramps

REPLY_TOKENS = 10
PHOTO = ramps(160, 128, 1)  # these have sizes that need no scaling
FRAMES = [np.array(ramps(512, 256, pace)) for pace in (1, 2, 3, 4)]  # two a second
SOUND = files.chirp(1.37)
# Each is a system prompt, and the parts of the turns.
CHATS = {
    "text": (None, [["tell a tale"]]),
    "picture": (None, [[PHOTO, "what can you see"]]),
    "sound": (None, [[SOUND, "what was that"]]),
    "video": (None, [[FRAMES, "what goes on"]]),
    "conversation": ("you are wry", [["see", PHOTO], [" a fox"], [SOUND, "and now", PHOTO.rotate(90, expand=True)]]),
}
PATCHES = 13
SPEECH = {
    "preset": {"text": voices.TEXT},
    "cloned": {"text": voices.TEXT, "ref_audio": 1, "ref_text": "All was calm."},
    "instructed": {"text": voices.TEXT, "instructions": "slowly"},
}
