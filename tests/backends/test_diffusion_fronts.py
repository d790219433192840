"""Pictures and videos through the real server."""

import base64
import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pytest
import tritonclient.http
from PIL import Image

from omnitriton.client import OmnitritonError
from tests.support import servers
from tests.support.drawings import CASES, GUIDED, OTHER, PROMPT, SMALL, SQUARE, Case, frames, gap, photo, pixels, saved
from tests.support.launches import memory_capped

LONG = {"width": 256, "height": 256, "num_inference_steps": 200}


def dit(server):
    return server.client.status()["stages"]["dit"]


@pytest.mark.parametrize("case", CASES["qwen_image"], ids=["guided", "plain", "redrawn", "masked"])
def test_pictures_equal_diffusers(drawing, tiny_drawing, case):
    ours, progress = case.served(drawing.client)
    assert gap(ours, case.expected(tiny_drawing("qwen_image"))) <= 2
    assert gap(ours, case.served(drawing.client, OTHER)[0]) > 20
    assert progress == sorted(set(progress)) and progress[-1] == 1 and len(progress) >= 3


def test_batched_requests_equal_their_solo_runs(drawing):
    sizes = [(64, 32), (48, 64), (64, 64), (32, 32)]
    cases = [
        Case(
            {"width": width, "height": height, "seed": at, "num_inference_steps": 40 + at} | (GUIDED if at % 2 else {})
        )
        for at, (width, height) in enumerate(sizes)
    ]
    asks = [(case, drawing.client, text) for case, text in zip(cases, [PROMPT, OTHER] * 2, strict=True)]
    alone = [Case.served(*ask)[0] for ask in asks]
    before = dit(drawing)["batched_steps"]
    with ThreadPoolExecutor(len(asks)) as pool:
        together = [made for made, _ in pool.map(lambda ask: Case.served(*ask), asks)]
    assert dit(drawing)["batched_steps"] > before
    assert max(map(gap, alone, together)) <= 1


def test_an_adapter_acts_on_its_own_request_alone(drawing, tiny_drawing):
    cases = [Case(SMALL | {"num_inference_steps": 9} | lora) for lora in ({"lora": "ink", "lora_scale": 0.5}, {})]
    with ThreadPoolExecutor(2) as pool:
        made = [each for each, _ in pool.map(lambda case: case.served(drawing.client), cases)]
    assert all(
        gap(ours, case.expected(tiny_drawing("qwen_image"))) <= 2 for ours, case in zip(made, cases, strict=True)
    )
    assert gap(*made) > 20


def test_speech_and_a_small_picture_pass_a_large_one_which_is_then_cancelled(drawing):
    large = iter(stream := drawing.client.draw(PROMPT, n=10, **LONG | GUIDED))
    next(large)
    assert len(drawing.client.speak("Good day.", talker={"max_tokens": 4, "min_tokens": 4}).result().audio) == 4 * 1920
    assert drawing.client.draw(OTHER, **SMALL).result().images
    assert dit(drawing)["streams"] == 1
    stream.cancel()
    drawing.wait_until_idle()


def test_the_unary_twin_over_http(drawing):
    result = servers.infer(drawing, "image_unary", tritonclient.http, text_input=PROMPT, sampling_parameters=SMALL)
    ours = pixels(map(base64.b64decode, result.as_numpy("image_output")))
    assert gap(ours, Case(SMALL).served(drawing.client)[0]) == 0


def test_photos_as_people_have_them(drawing):
    def redrawn(file):
        return pixels(drawing.client.draw(PROMPT, image=file, **SMALL | {"strength": 0.4}).result().images)

    colour = photo()
    grey = photo().convert("L")
    turned = Image.Exif()
    turned[0x0112] = 6
    (clear := colour.convert("RGBA")).paste((9, 9, 9, 0), (0, 0, 32, 32))
    (whitened := colour.copy()).paste("white", (0, 0, 32, 32))
    alike = [
        (colour, saved(colour.rotate(90, expand=True), exif=turned)),
        (colour, saved(colour, "WEBP", lossless=True)),
        (colour, saved(colour.convert("CMYK"), "TIFF")),
        (whitened, saved(clear)),
        (grey.convert("RGB"), saved(grey)),
        (grey.convert("RGB"), saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))),
    ]
    for plain, file in alike:
        assert gap(redrawn(file), redrawn(saved(plain))) == 0
    assert gap(redrawn(saved(colour)), redrawn(saved(whitened))) > 20


BAD = [
    ({"width": 50}, "width: must be a multiple of 16 from 16 to 8192, such as 48, not 50"),
    ({"width": 16, "height": 16384}, "height: must be .* to 8192"),
    ({"width": 2064, "height": 2048}, "4227072 pixels, and the limit is 4194304"),
    ({"height": None}, "give both width and height"),
    ({"height": 0}, "height"),
    ({"num_inference_steps": 201}, "the limit is 200"),
    ({"n": 11}, "<= 10"),
    ({"lora": "oil"}, "no adapter 'oil'; choose from ink"),
    ({"lora_scale": 1}, "needs a lora"),
    ({"guidance_scale": 7}, "guidance_scale: has no meaning .* true_cfg_scale"),
    ({"max_tokens": 9}, "max_tokens: has no meaning"),
    ({"num_frames": 9}, "num_frames: has no meaning"),
    ({"image": saved(photo())[:90]}, "image: the file is damaged"),
    ({"image": [saved(photo())] * 2}, "there are 2 pictures, and this model takes 1"),
    ({"image": saved(photo(200, 4))}, "one side may be 32 times the other"),
    ({"image": saved(photo()), "strength": 0.1}, "strength: leaves no step"),
    ({"image": saved(photo()), "mask": b"not a picture"}, "mask: the file is damaged"),
    ({"mask": saved(photo())}, "a mask needs the image"),
]


@pytest.mark.parametrize(("given", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input_is_refused_before_any_denoising(drawing, given, message):
    before = dit(drawing)["steps"]
    with memory_capped(drawing), pytest.raises(OmnitritonError, match=message):
        drawing.client.draw(PROMPT, **SMALL | given).result()
    assert dit(drawing)["steps"] == before


def test_a_flow_shift_is_refused_where_it_would_divide_by_zero(drawing):
    assert drawing.client.draw(PROMPT, **SMALL, flow_shift=1e-7).result().images
    with pytest.raises(OmnitritonError, match="flow_shift"):
        drawing.client.draw(PROMPT, **SMALL, flow_shift=1e-30).result()


def test_a_prompt_that_is_cut_says_so(drawing):
    assert drawing.client.draw("the " * 600, **SMALL).result().finish_reason == "length"
    assert drawing.client.draw("the " * 6, **SMALL).result().finish_reason == "stop"


def test_a_front_that_the_model_lacks_names_the_right_one(drawing):
    with pytest.raises(OmnitritonError, match="makes no video: call image"):
        drawing.client.film(PROMPT).result()


def test_a_front_that_a_video_model_lacks_names_the_right_one(filming):
    with pytest.raises(OmnitritonError, match="makes no image: call video"):
        filming.client.draw(PROMPT).result()
    with pytest.raises(OmnitritonError, match="has only an image model"):
        filming.client.speak("Hello").result()


def test_a_video_and_its_sound_equal_diffusers(filming, tiny_drawing):
    case = Case(SQUARE)
    ours, progress = case.served(filming.client)
    assert gap(ours, case.expected(tiny_drawing("ltx2"))) <= 2
    assert progress == pytest.approx([1 / 3, 2 / 3, 1])
    usual = filming.client.film(PROMPT, **SQUARE).result().video
    sound = case.output(tiny_drawing("ltx2"))[1][0].numpy()
    with av.open(io.BytesIO(usual)) as container:
        video = container.streams.video[0]
        assert (video.name, video.pix_fmt, video.average_rate, video.frames) == ("h264", "yuv420p", 24, 9)
        heard = np.concatenate([block.to_ndarray() for block in container.decode(audio=0)], 1)
    assert np.corrcoef(heard[:, : sound.shape[1]].ravel(), sound.ravel())[0, 1] > 0.8  # AAC is lossy
    assert np.abs((frames(usual) - ours.astype(float)) @ [0.299, 0.587, 0.114]).mean() < 12  # colour is subsampled


def test_seconds_become_frames(filming):
    assert (
        len(frames(filming.client.film(PROMPT, **SQUARE | {"num_frames": None}, seconds=2, fps=8).result().video)) == 17
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"num_frames": 10}, "1 more than a multiple of 8, such as 9 or 17"),
        ({"num_frames": 265}, "the limit is 257"),
        ({"num_frames": None, "seconds": 60}, "the limit is 257"),
        ({"height": 32}, "a multiple of 32 from 64"),
        ({"video": b"not a video"}, "takes only text and image"),
    ],
)
def test_bad_videos_are_refused_before_any_denoising(filming, given, message):
    before = dit(filming)["steps"]
    with memory_capped(filming), pytest.raises(OmnitritonError, match=message):
        filming.client.film(PROMPT, **SQUARE | given).result()
    assert dit(filming)["steps"] == before


def test_the_draw_command(drawing, tmp_path):
    flags = ["--size", "64x32", "--steps", 3, "--seed", 5]
    done = drawing.command("draw", PROMPT, *flags, "-n", 2, cwd=tmp_path)
    assert "100%" in done.stderr, done.stderr
    made = pixels(path.read_bytes() for path in sorted(tmp_path.glob("picture*.png")))
    assert gap(made, Case(SMALL | {"n": 2}).served(drawing.client)[0]) == 0
    refused = drawing.command("draw", PROMPT, "--size", "50x50", cwd=tmp_path)
    assert refused.returncode and "multiple of 16" in refused.stderr and "Traceback" not in refused.stderr


def test_the_draw_command_makes_a_video(filming, tmp_path):
    filming.command("draw", PROMPT, "--size", "64x64", "--steps", 2, "--frames", 9, cwd=tmp_path, check=True)
    assert len(frames((tmp_path / "video.mp4").read_bytes())) == 9


def test_perf_analyzer(drawing, tmp_path):
    """With the shipped input, at a size that suits a CPU."""
    shipped = json.loads((servers.ROOT / "tools/perf_analyzer/image.json").read_text())
    for each in shipped["data"]:
        each["sampling_parameters"] = [json.dumps(json.loads(each["sampling_parameters"][0]) | SMALL)]
    (tmp_path / "input.json").write_text(json.dumps(shipped))
    command = [Path(sys.executable).with_name("perf_analyzer"), "-m", "image", "-u", drawing.url, "-i", "grpc"]
    command += ["--async", "--streaming", "--input-data", tmp_path / "input.json", "--request-count", "4"]
    before = dit(drawing)["steps"]
    assert "Throughput" in subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    drawing.wait_until_idle()
    assert dit(drawing)["steps"] >= before + 4 * SMALL["num_inference_steps"]


@pytest.mark.slow
def test_the_example(drawing, tmp_path):
    subprocess.run([sys.executable, servers.ROOT / "client/sdk_draw.py", PROMPT, drawing.url], cwd=tmp_path, check=True)
    assert Image.open(tmp_path / "picture.png").size == (1024, 1024)
