"""Pictures in a chat's reply, through Triton's `chat`, the SDK and the gateway."""

import base64

import openai
import pytest
import tritonclient.http

from omnitriton.client import OmnitritonError
from tests.support import servers
from tests.support.bagel import SMALL, WIDE
from tests.support.drawings import gap, pixels, saved
from tests.support.gateway_fixtures import gateway

PROMPT = "one old owl"
THINKING = SMALL | {"bot_task": "think"}


@pytest.fixture
def api(bagel):
    with gateway(bagel) as running:
        yield running


def pngs(parts):
    return [base64.b64decode(part["image_url"]["url"].removeprefix("data:image/png;base64,")) for part in parts]


def drawn(server, text=PROMPT, **options):
    return server.client.draw(text, seed=3, **options).result()


def test_the_sdk_gets_the_thought_and_then_progress_and_what_draw_gives(bagel):
    wanted = drawn(bagel, **THINKING, n=2)
    for modalities, text in (["text", "image"], wanted.text), (["image"], ""):
        chunks = list(bagel.client.chat(PROMPT, modalities=modalities, seed=3, image_parameters=THINKING | {"n": 2}))
        assert "".join(chunk.text for chunk in chunks) == text and wanted.text
        assert [chunk.progress for chunk in chunks if chunk.progress][-1] == 1
        assert gap(pixels(chunks[-1].images), pixels(wanted.images)) <= 1


def test_the_unary_twin_edits_over_http(bagel):
    parameters = {"modalities": ["image"], "seed": 3, "image_parameters": SMALL}
    inputs = {"text_input": PROMPT, "image": base64.b64encode(saved(WIDE)), "sampling_parameters": parameters}
    result = servers.infer(bagel, "chat_unary", tritonclient.http, **inputs)
    made = pixels(map(base64.b64decode, result.as_numpy("image_output")))
    assert gap(made, pixels(drawn(bagel, image=saved(WIDE), **SMALL).images)) <= 1


def test_openais_client_gets_a_picture_and_hands_it_back_to_be_edited_and_talked_about(api, bagel):
    options = {"modalities": ["text", "image"], "seed": 3, "temperature": 0.7, "extra_body": SMALL}
    messages = [{"role": "user", "content": PROMPT}]
    first = api.chat(messages=messages, **options).choices[0].message
    assert first.content == "" and gap(pixels(pngs(first.images)), pixels(drawn(bagel, **SMALL).images)) <= 1
    messages += [first, {"role": "user", "content": "add a cat"}]
    edit = api.chat(messages=messages, **options)
    talk = api.chat(messages=messages, max_tokens=1)
    assert edit.usage.prompt_tokens > talk.usage.prompt_tokens + 1000 > 2000


def test_a_stream_has_the_thought_and_the_picture_in_deltas(api, bagel):
    more = {"sampling_parameters": {"image_parameters": THINKING}}
    choices = [each.choices[0] for each in api.chat(PROMPT, modalities=["image"], seed=3, stream=True, extra_body=more)]
    wanted = drawn(bagel, **THINKING)
    assert "".join(choice.delta.content or "" for choice in choices) == wanted.text
    assert gap(pixels(pngs(choices[-2].delta.images)), pixels(wanted.images)) <= 1
    assert choices[-1].finish_reason == "stop"


def test_a_picture_that_the_sdk_has_sent_before_is_sent_again(bagel):
    url = f"data:image/png;base64,{base64.b64encode(saved(WIDE, compress_level=0)).decode()}"
    messages = [
        {"role": "user", "content": [{"type": "image_url", "image_url": url}, {"type": "text", "text": PROMPT}]}
    ]
    bagel.client.chat(messages=messages, max_tokens=1).result()
    reply = bagel.client.chat(messages=messages, modalities=["image"], seed=3, image_parameters=SMALL).result()
    assert gap(pixels(reply.images), pixels(drawn(bagel, image=saved(WIDE), **SMALL).images)) <= 1


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"modalities": ["image", "audio"]}, "a picture or speech, and not both"),
        ({"response_format": {"type": "json_object"}}, "only for a written reply"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, "the last message must be the user's"),
        ({"messages": [{"role": "assistant", "images": [7]}]}, "images"),
        ({"extra_body": {"width": 50, "height": 64}}, "multiple of 16"),
        ({"extra_body": {"sampling_parameters": {"image_parameters": {"steps": 2}}}}, "unknown field `steps`"),
        ({"modalities": ["text"], "extra_body": SMALL}, "add image to modalities"),
    ],
)
def test_a_bad_request_is_told_why(api, options, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        api.chat(**{"modalities": ["image"]} | options)


def test_a_server_with_no_image_model_says_so_and_passes_over_a_replys_pictures(omni):
    with pytest.raises(OmnitritonError, match="modalities: this server has no image or video model"):
        omni.client.chat(PROMPT, modalities=["image"]).result()
    picture = {"image_url": {"url": f"data:image/png;base64,{base64.b64encode(saved(WIDE)).decode()}"}}

    def prompt_tokens(**more):
        messages = [{"role": "assistant", "content": "Here", **more}, {"role": "user", "content": "Thanks"}]
        return omni.client.chat(messages=messages, modalities=["text"], max_tokens=1).result().num_input_tokens

    assert prompt_tokens(images=[picture]) == prompt_tokens()
