"""DreamID-Omni, against the recordings in recorded/dreamid."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import torch
from msgspec.structs import replace

from omnitriton.client import OmnitritonError
from omnitriton.families import registry
from omnitriton.families.dreamid import dit, vae
from omnitriton.launch import planning, repository
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import DitRequest, Failed
from omnitriton.protocol.topology import FRONT
from omnitriton.stages.arrays import to_array
from tests.support import files, servers
from tests.support.chains import assert_idle
from tests.support.drawings import LocalStages, frames, gap, saved
from tests.support.dreamid import FACES, FILMS, KEPT_FRAMES, SMALL, STRIDE, VOICES
from tests.support.gateway_fixtures import gateway
from tests.support.tensors import digest
from tools.checkpoints import tiny_dreamid

RECORDED = servers.ROOT / "tests/recorded/dreamid"
MAKERS = np.load(RECORDED / "makers.npz")
ONE = {"image": saved(FACES[0]), "audio": files.wav(VOICES[0])}


def assert_recorded(name, made):
    assert len(made) == 121 and gap(made[KEPT_FRAMES], MAKERS[f"{name} frames"]) <= 1


def assert_recorded_sound(name, mp4):
    """It has been through AAC."""
    with av.open(io.BytesIO(mp4)) as container:
        sound = np.concatenate([each.to_ndarray()[0] for each in container.decode(audio=0)])[::STRIDE]
    expected = MAKERS[f"{name} sound"]
    assert np.corrcoef(sound[: len(expected)], expected)[0, 1] > 0.97


@pytest.fixture(scope="module")
def local(tiny_drawing):
    return LocalStages(tiny_drawing("dreamid"))


def test_videos_at_once_and_their_sound_are_the_references(dreamid):
    def film(ask):
        case, text = ask
        return list(dreamid.client.film(text, **case.files(), **case.parameters, lossless=True))

    with ThreadPoolExecutor() as pool:
        for name, chunks in zip(FILMS, pool.map(film, FILMS.values()), strict=True):
            assert_recorded(name, frames(chunks[-1].video))
            assert_recorded_sound(name, chunks[-1].video)
            assert [chunk.progress for chunk in chunks if chunk.progress][:3] == pytest.approx([1 / 3, 2 / 3, 1])
    dreamid.wait_until_idle()


def test_the_gateway_takes_voices_as_files_of_a_form(dreamid):
    case, text = FILMS["two"]
    own = {key: value for key, value in case.parameters.items() if key not in ("width", "height")}
    form = {"prompt": text, "size": "32x64"} | own | {"audio_negative_prompt": " "}
    sent = [("input_reference", saved(face)) for face in FACES] + [
        ("audio_reference", files.wav(each)) for each in VOICES
    ]
    with gateway(dreamid) as api:
        made = api.http.post("/v1/videos/sync", data=form, files=sent)
        refused = api.http.post("/v1/videos/sync", data=form, files=sent[:3])
    assert_recorded_sound("two", made.content)
    assert refused.status_code == 400 and refused.json()["error"]["param"] == "audio_reference"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"audio": None}, "audio: send a picture of each person's face and a recording .* this has 1 and 0"),
        ({"image": None}, "image: send a picture of each"),
        ({"image": [ONE["image"]] * 3}, "there are 3 pictures, and this model takes 2 at most"),
        ({"audio": files.wav(files.chirp(0.5))}, "audio: a voice needs a second of speech, and this has 0.50"),
        ({"audio": files.wav(0 * files.chirp(3))}, "audio: a voice needs a second of speech, and this is silent"),
        ({"audio": b"RIFF"}, "audio: the file"),
        ({"seconds": 8}, "seconds: this model makes only videos of one length: leave it out, or give 5"),
        ({"width": 48}, "a multiple of 32"),
        ({"audio_negative_prompt": "hum " * 200}, "audio_negative_prompt: the text has 801 tokens, .* reads 512"),
        ({"mask": ONE["image"]}, "mask: .* takes only text and image and audio"),
    ],
    ids=["no voice", "no face", "three", "short", "silent", "damaged", "length", "size", "long text", "mask"],
)
def test_a_bad_request_is_told_why(dreamid, options, complaint):
    with pytest.raises(OmnitritonError, match=complaint):
        dreamid.client.film("a man speaks", **SMALL | ONE | options).result()


def test_it_makes_no_picture(dreamid):
    with pytest.raises(OmnitritonError, match="makes no image: call video"):
        dreamid.client.draw("a man").result()


@pytest.mark.parametrize("budget", [dit.BUDGET, 0], ids=["one pass", "a pass for each branch"])
def test_requests_share_steps_and_their_samples_are_the_references(local, monkeypatch, budget):
    def noted(*arguments):
        sounds.append(arguments[3][0, ::STRIDE])
        return mp4(*arguments)

    sounds = []
    mp4 = vae.mp4
    monkeypatch.setattr(vae, "mp4", noted)
    monkeypatch.setattr(dit, "BUDGET", budget)
    shared = local.dit.counters()["batched_steps"]
    for name, trace in zip(FILMS, local.start_together(*FILMS.values()), strict=True):
        assert_recorded(name, local.finish(trace))
    for name in FILMS:
        assert min(abs(sound - MAKERS[f"{name} sound"]).max() for sound in sounds) < 1e-3
    assert local.dit.counters()["batched_steps"] > shared
    local.chain.settle()
    assert_idle(local.chain)


def test_a_recording_that_begins_with_a_pause_gives_its_loudest_second(local):
    case, text = FILMS["one"]
    late = np.concatenate([0.01 * files.chirp(3), VOICES[0][16_000:32_000], 0.5 * files.chirp(1, pitch=330)])
    assert_recorded("one", local.finish(local.start(case._replace(voices=(late,)), text)))


def test_a_short_recording_gives_its_last_second_and_the_dit_stage_refuses_what_would_stop_it(local):
    case, text = FILMS["one"]
    local.finish(trace := local.start(case._replace(voices=(VOICES[0][12_000:32_000],)), text))
    assert_recorded("one", local.finish(trace))
    [good] = trace.bodies(DitRequest, "dit")
    for change in (
        {"prompts": good.prompts[:2]},
        {"references": good.references[:1]},
        {"references": [*good.references, good.references[1]]},
        {"sound_noise": to_array(torch.zeros(9, 20))},
    ):
        _, trace = local.chain.start(replace(good, **change), "dit")
        local.chain.settle()
        assert "not for this model" in trace.bodies(Failed, FRONT)[0].message


def test_the_loader_reads_every_tensor_of_the_published_shape_but_the_vocoders_fixed_filters(tmp_path):
    read = tiny_dreamid.tensors_read(tiny_dreamid.describe(tmp_path))
    built = json.loads((RECORDED / "makers.json").read_text())
    assert {file: digest(shapes) for file, shapes in read.items()} == {file: built[file]["digest"] for file in built}
    assert planning.report(repository.resolve([str(tmp_path)], gpu_memory="79GiB")).fits


def test_the_folder_of_the_dits_finds_the_others_beside_it(tiny_drawing, tmp_path):
    shutil.copytree(tiny_drawing("dreamid"), tmp_path, dirs_exist_ok=True)
    settings = repository.resolve([str(tmp_path / "DreamID_Omni")])
    registry.download(settings)
    (tmp_path / "MMAudio/ext_weights/v1-16.pth").unlink()
    with pytest.raises(SetupError, match=r"MMAudio lacks ext_weights/v1-16\.pth"):
        registry.download(settings)
