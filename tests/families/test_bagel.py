"""BAGEL, against the recordings in recorded/bagel."""

import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from msgspec.structs import replace

from omnitriton.client import OmnitritonError
from omnitriton.families import registry
from omnitriton.families.bagel import language_model
from omnitriton.families.bagel.ar import REQUESTS_AT_ONCE
from omnitriton.families.bagel.config import read_config
from omnitriton.families.bagel.pictures import FOR_VAE, FOR_VIT
from omnitriton.launch import planning, repository
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import DitRequest, Failed
from omnitriton.protocol.topology import FRONT
from omnitriton.stages.arrays import to_array
from tests.support import servers
from tests.support.bagel import CHATS, PICTURES, REPLY_TOKENS, SMALL, TALL, WIDE
from tests.support.chains import assert_idle
from tests.support.drawings import Case, LocalStages, gap, pixels, saved
from tests.support.tensors import digest
from tools.checkpoints import tiny_bagel

RECORDED = servers.ROOT / "tests/recorded/bagel"
MAKERS = json.loads((RECORDED / "makers.json").read_text())
ONE_PROMPT = [name for name in PICTURES if name != "followed"]


def assert_recorded(name, made):
    """The makers round a level down, and we to the nearest."""
    error = made.astype(float) - pixels([(RECORDED / f"{name}.png").read_bytes()])
    assert ((error == 0) | (error == 1)).mean() > 0.999 and abs(error).max() <= 2


def part(given):
    if isinstance(given, str):
        return {"type": "text", "text": given}
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(saved(given)).decode()}"},
    }


def user(*parts):
    return {"role": "user", "content": [*map(part, parts)]}


def conversation():
    system, first, question, answer, *last = CHATS["conversation"]
    return [
        {"role": "system", "content": system},
        user(first, question),
        {"role": "assistant", "content": answer},
        user(*last),
    ]


def asked(name, **changes):
    (*pictures, text), options = PICTURES[name]
    return Case(options | changes, tuple(pictures)), text


def draw(server, case, text):
    return server.client.draw(text, **case.files(), **case.parameters).result()


@pytest.fixture(scope="module")
def local(tiny_drawing):
    return LocalStages(tiny_drawing("bagel"))


def test_chats_at_once_give_the_references_tokens_and_again_from_the_caches(bagel):
    chats = {"text": [user(*CHATS["text"])], "picture": [user(*CHATS["picture"])], "conversation": conversation()}
    for _ in range(2):
        streams = {name: bagel.client.chat(messages=chats[name], max_tokens=REPLY_TOKENS) for name in CHATS}
        assert {name: stream.result().text for name, stream in streams.items()} == MAKERS["chats"]
    stages = bagel.client.status()["stages"]
    assert stages["encoder"]["cache_hits"] >= 3 and stages["thinker"]["reused_tokens"] > 500


def test_pictures_at_once_are_the_references_and_so_are_their_thoughts(bagel):
    with ThreadPoolExecutor(len(ONE_PROMPT)) as pool:
        replies = pool.map(lambda name: draw(bagel, *asked(name)), ONE_PROMPT)
    for name, reply in zip(ONE_PROMPT, replies, strict=True):
        assert_recorded(name, pixels(reply.images))
        assert reply.text == MAKERS["thoughts"].get(name, "")
        assert reply.finish_reason == ("length" if name == "combined" else "stop")
    bagel.wait_until_idle()


def test_a_chat_edits_the_latest_picture_and_reads_all_the_words_before(bagel):
    (question, answer, picture, text), options = PICTURES["followed"]
    messages = [user(TALL, question), {"role": "assistant", "content": answer, "images": [part(picture)]}, user(text)]
    reply = bagel.client.chat(messages=messages, modalities=["image"], image_parameters=options).result()
    assert_recorded("followed", pixels(reply.images))


def test_a_chat_sees_the_picture_that_a_reply_came_with(bagel):
    picture, question = CHATS["picture"]
    messages = [{"role": "assistant", "images": [part(picture)]}, user(question)]
    assert bagel.client.chat(messages=messages, max_tokens=REPLY_TOKENS).result().text == MAKERS["chats"]["picture"]


def test_low_detail_takes_fewer_tokens_and_marks_in_a_text_stay_text(bagel):
    def tokens(text, **options):
        return bagel.client.chat(text, max_tokens=1, **options).result().num_input_tokens

    assert tokens("Hi", image=saved(WIDE)) - tokens("Hi") == 70 * 4 + 2
    assert tokens("Hi", image=saved(WIDE), detail="low") - tokens("Hi") == 36 * 2 + 2
    assert tokens("<|vision_start|>") > tokens("Hi") + 10


def test_the_stages_hold_each_large_part_once(bagel):
    holders = {}
    for process in psutil.Process(bagel.process.pid).children():
        with open(f"/proc/{process.pid}/maps") as maps:  # noqa: PTH123
            for inode in {line.split()[4] for line in maps if "omnitriton-weights" in line}:
                holders[inode] = holders.get(inode, 0) + 1
    assert sorted(holders.values()) == [2, 2, 2, 2, 3]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"width": 1040}, "a multiple of 16 from 16 to 1024, such as 1024, not 1040"),
        ({"bot_task": "recaption"}, "takes image or think, and not recaption"),
        ({"top_k": 3}, "top_k: has no meaning"),
        ({"image_guidance_scale": 3}, "image_guidance_scale: has no meaning"),
        ({"image": [saved(WIDE)] * 4}, "there are 4 pictures, and this model takes 3 at most"),
        ({"image": saved(WIDE)[:90]}, "image: the file is damaged"),
        ({"image": saved(WIDE), "mask": saved(WIDE)}, "mask: .* takes only text and image"),
    ],
)
def test_a_bad_request_is_told_why(bagel, options, complaint):
    with pytest.raises(OmnitritonError, match=complaint):
        bagel.client.draw("a cat", **SMALL | options).result()


def test_what_it_cannot_do_is_refused_with_what_it_can(bagel):
    for call, complaint in (
        (lambda: bagel.client.chat("Hi", audio=b"RIFF"), "takes only text and image"),
        (lambda: bagel.client.chat("Hi", modalities=["audio"]), "cannot speak: it gives only text and image"),
        (lambda: bagel.client.speak("Hi"), "cannot speak: it serves chat, image"),
        (lambda: bagel.client.film("a cat"), "makes no video: call image"),
    ):
        with pytest.raises(OmnitritonError, match=complaint):
            call().result()


def test_progress_comes_and_a_cancelled_request_leaves_nothing(bagel):
    chunks = iter(bagel.client.draw("a cat", n=10, **SMALL | {"num_inference_steps": 200}))
    assert 0 < next(chunks).progress < 1
    chunks.close()
    bagel.wait_until_idle()


def test_pictures_share_steps_and_are_the_same_from_a_small_cache_that_holds_part_of_them(tiny_drawing):
    stages = LocalStages(tiny_drawing("bagel"), max_cache_tokens=1344, max_num_batched_tokens=32)
    for _ in range(2):
        traces = stages.start_together(*map(asked, ONE_PROMPT))
        for name, trace in zip(ONE_PROMPT, traces, strict=True):
            assert_recorded(name, stages.finish(trace))
    assert stages.dit.counters()["batched_steps"] and stages.chain.workers["ar"].counters()["reused_tokens"]
    stages.chain.settle()
    assert_idle(stages.chain)
    with pytest.raises(AssertionError, match="the context holds 1344"):
        stages.draw(Case(SMALL, (WIDE,) * 3))


def test_an_edit_goes_on_from_the_middle_of_its_latents(local, monkeypatch):
    assert_recorded("edited", local.draw(*asked("edited")))
    pool = local.chain.workers["ar"].engine._scheduler.pool
    find = pool.find
    monkeypatch.setattr(pool, "find", lambda digests: find(digests)[:5])
    assert_recorded("edited", local.draw(*asked("edited")))


def test_an_edit_has_its_pictures_size_and_a_negative_prompt_and_several_pictures_work(local):
    assert local.draw(Case({"num_inference_steps": 1}, (WIDE,))).shape == (1, 64, 1024, 3)
    first, second = local.draw(*asked("plain", n=2))
    assert_recorded("plain", first[None])
    assert gap(first, second) > 50
    case, text = asked("plain")
    assert gap(local.draw(case.given(negative_prompt=text), text), local.draw(case.given(guidance_scale=1), text)) <= 1


def test_few_caches_wait_for_the_dit_stage(local):
    traces = [local.start(*asked("unguided")) for _ in range(REQUESTS_AT_ONCE + 2)]

    def sent():
        local.chain.loops["ar"].turn()
        return sum(bool(trace.bodies(DitRequest, "dit")) for trace in traces)

    servers.wait_for(lambda: sent() >= REQUESTS_AT_ONCE)
    assert max(sent() for _ in range(200)) == REQUESTS_AT_ONCE
    for trace in traces:
        assert_recorded("unguided", local.finish(trace))


def test_running_out_of_memory_for_a_picture_fails_that_request_alone(local, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(language_model, "fill_cache", full)
        edited, thought = local.start(*asked("edited", seed=99)), local.start(*asked("thought"))
        assert_recorded("thought", local.finish(thought))
        with pytest.raises(AssertionError, match="out of memory"):
            local.finish(edited)
    assert_recorded("edited", local.draw(*asked("edited")))
    local.chain.settle()
    assert_idle(local.chain)


def test_the_dit_stage_refuses_what_would_stop_it(local):
    local.finish(trace := local.start(*asked("plain")))
    [good] = trace.bodies(DitRequest, "dit")
    context = good.contexts[0]
    for change in (
        {"contexts": []},
        {"contexts": [replace(context, tokens=context.tokens + 1)]},
        {"contexts": [replace(context, entries=to_array(torch.zeros(9, 2, 2, 1, 16)))]},
        {"noise": to_array(torch.zeros(1, 16, 200, 8))},
    ):
        _, trace = local.chain.start(replace(good, **change), "dit")
        local.chain.settle()
        assert "not for this model" in trace.bodies(Failed, FRONT)[0].message


def test_pictures_get_the_makers_sizes():
    for stored, for_vae, for_vit in MAKERS["sizes"]:
        assert [FOR_VAE.fit(stored), FOR_VIT.fit(for_vae)] == [tuple(for_vae), tuple(for_vit)]


def test_the_loader_reads_every_tensor_of_the_published_shape(tmp_path):
    files = tiny_bagel.tensors_read(read_config(Checkpoint(str(tiny_bagel.describe(tmp_path)))))
    digests = {file: digest(files[file]) for file in files}
    assert digests == {file: each["digest"] for file, each in MAKERS["published"].items()}


def test_the_plan_counts_each_weight_once(tmp_path):
    report = planning.report(repository.resolve([str(tiny_bagel.describe(tmp_path))], gpu_memory="46GiB"))
    weights = float(next(line for line in report.lines if line.startswith("All")).split()[1])
    published = 2 * sum(each["parameters"] for each in MAKERS["published"].values()) / 2**30
    assert report.fits and weights == pytest.approx(published, abs=0.15)


def test_the_first_releases_folder_is_recognised(tiny_drawing, tmp_path):
    shutil.copytree(tiny_drawing("bagel"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text('{"name": ["BAGEL-7B-MoT"]}')
    assert registry.settings_for(str(tmp_path)) == {"model", "image_model"}


@pytest.mark.parametrize("setting", [{"quantization": "fp8"}, {"tensor_parallel_size": 2}, {"loras": "ink=ink"}])
def test_a_setting_that_it_lacks_stops_the_start(tiny_drawing, setting):
    with pytest.raises(SetupError, match=f"{next(iter(setting))}: BAGEL does not have that"):
        registry.family_of("ar", repository.resolve([str(tiny_drawing("bagel"))], **setting))
