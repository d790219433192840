"""For Schemathesis. A body that is random throughout seldom passes the first check, so most keep one random field."""

import base64
import random

import schemathesis
from hypothesis import strategies

from tests.support import files

FILES = files.wav(files.chirp(1)), files.picture(files.pixels(0))
SOUND, PICTURE = (base64.b64encode(file).decode() for file in FILES)
UPLOAD = "upload:"
GOOD = {
    "/v1/audio/speech": {"input": "Hi."},
    "/v1/audio/speech/batch": {"items": [{"input": "Hi."}]},
    "/v1/audio/transcriptions": {"file": base64.b64encode(files.wav(0 * files.chirp(1))).decode()},
    "/v1/audio/translations": {"file": base64.b64encode(files.wav(0 * files.chirp(1))).decode()},
    "/v1/audio/voices": {"name": "ada", "audio_sample": SOUND},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    "/v1/images/edits": {"prompt": "A fox", "image": PICTURE, "size": "64x64"},
    "/v1/images/generations": {"prompt": "A fox"},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/videos": {"prompt": "A fox"},
}
chance = random.Random(1)

# Schemathesis 4.32's own type for files crashes its validator, so they are drawn as text, and sent as bytes.
cut_short = strategies.builds(lambda file, end: file[:end], strategies.sampled_from(FILES), strategies.integers(0, 999))
uploads = strategies.sampled_from(FILES) | cut_short | strategies.binary()
schemathesis.openapi.format("binary", uploads.map(lambda file: UPLOAD + file.hex()))


def with_files(value):
    if isinstance(value, dict):
        return {key: with_files(each) for key, each in value.items()}
    if isinstance(value, list):
        return [with_files(each) for each in value]
    if isinstance(value, str) and value.startswith(UPLOAD):
        return bytes.fromhex(value.removeprefix(UPLOAD))
    return value


@schemathesis.hook
def before_call(context, case, kwargs):
    if case.media_type == "multipart/form-data":
        case.body = with_files(case.body)
    if case.path in GOOD and isinstance(case.body, dict) and case.body and chance.random() < 0.8:
        case.body = GOOD[case.path] | dict([chance.choice(list(case.body.items()))])
    if isinstance(case.body, dict) and case.body.get("break_on_cut") is True:
        case.body["break_on_cut"] = False  # all speech is cut here, and the fuzzer takes a broken stream for a fault
