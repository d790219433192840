"""`gpu_memory` and `omnitriton plan`, at the published shapes, and the cards and dtypes that are refused."""

import json
import re
import subprocess

import pytest
import torch

from omnitriton.families import registry
from omnitriton.launch import checks, placement, planning, repository, serve
from omnitriton.launch.server import free_port
from omnitriton.loading import memory
from omnitriton.loading.memory import GIB
from omnitriton.ops import device
from omnitriton.protocol import settings
from omnitriton.protocol.errors import SetupError
from tests.support.chat_models import write_chat_model
from tests.support.servers import OMNITRITON
from tools.bench import small_cards
from tools.checkpoints import diffusion_presets, presets

TRANSCRIBER = "openai/whisper-tiny"


def resolved(folder, **flags):
    return repository.resolve([str(folder)], load_format="dummy", **flags)


def planned(chosen):
    return registry.memory_plan(registry.fitted(chosen, assumed=True), assumed=True)


def assert_within(plan, limit):
    """Even with every stage at the most that it is allowed."""
    stages = plan.needs()
    held = [plan.allowance(stage) + plan.cache_bytes(stage) + memory.CONTEXT for stage in stages]
    assert 0.99 * limit < memory.SERVER + sum(held) <= limit


@pytest.fixture(scope="module")
def qwen_image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen image")
    diffusion_presets.write_configs(folder, diffusion_presets.qwen_image)
    return folder


@pytest.mark.parametrize("name", small_cards.CASES)
def test_each_speech_model_is_planned_within_its_card_unaided(tmp_path, name):
    case = small_cards.CASES[name]
    case.write(tmp_path)
    plan = planned(resolved(tmp_path, gpu_memory=f"{case.gibibytes}GiB", quantization=case.quantization))
    assert_within(plan, case.gibibytes * GIB)
    assert plan.cache_positions("talker") >= 2048


def test_a_dit_keeps_as_many_blocks_as_the_limit_has_room_for(qwen_image):
    def resident(size):
        plan = planned(resolved(qwen_image, gpu_memory=f"{size}GiB", quantization="fp8"))
        assert_within(plan, size * GIB)
        return plan.resident_bytes("dit") / GIB

    assert resident(22) - resident(16) == pytest.approx(6 * memory.CACHED, abs=0.01)
    roomy = resolved(qwen_image, gpu_memory="79GiB")
    assert registry.fitted(roomy, assumed=True) == roomy


def test_what_the_operator_set_is_never_economised(tmp_path):
    presets.write_tts(tmp_path)
    assert registry.fitted(resolved(tmp_path, gpu_memory="8GiB"), assumed=True).max_num_seqs < 256
    chosen = resolved(tmp_path, gpu_memory="7GiB", max_num_seqs="200")
    assert registry.fitted(chosen, assumed=True).max_num_seqs == 200
    with pytest.raises(SetupError, match=r"gpu_memory allows 7\.0 GiB.* talker 4\.\d.*omnitriton plan"):
        planned(chosen).reserve("code2wav")


def test_a_loaded_stage_is_held_to_its_share(tmp_path, monkeypatch):
    limits = []
    monkeypatch.setattr(device.Device, "held_bytes", lambda self: GIB // 2)
    monkeypatch.setattr(device.Device, "limit", lambda self, allowance: limits.append(allowance))
    plan = planned(resolved(presets.write_tts(tmp_path), gpu_memory="8GiB"))
    for stage in ("encoder", "talker", "code2wav"):
        plan.enforce(stage)
    assert len(limits) == 2
    assert 7.9 * GIB < sum(limits) + 2 * memory.CONTEXT + memory.SERVER <= 8 * GIB


@pytest.mark.slow
def test_the_command_lists_options_and_taking_one_gives_what_it_said(tmp_path):
    folder = presets.write_omni(tmp_path)
    result = subprocess.run([OMNITRITON, "plan", folder, "--gpu-memory", "48GiB"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "")
    assert re.search(r"^thinker +56\.9 .*It does not fit: it needs 7\d\.\d GiB", result.stdout, re.S | re.M)
    promised = re.search(r"quantization: int8 or fp8 for the thinker \((fits, with room for .*)\)", result.stdout)[1]
    taken = planning.report(resolved(folder, gpu_memory="48GiB", quantization="int8"))
    assert taken.fits
    assert f"It {promised}." in taken.lines


def test_only_the_layers_that_a_checkpoint_lists_as_quantised_are_reckoned_so(tmp_path):
    def thinker():
        return planned(resolved(tmp_path, gpu_memory="80GiB")).need("thinker").fixed

    small_cards.quantised_omni(small_cards.AWQ)(tmp_path)
    whole = thinker()
    index = {"weight_map": {"thinker.model.layers.0.self_attn.o_proj.weight": "model.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert thinker() - whole == 2048 * 4096 * (2 - 1 / 2 - 3 / 128)


@pytest.mark.parametrize(("given", "size"), [("20GiB", 20 * GIB), (" 7.5 gib", 7.5 * GIB), ("24GB", 24e9)])
def test_a_size_has_a_unit(given, size):
    assert settings.parse({"gpu_memory": given}).gpu_bytes == size


@pytest.mark.parametrize("given", ["20", "0.9", "0GiB", "-4GiB", "lots", "90%"])
def test_a_bad_size_is_named(given):
    with pytest.raises(SetupError, match=f"gpu_memory: expected a size such as 20GiB or 7500MiB, not '{given}'"):
        settings.parse({"gpu_memory": given})


def test_a_t4_is_refused_in_one_line_before_anything_is_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "gpu_count", lambda: 1)
    monkeypatch.setattr(placement, "_apart", lambda function, chosen: function(chosen))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda place: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda place: "Tesla T4")
    monkeypatch.setattr(checks, "check", lambda chosen: None)
    monkeypatch.setattr(serve.signal, "signal", lambda *_: None)
    monkeypatch.setattr(serve.proxies, "exempt", lambda host: None)
    chosen = repository.resolve([str(presets.write_omni(tmp_path))], device="cuda")  # which has no weights to give
    options = serve.GatewayOptions("127.0.0.1", 0, None, (), 1, (), None)
    for start in (
        lambda: serve.serve(chosen, options, free_port(), 1, print, place=True),
        lambda: registry.build_worker("thinker", chosen),
    ):
        with pytest.raises(SetupError, match=r"^cuda:0 is a Tesla T4, of compute capability 7\.5, and .* need 8\.0"):
            start()


def test_float16_is_refused_for_the_stages_that_overflow_it(tmp_path, qwen_image):
    gemma = write_chat_model(tmp_path / "gemma", "gemma3_text")
    speech = presets.write_tts(tmp_path / "speech")
    for folder, stage in ((gemma, "thinker"), (speech, "talker"), (qwen_image, "dit")):
        with pytest.raises(SetupError, match=f"dtype: the {stage} of .* overflows float16; use bfloat16"):
            checks.check(resolved(folder, dtype="float16", transcriber=TRANSCRIBER))
    checks.check(resolved(speech, stages=json.dumps({"code2wav": {"dtype": "float16"}})))
    checks.check(resolved(write_chat_model(tmp_path / "llama", "llama"), dtype="float16", transcriber=TRANSCRIBER))
