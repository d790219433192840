"""The image and video routes, through the `openai` package."""

import base64
import io
import json

import openai
import pytest
from PIL import Image

from omnitriton.client import Client, Omni, OmnitritonError
from tests.support.drawings import PROMPT, SMALL, SQUARE, frames, gap, left_half, photo, pixels, saved
from tests.support.gateway_fixtures import data_url, gateway, unread
from tests.support.servers import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")

FEW = {"num_inference_steps": 3, "seed": 5}


@pytest.fixture(scope="module")
def api(drawing):
    with gateway(drawing) as running:
        yield running


@pytest.fixture(scope="module")
def video_api(filming):
    with gateway(filming) as running:
        running.videos = openai.OpenAI(base_url=f"{running.url}/v1", api_key="none", max_retries=0).videos
        yield running


def valid(job):
    """The package's type allows only the four sizes of OpenAI's own model."""
    openai.types.Video.model_validate(job.to_dict(warnings=False) | {"size": "720x1280"})
    return job


def drawn(pictures):
    return pixels(base64.b64decode(each.b64_json) for each in pictures)


def generate(api, size="64x32", more=(), **options):
    return api.openai.images.generate(prompt=PROMPT, size=size, extra_body=FEW | dict(more), **options)


def edit(api, image, size="64x32", more=(), **options):
    return api.openai.images.edit(image=image, prompt=PROMPT, size=size, extra_body=FEW | dict(more), **options)


def test_pictures_are_tritons_own_whole_or_streamed(api, drawing):
    expected = pixels(drawing.client.draw(PROMPT, **SMALL, n=2).result().images)
    reply = generate(api, n=2, model="dall-e-2", response_format="b64_json")
    assert (gap(drawn(reply.data), expected), reply.size, reply.data[0].url) == (0, "64x32", None)
    assert gap(drawn(generate(api, n=2, stream=True)), expected) == 0
    assert gap(drawn(generate(api, "auto", {"width": 64, "height": 32}, n=2).data), expected) == 0
    assert len(api.openai.models.list().data) == 2


def test_each_field_changes_the_picture(api):
    guided = {"true_cfg_scale": 4, "negative_prompt": "fog"}
    changes = [{}, {"seed": 6}, {"num_inference_steps": 2}, guided, guided | {"negative_prompt": "an old boat"}]
    changes += [{"lora": "ink"}, {"lora": "ink", "lora_scale": 0.5}, {"output_format": "webp"}]
    changes += [{"output_format": "jpeg"}, {"output_format": "jpeg", "output_compression": 10}]
    files = [base64.b64decode(generate(api, more=more).data[0].b64_json) for more in changes]
    assert len(set(files)) == len(changes)
    assert [Image.open(io.BytesIO(file)).format for file in files[-4:]] == ["PNG", "WEBP", "JPEG", "JPEG"]


def test_an_edit_has_the_size_asked_for_and_is_upright_in_any_pixel_mode(api):
    picture = photo(96, 48)
    turned = Image.Exif()
    mild = {"strength": 0.4}
    turned[0x0112] = 6
    plain = drawn(edit(api, saved(picture), more=mild).data)
    assert plain.shape == (1, 32, 64, 3)
    for image in (saved(picture.rotate(90, expand=True), exif=turned), [saved(picture.convert("RGBA"))]):
        assert gap(drawn(edit(api, image, more=mild).data), plain) == 0
    assert gap(drawn(edit(api, saved(picture), more=mild, stream=True)), plain) == 0
    assert gap(drawn(edit(api, saved(photo(seed=1)), more=mild).data), plain) > 20


def test_a_mask_may_be_transparent_or_white_and_files_may_be_data_urls(api, drawing):
    picture = saved(photo())
    white = saved(left_half())
    (clear := photo().convert("RGBA")).paste((0, 0, 0, 0), (0, 0, 32, 32))
    expected = pixels(drawing.client.draw(PROMPT, image=picture, mask=white, **SMALL).result().images)
    assert gap(drawn(edit(api, picture, mask=saved(clear)).data), expected) == 0
    body = SMALL | {"prompt": PROMPT, "images": [{"image_url": data_url(picture)}], "mask_image": data_url(white)}
    assert (
        gap(drawn(api.openai.post("/images/edits", body=body, cast_to=openai.types.ImagesResponse).data), expected) == 0
    )


@pytest.mark.parametrize(
    ("more", "param"),
    [
        ({"size": "50x32"}, "size"),
        ({"size": "large"}, "size"),
        ({"prompt": " "}, "prompt"),
        ({"n": 11}, "n"),
        ({"guidance_scale": 7}, "guidance_scale"),
        ({"lora": "oil", "stream": True}, "lora"),
        ({"response_format": "url"}, "response_format"),
    ],
)
def test_a_bad_picture_is_a_400_that_names_the_field(api, more, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        generate(api, more=more)
    assert refusal.value.param == param


def test_an_abandoned_picture_stops(api, drawing):
    def dit():
        return drawing.client.status()["stages"]["dit"]

    before = dit()["steps"]
    long = {"prompt": PROMPT, "size": "512x512", "n": 4, "num_inference_steps": 200}
    with unread(api, "images/generations", long):
        wait_for(lambda: dit()["steps"] > before)
    drawing.wait_until_idle()
    assert dit()["steps"] - before < 100


@pytest.mark.slow
def test_a_cap_on_pixels_holds_on_every_route_and_in_a_batch(tiny_drawing):
    wide = {"width": 128, "height": 64}
    with Omni(tiny_drawing("qwen_image"), max_image_pixels=4096) as batch, gateway(batch) as api:
        for ask in (
            lambda: generate(api, "128x64"),
            lambda: generate(api, "auto", wide),
            lambda: generate(api, "auto", {"sampling_parameters": wide}),
            lambda: edit(api, saved(photo()), "128x64"),
        ):
            with pytest.raises(openai.BadRequestError, match="max_image_pixels"):
                ask()
        with Client(batch.url) as client, pytest.raises(OmnitritonError, match="max_image_pixels"):
            client.draw(PROMPT, **wide).result()
        refused, made = batch.generate([{"prompt": PROMPT, **wide}, PROMPT], [FEW], width=64, height=64)
        assert "max_image_pixels" in refused.error
        assert gap(pixels(made.images), drawn(generate(api, "64x64").data)) == 0


def test_a_video_is_a_job_that_is_polled_fetched_listed_and_deleted(video_api, filming):
    videos = video_api.videos
    start = saved(photo())
    exact = FEW | {"num_frames": 9, "sampling_parameters": json.dumps({"lossless": True})}
    job = videos.create(prompt=PROMPT, size="64x64", input_reference=start, extra_body=exact)
    job = valid(videos.poll(valid(job).id, poll_interval_ms=50))
    assert (job.status, job.progress, job.size) == ("completed", 100, "64x64")
    expected = frames(filming.client.film(PROMPT, image=start, lossless=True, **SQUARE).result().video)
    assert gap(frames(videos.download_content(job.id).content), expected) <= 1
    assert [each.id for each in videos.list()] == [job.id]
    assert videos.delete(job.id).deleted
    with pytest.raises(openai.NotFoundError):
        videos.retrieve(job.id)


def test_the_sync_route_answers_with_the_file_and_keeps_no_job(video_api, filming):
    form = {"prompt": PROMPT, "sampling_parameters": json.dumps({"lossless": True}), "flow_shift": 9, **SQUARE}
    reply = video_api.http.post("/v1/videos/sync", data=form | {"input_reference": ""})
    assert (reply.headers["content-type"], reply.headers["x-finish-reason"]) == ("video/mp4", "stop")
    shifted, usual = (filming.client.film(PROMPT, lossless=True, **SQUARE, **more) for more in ({"flow_shift": 9}, {}))
    assert gap(frames(reply.content), frames(shifted.result().video)) <= 1
    assert gap(frames(reply.content), frames(usual.result().video)) > 10
    assert video_api.videos.list().data == []
    for key in ("guidance_scale_2", "boundary_ratio"):  # this model has one DiT
        error = video_api.http.post("/v1/videos/sync", data=form | {key: 0.5}).json()["error"]
        assert error["param"] == key and "has no meaning" in error["message"]
    both = [("input_reference", saved(photo()))] * 2
    assert "there are 2 pictures" in video_api.http.post("/v1/videos/sync", data=form, files=both).text


@pytest.mark.slow
def test_an_abandoned_sync_video_stops(video_api, filming):
    def steps():
        return filming.client.status()["stages"]["dit"]["steps"]

    before = steps()
    long = {"prompt": PROMPT, "size": "256x256", "seconds": 4, "num_inference_steps": 200}
    with unread(video_api, "videos/sync", long):
        wait_for(lambda: steps() > before)
    filming.wait_until_idle()
    assert steps() - before < 200


def test_a_bad_video_makes_no_job_and_deleting_one_stops_it(video_api, filming):
    videos = video_api.videos
    cancelled = video_api.metric("finished_total", reason="cancelled")
    for options, param in (({"size": "50x64"}, "size"), ({"input_reference": b"\xffjunk"}, "input_reference")):
        with pytest.raises(openai.BadRequestError) as refusal:
            videos.create(prompt=PROMPT, **{"size": "64x64"} | options)
        assert (refusal.value.param, videos.list().data) == (param, [])
    job = videos.create(prompt=PROMPT, size="256x256", seconds="4", extra_body={"num_inference_steps": 200})
    with pytest.raises(openai.BadRequestError, match="no content"):
        videos.download_content(job.id)
    videos.delete(job.id)
    filming.wait_until_idle()
    assert video_api.metric("finished_total", reason="cancelled") == cancelled + 1
