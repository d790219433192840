"""The deploy file, and the placement that takes its place."""

import json
import re

import pytest

from omnitriton.backends.fronts import parsing
from omnitriton.launch import placement
from omnitriton.launch.configuration import resolve
from omnitriton.launch.deploy_file import Deploy
from omnitriton.loading import memory
from omnitriton.loading.memory import GIB, MemoryNeed
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.settings import Settings
from tools.checkpoints import presets, tiny_hunyuan

THEIRS = """\
async_chunk: true
trust_remote_code: yes
connectors: {shm: {name: SharedMemoryConnector}}
stages:
  - stage_id: 0
    devices: 0,1
    tensor_parallel_size: 2
    enable_expert_parallel: on
    gpu_memory_utilization: 0.9
    default_sampling_params: &sampling {temperature: 0.4, top_k: -1, seed: 42, detokenize: true}
  - stage_id: 1
    devices: [2]
    max_num_seqs: 8
    gpu_memory_utilization: 0.6
    default_sampling_params:
      <<: *sampling
      temperature: 9e-1
    subtalker_sampling_params: {do_sample: false}
  - {stage_id: 2, max_num_seqs: 1, enforce_eager: true, default_sampling_params: {temperature: 0}}
platforms:
  npu: {stages: [{stage_id: 0, only_there: 1}]}
"""


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return {
        name: str(write(tmp_path_factory.mktemp(name)))
        for name, write in (("omni", presets.write_omni), ("tts", presets.write_tts))
    }


def written(folder, text, name="deploy.yaml"):
    (file := folder / name).parent.mkdir(exist_ok=True)
    file.write_text(text)
    return file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_the_first_release_opens_and_the_command_line_beats_it(tmp_path, encoding):
    (tmp_path / "local").mkdir()
    text = "model: local\r\nvoice_aliases: {alloy: zoë, no: 007, echo: first, echo: null}\r\n"
    (file := tmp_path / "deploy.yml").write_text(text, encoding)
    assert resolve([str(file)]).model == str(tmp_path / "local")
    chosen = resolve(["org/chat", "org/tts"], file)
    assert (chosen.model, chosen.speech_model) == ("org/chat", "org/tts")
    assert chosen.aliases == {"alloy": "zoë", "no": "007", "echo": "null"}


@pytest.mark.parametrize(
    "text", ["", "# nothing yet\n", "---\n", "model:\nvoice_aliases:\nlimits:\nstages:\nplatforms:\n"]
)
def test_empty_keys_change_nothing(tmp_path, text):
    assert resolve([], written(tmp_path, text)) == resolve()


def test_a_file_in_vllm_omnis_keys_loads_and_what_is_ignored_is_listed_once(tmp_path, shapes, caplog):
    chosen = resolve([shapes["omni"]], written(tmp_path, THEIRS))
    encoder, thinker, talker, codec = map(chosen.of, ("encoder", "thinker", "talker", "code2wav"))
    assert (encoder.devices, thinker.devices, thinker.ranks, thinker.enable_expert_parallel) == ("0", "0,1", 2, True)
    assert (talker.devices, talker.ranks, codec.max_num_seqs, codec.enforce_eager) == ("2", 1, 8, True)
    assert talker.of("thinker").devices == "0,1" and talker.of("thinker").max_num_seqs is None
    assert json.loads(chosen.default_sampling_parameters) == {
        **{"temperature": 0.4, "top_k": -1, "seed": 42},
        **{"talker": {"temperature": 0.9, "top_k": -1}, "predictor": {"temperature": 0}},
    }
    [warning] = caplog.messages
    assert [warning.count(key) for key in ("gpu_memory_utilization", "connectors", "detokenize")] == [1, 1, 1]


def test_a_number_or_a_flag_means_a_stage_of_the_model_that_is_served(tmp_path, shapes):
    file = written(tmp_path, "stages: [{stage_id: 0, max_model_len: 99, load_format: auto}]")
    for name, stage in (("omni", "thinker"), ("tts", "talker")):
        chosen = resolve([shapes[name]], file, tensor_parallel_size=2, load_format="dummy")
        assert chosen.by_stage == {stage: {"max_model_len": 99, "tensor_parallel_size": 2}}


def test_a_key_that_would_change_the_result_is_reported_with_its_line(tmp_path, shapes, caplog):
    text = """\
pipeline: qwen3_omni_moe_thinker_only
session_mode: duplex
stages:
  - stage_id: 0
    is_comprehension: true
    hf_overrides: {rope_theta: 1}
    limit_mm_per_prompt: {image: 2}
    parallel_config: {ring_degree: 1, data_parallel_size: 2, use_hsdp: false}
    default_sampling_params: {stop_token_ids: [7]}
  - {stage_id: 1, silence_ban_frames: 0, cache_config: null, vae_use_slicing: false, enable_flashinfer_autotune: false}
  - {stage_id: talker, silence_ban_frames: 3}
"""
    resolve([shapes["omni"]], written(tmp_path, text))
    *reported, ignored = caplog.messages
    assert [re.search(r"line (\d+): \S*?(\w+): not applied; \w", each).groups() for each in reported] == [
        *[("1", "pipeline"), ("6", "hf_overrides"), ("7", "limit_mm_per_prompt"), ("8", "data_parallel_size")],
        *[("9", "stop_token_ids"), ("11", "silence_ban_frames")],
    ]
    assert ignored.endswith("session_mode, is_comprehension, enable_flashinfer_autotune")


@pytest.fixture
def wan(tmp_path):
    return str(written(tmp_path, '{"_class_name": "WanPipeline"}', "wan/model_index.json").parent)


def test_a_lone_stage_0_is_all_of_a_video_model(tmp_path, wan):
    text = """
stages:
  - {stage_id: 0, devices: "4,5,6,7", num_replicas: 2, ulysses_degree: 2, max_num_seqs: 3, flow_shift: 12}
  - {stage_id: vae, devices: "1"}
"""
    chosen = resolve([wan], written(tmp_path, text))
    ar, dit, vae = map(chosen.of, ("ar", "dit", "vae"))
    assert (dit.devices, dit.ranks, dit.num_replicas, dit.max_num_seqs) == ("4,5,6,7", 2, 2, 3)
    assert (ar.devices, ar.ranks, ar.num_replicas, vae.devices, vae.num_replicas) == ("4,6", 1, 2, "1", 2)
    assert json.loads(chosen.default_draw_parameters) == {"flow_shift": 12}


@pytest.mark.parametrize("second", ["1", "dit"])
def test_beside_the_dit_stage_0_is_the_ar(tmp_path, wan, second):
    chosen = resolve(
        [wan], written(tmp_path, f"stages: [{{stage_id: 0, devices: 2}}, {{stage_id: {second}, devices: 3}}]")
    )
    assert [chosen.of(stage).devices for stage in ("ar", "dit", "vae")] == ["2", "3", "3"]


def test_a_file_for_hunyuans_dit_alone_splits_both_stages_and_asks_for_no_text(tmp_path):
    model = tiny_hunyuan.describe(tmp_path, tiny_hunyuan.config(tiny=True, layers=2))
    text = 'pipeline: hunyuan_image3_dit\nstages: [{stage_id: 0, devices: "2,3", tensor_parallel_size: 2}]'
    chosen = resolve([str(model)], written(tmp_path, text))
    placed = [(own.devices, own.ranks) for own in map(chosen.of, ("ar", "dit", "vae"))]
    assert placed == [("2,3", 2), ("2,3", 2), ("2", 1)]
    assert json.loads(chosen.default_draw_parameters) == {"bot_task": "image"}


def test_a_base_and_a_platform_are_merged_key_by_key(tmp_path):
    base = """
model: weights
voice_aliases: {alloy: a, echo: b}
limits: {max_streams: 5, max_image_pixels: 6}
stages: [{stage_id: 0, max_num_seqs: 3, default_sampling_params: {temperature: 1, top_p: 0.5}}]
platforms: {cuda: {limits: {max_streams: 7}}}
"""
    over = """
base_config: shared/base.yaml
voice_aliases: {echo: c}
limits: {max_streams: 9}
stages: [{stage_id: thinker, default_sampling_params: {temperature: 0}}]
platforms: {cuda: {stages: [{stage_id: 0, max_num_seqs: 4}]}}
"""
    (written(tmp_path, base, "shared/base.yaml").parent / "weights").mkdir()
    for platform, streams, sequences in (("cpu", 9, 3), ("cuda", 7, 4)):
        deploy = Deploy(written(tmp_path, over), platform)
        assert deploy.settings == {
            **{"model": str(tmp_path / "shared/weights"), "voice_aliases": "alloy=a,echo=c"},
            **{"max_streams": streams, "max_image_pixels": 6},
        }
        staged = deploy.staged(["thinker"])
        assert staged["stages"]["thinker"] == {"max_num_seqs": sequences}
        assert staged["default_sampling_parameters"] == {"temperature": 0, "top_p": 0.5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nmodle: a", r"line 2: modle: there is no such key; did you mean model\?"),
        ("voice_aliases:\n  alloy: a\n  echo:", "line 3: voice_aliases.echo: .* empty"),
        ("voice_aliases:\n  ' ': a", "line 2: voice_aliases. : .* empty"),
        ("voice_aliases:\n  echo: a, b", "line 2: voice_aliases.echo: .* comma"),
        ("loras:\n  ink: ''", "line 2: loras.ink: .* empty"),
        ("a: [", "line 1: while parsing"),
        ("limits:\n\tmax_streams: 1", r"line 2: .*'\\t'"),
        ("words", "line 1: expected keys and values"),
        ("limits:\n  max_streams: 0", "line 2: limits.max_streams: Expected `int` >= 1"),
        ("limits: {dtype: float32}", "line 1: limits.dtype: there is no such key"),
        ("tensor_parallel_size: 2", "line 1: tensor_parallel_size: set it for a stage"),
        ("stages:\n  stage_id: talker", "line 1: stages: expected a list"),
        ("stages:\n- dtype: float32", r"line 2: stages\[0\]: a stage needs a stage_id"),
        ("stages:\n- stage_id: speaker", r"line 2: stages\[0\].stage_id: expected one of encoder, thinker"),
        ("stages:\n- stage_id: talker\n  devices: gpu0", r"line 3: stages\[0\].devices: expected the numbers"),
        ("stages:\n- stage_id: vae\n  tensor_parallel_size: 2", "line 3: .*the vae cannot be split that way"),
        ("stages:\n- stage_id: talker\n  default_sampling_params:\n    top_p: 2", r"line 4: .*params.top_p: .*<= 1"),
        ("platforms: {cdua: {}}", r"line 1: platforms.cdua: there is no such key; did you mean cuda\?"),
        ("base_config: deploy.yaml", "line 1: base_config: .* leads back to this file"),
        ("base_config: gone.yaml", "line 1: base_config: .*gone.yaml is not a file"),
        ("dtype: !!python/name:os.getcwd x", "line 1: dtype: could not determine a constructor"),
    ],
)
def test_a_fault_is_named_with_its_key_and_line(tmp_path, text, message):
    with pytest.raises(SetupError, match=f"deploy.yaml, {message}"):
        resolve([str(written(tmp_path, text))])


OMNI = {
    "encoder": MemoryNeed(3 * GIB),
    "thinker": MemoryNeed(57 * GIB, 98_304),
    "talker": MemoryNeed(7 * GIB, 20_480),
    "code2wav": MemoryNeed(3 * GIB),
}


@pytest.mark.parametrize(
    ("gpus", "thinker", "talker"),
    [
        ([80] * 2, {"devices": "0,1", "num_replicas": 2}, {"devices": "0,1", "num_replicas": 2}),
        ([64] * 2, {"devices": "0"}, {"devices": "1"}),
        ([40] * 4, {"devices": "0,1", "tensor_parallel_size": 2}, {"devices": "2"}),
        ([24] * 8, {"devices": "0,1,2,3", "tensor_parallel_size": 4}, {"devices": "4"}),
    ],
)
def test_several_cards_get_replicas_or_stages_or_shares(gpus, thinker, talker):
    plan = placement.plan(OMNI, dict.fromkeys(OMNI, 1), ["thinker", "talker"], [size * GIB for size in gpus])
    assert (plan["thinker"], plan["talker"]) == (thinker, talker)


def test_a_model_that_is_too_large_says_how_many_cards_it_takes():
    with pytest.raises(SetupError, match="takes 4 such cards"):
        memory.cache_bytes("thinker", OMNI, 24 * GIB)


def test_a_requests_length_replaces_the_operators_default_in_any_form():
    operator = Settings(default_draw_parameters='{"num_frames": 33, "fps": 8}')
    inputs = parsing.Inputs({"text_input": [b"a fox"]}, operator, '{"seconds": 2}')
    parameters = parsing.diffusion(inputs, "video").parameters
    assert (parameters.num_frames, parameters.seconds, parameters.fps) == (None, 2, 8)
