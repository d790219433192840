"""The deploy file, and the placement that takes its place."""

import json

import pytest

from omnitriton.backends import parsing
from omnitriton.engine import memory
from omnitriton.engine.memory import GIB, Need
from omnitriton.errors import SetupError
from omnitriton.launch import placement
from omnitriton.launch.choosing import resolve
from omnitriton.launch.deploy import Deploy
from omnitriton.settings import Settings
from tools import presets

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
    "encoder": Need(3 * GIB),
    "thinker": Need(57 * GIB, 98_304),
    "talker": Need(7 * GIB, 20_480),
    "code2wav": Need(3 * GIB),
}


@pytest.mark.parametrize(
    ("cards", "thinker", "talker"),
    [
        ([80] * 2, {"devices": "0,1", "num_replicas": 2}, {"devices": "0,1", "num_replicas": 2}),
        ([64] * 2, {"devices": "0"}, {"devices": "1"}),
        ([40] * 4, {"devices": "0,1", "tensor_parallel_size": 2}, {"devices": "2"}),
        ([24] * 8, {"devices": "0,1,2,3", "tensor_parallel_size": 4}, {"devices": "4"}),
    ],
)
def test_several_cards_get_replicas_or_stages_or_shares(cards, thinker, talker):
    plan = placement.plan(OMNI, dict.fromkeys(OMNI, 1), ["thinker", "talker"], [size * GIB for size in cards])
    assert (plan["thinker"], plan["talker"]) == (thinker, talker)


def test_a_model_that_is_too_large_says_how_many_cards_it_takes():
    with pytest.raises(SetupError, match="takes 4 such cards"):
        memory.cache_bytes("thinker", OMNI, 24 * GIB)


def test_a_requests_length_replaces_the_operators_default_in_any_form():
    operator = Settings(default_draw_parameters='{"num_frames": 33, "fps": 8}')
    inputs = parsing.Inputs({"text_input": [b"a fox"]}, operator, '{"seconds": 2}')
    parameters = parsing.drawing(inputs, "video").parameters
    assert (parameters.num_frames, parameters.seconds, parameters.fps) == (None, 2, 8)
