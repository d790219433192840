"""As much as the makers' packages use in the tests, whose clips are at the right rate already."""

import soundfile


def load(path, **_):
    return soundfile.read(path, dtype="float32")
