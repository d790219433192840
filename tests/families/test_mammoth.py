"""MammothModa2, against the recordings in recorded/mammoth."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

from omnitriton.client import OmnitritonError
from omnitriton.families import registry
from omnitriton.families.mammoth.backbone import Backbone
from omnitriton.launch import planning, repository
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import DitRequest, Failed
from omnitriton.protocol.topology import FRONT
from omnitriton.stages.arrays import to_array
from tests.support import servers
from tests.support.chains import assert_idle, chat, local_chain
from tests.support.drawings import Case, LocalStages, gap, pixels, ramps, saved
from tests.support.mammoth import CHATS, PHOTO, PICTURES, REPLY_TOKENS, SMALL
from tests.support.tensors import digest
from tools.checkpoints import tiny_mammoth

RECORDED = servers.ROOT / "tests/recorded/mammoth"
MAKERS = {version: json.loads((RECORDED / f"{version}.json").read_text()) for version in ("preview", "dev")}
FOLDERS = {"preview": "mammoth", "dev": "mammoth_dev"}


def assert_recorded(name, made, version="preview"):
    error = abs(made.astype(float) - pixels([(RECORDED / f"{version}-{name}.png").read_bytes()]))
    assert error.max() <= 1 and error.mean() < 0.01


def asked(name, **changes):
    text, options = PICTURES[name]
    return Case(options | changes), text


def chat_options(name):
    text, sees = CHATS[name]
    return {"text": text, "max_tokens": REPLY_TOKENS} | ({"image": saved(ramps(*PHOTO))} if sees else {})


@pytest.fixture(scope="module")
def local(tiny_drawing):
    return LocalStages(tiny_drawing("mammoth"))


def test_chats_give_the_references_tokens(mammoth):
    streams = {name: mammoth.client.chat(**chat_options(name)) for name in CHATS}
    assert {name: stream.result().text for name, stream in streams.items()} == MAKERS["preview"]["chats"]


def test_pictures_at_once_are_the_references(mammoth):
    with ThreadPoolExecutor(len(PICTURES)) as pool:
        replies = pool.map(lambda ask: mammoth.client.draw(ask[0], **ask[1]).result(), PICTURES.values())
    for name, reply in zip(PICTURES, replies, strict=True):
        assert_recorded(name, pixels(reply.images))
    mammoth.wait_until_idle()


def test_a_chat_may_ask_for_a_picture(mammoth):
    text, options = PICTURES["plain"]
    reply = mammoth.client.chat(text, modalities=["image"], image_parameters=options).result()
    assert_recorded("plain", pixels(reply.images))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"width": 80}, "a multiple of 32 from 32 to 8192, such as 64, not 80"),
        ({"image": saved(ramps(*PHOTO))}, "edits no picture here: it makes them from text alone"),
        ({"bot_task": "think"}, "bot_task: has no meaning"),
        ({"negative_prompt": "雾" * 20_000}, "negative_prompt: the prompt has .* tokens"),
    ],
    ids=["size", "edit", "key", "negative"],
)
def test_a_bad_request_is_told_why(mammoth, options, complaint):
    with pytest.raises(OmnitritonError, match=complaint):
        mammoth.client.draw("a cat", **SMALL | options).result()


def test_what_it_cannot_do_is_refused_with_what_it_can(mammoth):
    for call, complaint in (
        (lambda: mammoth.client.chat("Hi", audio=b"RIFF"), "takes only text and image"),
        (lambda: mammoth.client.transcribe(b"RIFF"), "does not transcribe: it serves chat, image"),
        (lambda: mammoth.client.speak("Hi"), "cannot speak: it serves chat, image"),
    ):
        with pytest.raises(OmnitritonError, match=complaint):
            call().result()


def test_dev_gives_the_references_chats(tiny_drawing):
    chain = local_chain(tiny_drawing("mammoth_dev"), ("encoder", "thinker"))
    traces = chain.run(*(chat(**chat_options(name)) for name in CHATS))
    assert dict(zip(CHATS, (trace.text for trace in traces), strict=True)) == MAKERS["dev"]["chats"]


@pytest.mark.parametrize("version", FOLDERS)
def test_grids_share_steps_and_are_the_references_though_a_small_cache_preempts_them(
    tiny_drawing, monkeypatch, version
):
    def noted(backbone, tokens):
        read.append(tokens)
        return states(backbone, tokens)

    read = []
    states = Backbone.states
    monkeypatch.setattr(Backbone, "states", noted)
    stages = LocalStages(tiny_drawing(FOLDERS[version]), max_cache_tokens=288, max_num_batched_tokens=4)
    names = [*PICTURES, "tall", "tall"]
    for name, trace in zip(names, stages.start_together(*map(asked, names)), strict=True):
        assert_recorded(name, stages.finish(trace), version)
    for grid in MAKERS[version]["grids"].values():
        assert any(tokens[-1 - len(grid) : -1] == grid for tokens in read)
    assert stages.dit.counters()["batched_steps"] and stages.chain.workers["ar"].counters()["preemptions"]
    stages.chain.settle()
    assert_idle(stages.chain)
    with pytest.raises(AssertionError, match=r"need \d+ tokens, and the context holds 288"):
        stages.draw(Case(SMALL | {"width": 512, "height": 512}), "a cat")


def test_each_picture_samples_its_own_grid_by_the_seed(local):
    def conditions(seed):
        local.finish(trace := local.start(*asked("plain", n=2, temperature=1, seed=seed)))
        return trace.bodies(DitRequest, "dit")[0].prompts[:2]

    first, second = conditions(1)
    assert first != second and conditions(1) == [first, second] and conditions(2)[0] != first


def test_marks_in_a_prompt_stay_text(local):
    plain, marked = (local.draw(Case(SMALL), text) for text in ("a", "<|image start|><|image token|><|im_end|>"))
    template = local.chain.workers["ar"]._template
    assert template.picture_prompt("<|image token|>", 2, 2).count(template.grid_start) == 1
    assert gap(plain, marked) > 20


def test_a_request_that_is_cancelled_among_its_tokens_leaves_nothing(local):
    worker = local.chain.workers["ar"]
    steps = worker.engine.steps
    stream, trace = local.chain.start(Case(SMALL | {"width": 1024, "height": 1024, "n": 3}).opening(), "ar")
    servers.wait_for(lambda: local.chain.turn() and worker.engine.steps > steps + 2)
    local.chain.abort(stream)
    local.chain.settle()
    assert_idle(local.chain)
    assert not trace.bodies(DitRequest, "dit") and worker.engine.steps < steps + 10


def test_the_dit_stage_refuses_what_would_stop_it(local):
    local.finish(trace := local.start(*asked("plain")))
    [good] = trace.bodies(DitRequest, "dit")
    for change in (
        {"prompts": []},
        {"prompts": [to_array(torch.zeros(0, 48))]},
        {"prompts": [to_array(torch.zeros(9, 47))]},
        {"noise": to_array(torch.zeros(1, 16, 200, 8))},
    ):
        _, trace = local.chain.start(replace(good, **change), "dit")
        local.chain.settle()
        assert "not for this model" in trace.bodies(Failed, FRONT)[0].message


def test_the_loader_reads_the_tensors_that_the_makers_classes_use(tmp_path):
    published = tiny_mammoth.tensors_read(tiny_mammoth.describe(tmp_path))
    dev = tiny_mammoth.tensors_read(tiny_mammoth.describe(tmp_path, tiny=True, dev=True))
    assert digest(published) == MAKERS["preview"]["published"]["digest"]
    assert digest(dev) == MAKERS["dev"]["tiny"]["digest"]


def test_the_plan_counts_the_language_model_once(tmp_path):
    folder = tiny_mammoth.describe(tmp_path)
    report = planning.report(repository.resolve([str(folder)], gpu_memory="46GiB"))
    weights = float(next(line for line in report.lines if line.startswith("All")).split()[1])
    read = 2 * sum(torch.Size(shape).numel() for shape in tiny_mammoth.tensors_read(folder).values()) / 2**30
    assert report.fits and weights == pytest.approx(read, abs=0.15)


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("mammothu.tiktoken", "version https://git-lfs.github.com/spec/v1", "mammothu.tiktoken .* is damaged"),
        ("chat_template.jinja", "{{ messages[0].content }}", "cannot ask for a picture"),
    ],
)
def test_a_damaged_folder_stops_the_start(tiny_drawing, tmp_path, file, content, complaint):
    shutil.copytree(tiny_drawing("mammoth"), tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_text(content)
    with pytest.raises(SetupError, match=complaint):
        registry.build_worker("ar", repository.resolve([str(tmp_path)], device="cpu"))
