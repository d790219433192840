"""What each rank of a split stage holds, and the splits that are refused."""

from dataclasses import replace

import pytest
import torch
import transformers

from omnitriton.families.cascade.llm import chat_model
from omnitriton.families.qwen3_omni.models import OmniThinkerModel
from omnitriton.kernels.operands import Experts
from omnitriton.loading.models import model_need
from omnitriton.loading.weights import SavedWeights
from omnitriton.ops.device import Device, Sharding, places
from omnitriton.ops.plain import PlainOps
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.settings import Settings
from tests.support.chat_models import write_chat_model
from tools.checkpoints import presets

CPU = Device(torch.device("cpu"), torch.float32, PlainOps())


def load(folder, split):
    weights = SavedWeights(replace(CPU, split=split), [folder / "model.safetensors"])
    return chat_model(weights, transformers.AutoConfig.from_pretrained(folder), set())


def held(model):
    matrices = [matrix for layer in model.decoder.layers for matrix in (layer.qkv.weight, layer.out.weight)]
    for mlp in (layer.mlp for layer in model.decoder.layers):
        matrices += [mlp.up, mlp.down] if isinstance(mlp, Experts) else [each.weight for each in mlp]
    return sum(matrix.untyped_storage().nbytes() for matrix in matrices)


@pytest.mark.parametrize(("kind", "by_expert"), [("llama", False), ("qwen3_moe", False), ("qwen3_moe", True)])
def test_each_of_two_ranks_holds_half_of_the_layers(tmp_path, kind, by_expert):
    whole = held(load(write_chat_model(tmp_path, kind), Sharding()))
    assert [held(load(tmp_path, Sharding(rank, 2, by_expert))) for rank in (0, 1)] == [whole // 2] * 2


@pytest.mark.parametrize("by_expert", [False, True])
def test_the_first_rank_of_the_published_thinker_holds_about_half(by_expert):
    config = presets.qwen3_omni()
    whole, half = (
        model_need(lambda weights: OmniThinkerModel(weights, config), replace(CPU, split=split))
        for split in (Sharding(), Sharding(0, 2, by_expert))
    )
    assert 0.5 < half.fixed / whole.fixed < 0.52  # it also has the embeddings and the head


@pytest.mark.parametrize(
    ("kind", "split", "error"),
    [
        ("llama", Sharding(0, 3), "tensor_parallel_size: 3 does not divide the 4 attention heads; choose from 1, 2, 4"),
        (
            "llama",
            Sharding(0, 2, True),
            "enable_expert_parallel: this model has no experts; tensor_parallel_size alone",
        ),
    ],
)
def test_a_split_that_cannot_work_says_what_would(tmp_path, kind, split, error):
    with pytest.raises(SetupError, match=error):
        load(write_chat_model(tmp_path, kind), split)


def test_replicas_take_the_listed_devices_in_turn_and_a_missing_one_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    split = Settings(devices="3,2,1,0", tensor_parallel_size=2)
    assert [[place.index for place in places(split, replica)] for replica in (0, 1)] == [[3, 2], [1, 0]]
    with pytest.raises(SetupError, match="there is no cuda:4; this machine has 4 CUDA devices: use 0 to 3"):
        places(Settings(devices="4"), 0)
    with pytest.raises(SetupError, match="a stage of 2 ranks needs 2 devices"):
        places(Settings(devices="1", tensor_parallel_size=2), 0)
