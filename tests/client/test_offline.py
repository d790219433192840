"""`Omni` and `AsyncOmni`, each on a private server."""

import asyncio

import numpy as np
import psutil
import pytest
from PIL import Image

from omnitriton.backends.fronts import parsing
from omnitriton.bench.request import data_url
from omnitriton.client import AsyncOmni, Chunk, Omni, OmnitritonError
from omnitriton.client.prompts import arguments
from tests.support import files
from tests.support.chains import chat, inputs, local_chain
from tests.support.reference import assert_same_audio

STAGES = [{"max_tokens": 4, "seed": 1, "detokenize": True}, {"min_tokens": 3, "max_tokens": 3}, {"temperature": 0}]
SAME = {"max_tokens": 4, "seed": 1, "talker": {"min_tokens": 3, "max_tokens": 3}}


PLACES = {
    "audio": "<|audio_start|><|audio_pad|><|audio_end|>",
    "image": "<|vision_start|><|image_pad|><|vision_end|>",
    "video": "<|vision_start|><|video_pad|><|vision_end|>",
}


def templated(*kinds):
    question = "".join(PLACES[kind] for kind in kinds) + "why"
    return f"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def children():
    return {child for child in psutil.Process().children(recursive=True) if child.status() != "zombie"}


@pytest.mark.slow
def test_results_come_in_order_and_bad_prompts_fail_alone(tiny, tmp_path, capsys):
    picture = files.pixels(0)
    sound = files.chirp(1)
    before = children()
    media = {"image": Image.fromarray(picture), "audio": (sound, 16_000)}
    bad = [
        "",
        {"prompt": "a", "multi_modal_data": {"audio": tmp_path / "absent.wav"}},
        {"prompt": "a", "colour": 1},
        None,
    ]
    with Omni(model=tiny, max_model_len=4096) as batch:
        first, *failed, seeing, last, raw = batch.generate(
            ["one", *bad, {"prompt": "two", "multi_modal_data": media}, "six", templated()], STAGES
        )
    assert children() <= before
    chain = local_chain(tiny)
    assert raw.text == chain.run(parsing.chat(inputs(SAME, text_input=templated(), templated="true")))[0].text
    assert "100%" in capsys.readouterr().err
    as_files = {"image": files.picture(picture), "audio": files.wav(sound)}
    for result, (text, more) in zip((first, seeing, last), (("one", {}), ("two", as_files), ("six", {})), strict=True):
        [expected] = chain.run(chat(text, **more, **SAME))
        assert (result.text, result.error) == (expected.text, None)
        assert_same_audio(result.audio, expected.audio)
    for result, cause in zip(failed, ("is empty", "absent.wav", "colour", "NoneType"), strict=True):
        assert (result.finish_reason, cause in result.error) == ("error", True)
    with pytest.raises(OmnitritonError, match="nothing to save"):
        failed[0].save(tmp_path / "a.wav")


def test_a_templated_prompt_is_the_conversation_that_it_spells(omni):
    def ask(**options):
        given = arguments(options, chat=True)
        return omni.client.chat(given.pop("prompt", None), **given, **SAME).result()

    def conversation(*media, **options):
        parts = [{"type": f"{kind}_url", f"{kind}_url": data_url("a/b", file)} for kind, file in media]
        asked = {"role": "user", "content": [*parts, {"type": "text", "text": "why"}]}
        return ask(messages=[{"role": "system", "content": "Be brief."}, asked], **options)

    frames = np.stack([files.pixels(seed) for seed in range(6)])
    sounds = [files.chirp(1), files.chirp(3, pitch=500)]
    media = {"video": frames, "image": Image.fromarray(frames[0]), "audio": [(each, 16_000) for each in sounds]}
    as_files = [("audio", files.wav(sounds[0])), ("video", files.video(frames)), ("image", files.picture(frames[0]))]
    as_files.append(("audio", files.wav(sounds[1])))
    for ours, theirs in (
        (ask(prompt=templated()), conversation()),
        (ask(prompt=templated("audio", "video", "image", "audio"), multi_modal_data=media), conversation(*as_files)),
    ):
        assert (ours.num_input_tokens, ours.text) == (theirs.num_input_tokens, theirs.text)
        assert_same_audio(ours.audio, theirs.audio)
    both = {"video": frames, "audio": (sounds[1], 16_000)}
    heard = ask(prompt=templated("video"), multi_modal_data=both, mm_processor_kwargs={"use_audio_in_video": True})
    assert heard.num_input_tokens > conversation(as_files[1]).num_input_tokens + 30
    assert (
        omni.client.chat(templated(), **SAME).result().num_input_tokens > ask(prompt=templated()).num_input_tokens + 30
    )
    with pytest.raises(OmnitritonError, match="0 audio placeholders for 1 files"):
        ask(prompt=templated("video"), multi_modal_data=both)


def test_qwen3_tts_takes_its_text_from_the_additional_information():
    information = {"task_type": ["Base"], "text": ["Hi"], "speaker": ["Ryan"], "instruct": ["Softly"]}
    information |= {"ref_text": ["Hello"], "x_vector_only_mode": [True], "max_new_tokens": [9]}
    expected = {"prompt": "Hi", "voice": "Ryan", "instructions": "Softly", "talker": {"max_tokens": 9}}
    for placeholder in ({"prompt_token_ids": [0, 0]}, {"prompt": "<|im_start|>assistant\nHi<|im_end|>"}):
        assert arguments(placeholder | {"additional_information": information}, chat=False) == expected


def test_a_missing_model_is_a_clear_error(tmp_path):
    with pytest.raises(OmnitritonError, match=r"config\.json"):
        Omni(tmp_path)


@pytest.mark.slow
def test_async_omni_streams_speech(tts_checkpoints):
    async def main():
        async with AsyncOmni(tts_checkpoints["base"]) as engine:
            asked = {"sampling_params_list": [{"min_tokens": 30, "max_tokens": 30}], "request_id": "mine"}
            chunks = [chunk async for chunk in engine.generate("Good day.", **asked)]
            with pytest.raises(OmnitritonError, match="voice"):
                await anext(engine.generate({"prompt": "Hi", "voice": "bob"}))
        return chunks

    before = children()
    chunks = asyncio.run(main())
    assert (len(chunks) > 2, Chunk.join(chunks).num_output_tokens, children() <= before) == (True, 30, True)
