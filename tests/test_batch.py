"""`Omni` and `AsyncOmni`, each on a private server."""

import asyncio

import psutil
import pytest
from PIL import Image

from omnitriton.client import AsyncOmni, Chunk, Omni, OmnitritonError
from support import files
from support.reference import assert_same_audio

STAGES = [{"max_tokens": 4, "seed": 1, "detokenize": True}, {"min_tokens": 3, "max_tokens": 3}, {"temperature": 0}]
SAME = {"max_tokens": 4, "seed": 1, "talker": {"min_tokens": 3, "max_tokens": 3}}


def children():
    return {child for child in psutil.Process().children(recursive=True) if child.status() != "zombie"}


def test_results_come_in_order_and_bad_prompts_fail_alone(omni, tiny, tmp_path, capsys):
    picture, sound, before = files.pixels(0), files.chirp(1), children()
    media = {"image": Image.fromarray(picture), "audio": (sound, 16_000)}
    bad = [
        "",
        {"prompt": "a", "multi_modal_data": {"audio": tmp_path / "absent.wav"}},
        {"prompt": "a", "colour": 1},
        None,
    ]
    with Omni(model=tiny, max_model_len=4096) as batch:
        first, *failed, seeing, last = batch.generate(
            ["one", *bad, {"prompt": "two", "multi_modal_data": media}, "six"], STAGES
        )
    assert children() <= before
    assert "100%" in capsys.readouterr().err
    as_files = {"image": files.picture(picture), "audio": files.wav(sound)}
    for result, (text, more) in zip((first, seeing, last), (("one", {}), ("two", as_files), ("six", {})), strict=True):
        expected = omni.client.chat(text, **more, **SAME).result()
        assert (result.text, result.error) == (expected.text, None)
        assert_same_audio(result.audio, expected.audio)
    for result, cause in zip(failed, ("is empty", "absent.wav", "colour", "NoneType"), strict=True):
        assert (result.finish_reason, cause in result.error) == ("error", True)
    with pytest.raises(OmnitritonError, match="nothing to save"):
        failed[0].save(tmp_path / "a.wav")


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

    before, chunks = children(), asyncio.run(main())
    assert (len(chunks) > 2, Chunk.join(chunks).num_output_tokens, children() <= before) == (True, 30, True)
