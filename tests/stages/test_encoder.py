"""The Omni models' encoder stage: however it batches, cuts or caches, a file's vectors are the same."""

import json
import os
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import transformers
from msgspec.structs import replace
from PIL import Image

from omnitriton.backends.fronts import parsing
from omnitriton.backends.fronts.sent_files import RequestFiles, SentFiles
from omnitriton.ops.device import Device
from omnitriton.ops.fused import FusedOps
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import (
    Array,
    Consumed,
    Failed,
    Missing,
    Prompt,
    SharedMemory,
    TalkerRequest,
    Upload,
    encode,
)
from omnitriton.stages.arrays import to_tensor
from omnitriton.stages.encoder import audio_tower, batching, multimodal, vision_tower
from omnitriton.stages.encoder.worker import attachments
from tests.families.test_qwen3_omni import part, user
from tests.support import files
from tests.support.chains import assert_idle, chat, inputs, local_chain
from tools.checkpoints import tiny_qwen2_5_omni


def noise(seconds, seed=0):
    """Its start is so quiet that the loud end decides where the spectrogram is cut off."""
    samples = np.random.default_rng(seed).normal(0, 0.2, int(seconds * 16_000)).astype(np.float32)
    return samples * np.geomspace(1e-5, 1, len(samples), dtype=np.float32)


SOUNDS = [noise(seconds) for seconds in (0.1, 0.43, 1, 2.005, 7.77, 8.01, 19.3, 41)]
PICTURES = [files.pixels(1), files.pixels(2, 232, 136), files.pixels(3, 32, 1000), files.pixels(4, 760, 1000)]
REQUESTS = [chat("hi", audio=files.wav(each)) for each in SOUNDS]
REQUESTS += [chat("hi", image=files.picture(each)) for each in PICTURES]


@pytest.fixture(scope="module", params=["qwen3", "qwen2.5"])
def folder(request, tiny, tmp_path_factory):
    return tiny if request.param == "qwen3" else tiny_qwen2_5_omni.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def expected(folder):
    """transformers' vectors for each of the requests."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    name = json.loads((folder / "config.json").read_text())["model_type"]
    kind = {"qwen3_omni_moe": "Qwen3OmniMoe", "qwen2_5_omni": "Qwen2_5Omni"}[name]
    thinker = getattr(transformers, f"{kind}ForConditionalGeneration").from_pretrained(folder, dtype="float32").thinker
    found = []
    padding = {"max_length": 50 * 16_000} if kind == "Qwen2_5Omni" else {}  # the published one takes 300 s
    with torch.no_grad():
        for sound in SOUNDS:
            given = processor(text=processor.audio_token, audio=[sound], audio_kwargs=padding, return_tensors="pt")
            heard = thinker.get_audio_features(
                given["input_features"], given["feature_attention_mask"], return_dict=True
            )
            found.append(heard.last_hidden_state[:, None])
        for picture in PICTURES:
            given = processor(text=processor.image_token, images=[picture], return_tensors="pt")
            tower = next(module for module in thinker.modules() if type(module).__name__.endswith("VisionEncoder"))
            seen = tower(given["pixel_values"], grid_thw=given["image_grid_thw"])
            found.append(torch.stack([seen.pooler_output, *getattr(seen, "deepstack_features", ())], 1))
    return found


def encoder(folder, **settings):
    return local_chain(folder, ["encoder"], **{"max_cache_tokens": 32_768} | settings)


def prompts(chain, *requests):
    """As a thinker would take them."""
    started = [chain.start(request) for request in requests]
    taken = {}
    while len(taken) < len(started):
        chain.turn()
        for stream, trace in started:
            assert not trace.bodies(Failed, "front")
            if stream not in taken and (sent := trace.bodies(Prompt, "thinker")):
                taken[stream] = sent[0], [to_tensor(run.vectors).clone() for run in sent[0].media]
                chain.send(stream, "encoder", Consumed())
    chain.settle()
    return [taken[stream] for stream, _ in started]


def vectors(chain, *requests):
    return [each[0] for _, each in prompts(chain, *requests)]


def assert_same(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(own, other, atol=3e-4, rtol=1e-3)


def counter(chain, key):
    return chain.workers["encoder"].counters()[key]


def test_each_file_alone_gives_transformers_vectors(folder, expected):
    chain = encoder(folder)
    assert_same([vectors(chain, request)[0] for request in REQUESTS], expected)


def test_batched_equals_alone(folder, expected, monkeypatch):
    monkeypatch.setattr(audio_tower, "HOST_ROWS", 2048)
    chain = encoder(folder)
    worker = chain.workers["encoder"]
    before = counter(chain, "steps")
    queued = lambda: sum(len(queue._inputs) for queue in worker._turns.queues)  # noqa: E731
    step = worker.encode
    held = iter(lambda: queued() < len(REQUESTS), False)
    monkeypatch.setattr(worker, "encode", lambda: not next(held, False) and step())
    assert_same(vectors(chain, *REQUESTS), expected)
    assert counter(chain, "steps") - before <= 8


def test_cut_into_pieces_equals_whole(folder, expected, monkeypatch):
    monkeypatch.setattr(audio_tower, "HOST_ROWS", 16)
    monkeypatch.setattr(vision_tower, "HOST_PATCHES", 64)
    monkeypatch.setattr(batching, "HOST_TURN", 1)
    assert_same(vectors(encoder(folder), *REQUESTS), expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="make bench checks this on a GPU")
def test_the_fused_path_with_its_padding_gives_the_same_vectors(folder, expected, monkeypatch):
    monkeypatch.setattr(Device, "open", lambda _: Device(torch.device("cpu"), torch.float32, FusedOps()))
    monkeypatch.setattr(vision_tower, "HOST_PATCHES", 128)
    picks = [1, 3, len(SOUNDS), len(SOUNDS) + 1]
    assert_same(vectors(encoder(folder), *(REQUESTS[at] for at in picks)), [expected[at] for at in picks])


@pytest.mark.parametrize("heavy", [{"audio": files.wav(noise(240))}, {"image": files.picture(PICTURES[-1])}])
def test_a_question_does_not_wait_for_a_large_file(tiny, monkeypatch, heavy):
    monkeypatch.setattr(batching, "HOST_TURN", 1)
    monkeypatch.setattr(vision_tower, "HOST_PATCHES", 256)
    chain = encoder(tiny)
    worker = chain.workers["encoder"]
    before = counter(chain, "steps")
    stream, large = chain.start(chat("hi", **heavy))
    while counter(chain, "steps") == before:
        chain.turn()
    step = worker.encode
    asked = iter(lambda: sum(len(queue._inputs) for queue in worker._turns.queues) < 3, False)
    monkeypatch.setattr(worker, "encode", lambda: not next(asked, False) and step())  # until both are decoded
    started = [chain.start(REQUESTS[at]) for at in (3, len(SOUNDS))]
    while not all(trace.sent for _, trace in started):
        chain.turn()
    assert not large.sent
    for each in (stream, *dict(started)):
        chain.abort(each)
    chain.settle()
    assert not any(queue._inputs for queue in worker._turns.queues)
    assert worker._small.used == worker._large.used == 0


def test_cached_equals_fresh_and_nothing_is_encoded_twice(tiny):
    chain = encoder(tiny)
    requests = [REQUESTS[3], REQUESTS[-3]]
    fresh = vectors(chain, *requests, *requests)
    assert counter(chain, "files_encoded") == 2
    assert all(map(torch.equal, vectors(chain, *requests) * 2, fresh))
    assert counter(chain, "files_encoded") == 2


def test_the_cache_keeps_to_its_budget_and_closes_what_it_drops(tiny):
    chain = encoder(tiny, encoder_cache_bytes=300_000)
    before = psutil.Process().num_fds()
    for request in (*REQUESTS[:5], REQUESTS[4], REQUESTS[0]):
        vectors(chain, request)
    assert (counter(chain, "files_encoded"), counter(chain, "cache_hits")) == (6, 1)
    assert 0 < counter(chain, "cache_bytes") <= 300_000
    assert psutil.Process().num_fds() <= before + 2


def test_when_the_first_caller_leaves_the_second_still_gets_the_file(tiny):
    chain = encoder(tiny)
    before = counter(chain, "steps")
    (first, _) = chain.start(REQUESTS[7])
    (second, trace) = chain.start(REQUESTS[7])
    while counter(chain, "steps") == before:
        chain.turn()
    chain.abort(first)
    while not trace.sent:
        chain.turn()
    [prompt] = trace.bodies(Prompt, "thinker")
    assert_same([to_tensor(prompt.media[0].vectors)], vectors(encoder(tiny), REQUESTS[7]))
    chain.abort(second)


def pcm_wav(samples):
    """A WAV of floats holds the time at which it was written."""
    return files.wav((samples * 20_000).astype(np.int16))


def conversation(sounds, sent):
    messages = []
    for sound in sounds:
        messages += [user(part("audio", pcm_wav(sound))), {"role": "assistant", "content": "and then"}]
    parameters = {"seed": 1, "max_tokens": 3, "talker": {"max_tokens": 3}}
    request_files = RequestFiles(sent)
    return parsing.chat(inputs(parameters, messages=json.dumps(messages[:-1])), request_files)


def test_a_next_turn_costs_only_its_new_media_and_equals_a_fresh_start(tiny):
    sounds = [noise(3, seed) for seed in range(4)]
    sent = SentFiles()
    chain = local_chain(tiny, spoken_system_prompt="none")
    for turns in range(1, 5):
        request = conversation(sounds[:turns], sent)
        reused = chain.workers["thinker"].counters()["reused_tokens"]
        [trace] = chain.run(request)
        assert [bool(file.data) for file in attachments(request)] == [False] * (turns - 1) + [True]
        assert counter(chain, "files_encoded") == turns
    [prompt] = trace.bodies(Prompt, "thinker")
    [voicing] = trace.bodies(TalkerRequest, "talker")
    assert max(len(encode(prompt)), len(encode(voicing))) < 4000
    assert chain.workers["thinker"].counters()["reused_tokens"] - reused > prompt.media[2].start
    [fresh] = local_chain(tiny, spoken_system_prompt="none", encoder_cache_bytes=0).run(
        conversation(sounds, SentFiles())
    )
    assert (trace.tokens, trace.codes) == (fresh.tokens, fresh.codes)
    assert_idle(chain)


@pytest.mark.parametrize("honest", [True, False])
def test_a_file_that_was_left_out_and_is_not_cached_is_asked_for(tiny, honest):
    sent = SentFiles()
    chain = local_chain(tiny, ["encoder", "thinker"])
    conversation(SOUNDS[2:3], sent)
    request = conversation(SOUNDS[2:3], sent)
    stream, trace = chain.start(replace(request, parameters=replace(request.parameters, modalities=["text"])))
    chain.turn()
    [missing] = trace.bodies(Missing, "front")
    chain.send(stream, "encoder", Upload(missing.digest, pcm_wav(SOUNDS[2 if honest else 3])))
    chain.settle()
    assert (bool(trace.text), bool(trace.bodies(Failed, "front"))) == (honest, not honest)


def test_a_digest_beside_a_file_is_not_believed(tiny):
    chain = encoder(tiny)
    [file] = attachments(REQUESTS[2])
    forged = [
        replace(REQUESTS[2], turns=[replace(REQUESTS[2].turns[0], parts=[replace(file, data=data, digest=b"same")])])
        for data in (files.wav(noise(1, 1)), files.wav(noise(1, 2)))
    ]
    assert not torch.equal(*(vectors(chain, request)[0] for request in forged))


def test_a_message_can_name_no_other_open_file():
    with Path(__file__).open() as file, pytest.raises(RequestError, match="no longer holds"):
        to_tensor(Array("uint8", (4,), shared=SharedMemory(os.getpid(), file.fileno(), "0" * 32)))


PHOTO = files.picture(files.pixels(5, 1512, 2016), "JPEG")
CLIP = files.video([files.pixels(seed, 720, 1280) for seed in range(4)], lossless=False)


@pytest.mark.parametrize(
    ("kind", "detail", "settings", "grid"),
    [
        ("image", None, {}, (1, 39, 52)),
        ("image", "auto", {"image_pixel_budget": 10**6}, (1, 27, 36)),
        ("image", "low", {}, (1, 13, 18)),
        ("image", "high", {"image_pixel_budget": 10**5}, (1, 47, 63)),
        ("video", None, {}, (2, 20, 36)),
        ("video", None, {"video_pixel_budget": 10**6}, (2, 11, 20)),
        ("video", "low", {}, (2, 8, 15)),
        ("video", "high", {"video_pixel_budget": 10**6}, (2, 20, 36)),
    ],
)
def test_media_are_scaled_to_their_budget(tiny, monkeypatch, kind, detail, settings, grid):
    async def skip(*_):
        pass

    monkeypatch.setattr(vision_tower.VisionTower, "encode", skip)
    content = part(kind, PHOTO if kind == "image" else CLIP)
    as_parameter = parsing.chat(inputs({"detail": detail}, messages=json.dumps([user(content)])))
    content[f"{kind}_url"]["detail"] = detail
    in_part = parsing.chat(inputs({}, messages=json.dumps([user(content)])))
    for prompt, _ in prompts(encoder(tiny, **settings), as_parameter, in_part):
        assert tuple(len(axis.unique()) for axis in to_tensor(prompt.media[0].offsets).T) == grid


def test_a_photo_that_is_stored_on_its_side_is_scaled_upright(tiny):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = files.pixels(1, 1024, 512)
    photos = files.picture(upright, "JPEG", quality=98), files.picture(np.rot90(upright), "JPEG", quality=98, exif=exif)
    plain, turned = prompts(encoder(tiny, image_pixel_budget=32_768), *(chat("hi", image=each) for each in photos))
    assert to_tensor(turned[0].media[0].offsets)[-1].tolist() == [0, 7, 3]
    assert (plain[1][0] - turned[1][0]).abs().mean() < 0.05 * plain[1][0].std()


@pytest.mark.parametrize(
    ("field", "data"),
    [
        ("audio", files.wav(noise(41))),
        ("audio", files.recording(noise(41), 16_000, "mp3", 22_050, 1)),
        ("image", PHOTO),
        ("video", CLIP),
    ],
    ids=["wav", "mp3", "photo", "clip"],
)
@pytest.mark.parametrize("limit", ["max_model_len", "max_cache_tokens"])
def test_media_too_long_for_the_context_are_refused_before_any_encoding(tiny, field, data, limit):
    chain = encoder(tiny, **{limit: 512})
    before = counter(chain, "steps")
    with pytest.raises(RuntimeError, match=rf"{field}: the prompt has \d+ tokens, and the context holds 512"):
        chain.run(parsing.chat(inputs({}, **{field: data})))
    assert counter(chain, "steps") == before


def test_a_file_that_runs_the_card_out_of_memory_fails_alone(tiny, monkeypatch):
    chain = encoder(tiny)
    worker = chain.workers["encoder"]
    expected = vectors(encoder(tiny), REQUESTS[2])
    model = worker._towers.audio
    embed = model.embed
    step = worker.encode
    held = iter(lambda: sum(len(queue._inputs) for queue in worker._turns.queues) < 2, False)

    def failing(features, *others):
        if len(features) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return embed(features, *others)

    monkeypatch.setattr(model, "embed", failing)
    monkeypatch.setattr(worker, "encode", lambda: not next(held, False) and step())  # so that they share a call
    _, large = chain.start(REQUESTS[4])
    assert_same(vectors(chain, REQUESTS[2]), expected)
    assert "out of memory" in large.bodies(Failed, "front")[0].message


def test_the_encoder_runs_no_further_ahead_of_the_thinker_than_its_budget(tiny, monkeypatch):
    monkeypatch.setattr(multimodal, "IN_FLIGHT", 1)
    chain = encoder(tiny)
    started = [chain.start(REQUESTS[at]) for at in (2, 3)]
    while not (chain.workers["encoder"]._small._waiting and any(trace.sent for _, trace in started)):
        chain.turn()
    [(stream, _)], [(_, waiting)] = ([each for each in started if bool(each[1].sent) == sent] for sent in (True, False))
    assert counter(chain, "files_encoded") == 1
    chain.send(stream, "encoder", Consumed())
    while not waiting.sent:
        chain.turn()
    assert waiting.bodies(Prompt, "thinker")
