"""The requests for which DreamID-Omni's makers' code was recorded."""

from tests.support import files
from tests.support.drawings import Case, ramps

KEPT_FRAMES = [0, 1, 62, 120]
STRIDE = 23  # of the samples that are kept
FACES = ramps(90, 120, 1), ramps(200, 50, 2)
VOICES = files.chirp(2.5), files.chirp(3, pitch=330)
SMALL = {"width": 64, "height": 32, "num_inference_steps": 3, "num_frames": 121}
OTHERWISE = {"negative_prompt": "fog", "audio_negative_prompt": "", "flow_shift": 2, "width": 32, "height": 64}
OTHERWISE |= {"guidance_scale": 2, "image_guidance_scale": 0, "audio_guidance_scale": 1, "voice_guidance_scale": 0.5}
FILMS = {
    "one": (Case(SMALL | {"seed": 1}, FACES[:1], voices=VOICES[:1]), "<sub1> says,  <S>Hello &amp; welcome.<E>"),
    "two": (Case(SMALL | OTHERWISE | {"seed": 2}, FACES, voices=VOICES), "<sub1> nods, and <sub2> waves"),
}
