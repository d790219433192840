"""Adapters that PEFT wrote, against the checkpoints that PEFT merges them into."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from omnitriton.families import registry
from omnitriton.launch import checks, repository
from omnitriton.layers.weights import ALL
from omnitriton.loading.adapter import Adapter
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.models import open_weights
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.settings import Settings
from tests.support import servers
from tests.support.chains import chat, local_chain
from tests.support.chat_models import write_chat_model

CPU = Settings(device="cpu")
TRANSCRIBER = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("base"), "qwen3")


def tune(model, folder, **options):
    """Saves a random adapter, and gives the model with it merged in."""
    torch.manual_seed(0)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    tuned = peft.get_peft_model(model, peft.LoraConfig(**usual | options))
    for parameter in filter(lambda each: each.requires_grad, tuned.parameters()):
        parameter.data.normal_(0, 0.2)
    tuned.save_pretrained(folder)
    return tuned.merge_and_unload()


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def adapted(folder, adapter):
    return open_weights(Checkpoint(str(folder)), CPU, adapter=Adapter(Checkpoint(str(adapter))))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 30}},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["lm_head"]},
    ],
)
def test_every_tensor_is_the_one_that_peft_merges(base, tmp_path, options):
    merged = tune(load(base), tmp_path, **options).state_dict()
    weights = adapted(base, tmp_path)
    for name, tensor in merged.items():
        torch.testing.assert_close(weights.take(name, *tensor.shape), tensor)
    name = "model.layers.1.self_attn.v_proj.weight"
    part = slice(8, 24), ALL
    torch.testing.assert_close(weights.take(name, *merged[name].shape, part=part), merged[name][part])


def test_a_chat_model_with_an_adapter_from_a_deploy_file_replies_as_its_merged_twin(base, tmp_path):
    twin = shutil.copytree(base, tmp_path / "twin")
    tune(load(base), tmp_path / "my tuning").save_pretrained(twin)
    (tmp_path / "deploy.yaml").write_text("adapter: my tuning\n")
    adapter = repository.resolve([str(base)], tmp_path / "deploy.yaml").adapter

    def reply(folder, **settings):
        chain = local_chain(folder, ["encoder", "thinker"], transcriber=TRANSCRIBER, **settings)
        return chain.run(chat("Hello", max_tokens=12))[0].tokens

    assert reply(base, adapter=adapter) == reply(twin) != reply(base)


@pytest.mark.slow
def test_an_adapter_is_merged_in_the_server(base, tmp_path):
    twin = shutil.copytree(base, tmp_path / "twin")
    tune(load(base), tmp_path / "tuning").save_pretrained(twin)
    options = {"max_tokens": 12, "temperature": 0}
    merged, plain = (
        local_chain(folder, ["encoder", "thinker"], transcriber=TRANSCRIBER).run(chat("Hello", **options))[0].text
        for folder in (twin, base)
    )
    with servers.built(tmp_path / "models", base, adapter=tmp_path / "tuning", transcriber=TRANSCRIBER) as server:
        assert server.client.chat("Hello", modalities=["text"], **options).result().text == merged != plain


def test_an_adapter_of_the_talker_alone_finds_it_and_is_given_to_the_speech_model(base, tiny, tmp_path):
    talker = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(tiny).talker
    merged = tune(talker, tmp_path, target_modules=["q_proj", "linear_fc1"]).state_dict()
    weights = adapted(tiny, tmp_path) / "talker"
    for name in "model.layers.0.self_attn.q_proj.weight", "text_projection.linear_fc1.weight":
        torch.testing.assert_close(weights.take(name, *merged[name].shape), merged[name])
    family = registry.load(Settings(str(base), str(tiny), speech_adapter=str(tmp_path), transcriber=TRANSCRIBER))
    assert (family.adapter, family.speaker.adapter.checkpoint.name) == (None, str(tmp_path))


def test_an_adapter_that_does_not_fit_is_refused_with_the_tensor(base, tmp_path):
    tune(load(write_chat_model(tmp_path / "other", "qwen3", intermediate_size=40)), tmp_path)
    with pytest.raises(SetupError, match=r"has no model.layers.0.mlp.down_proj.weight of the shape \[32, 40\]"):
        adapted(base, tmp_path)
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    save_file({name: each for name, each in tensors.items() if "_B" in name}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(SetupError, match="down_proj has no pair of matrices"):
        adapted(base, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "it has use_dora"),
        ({"peft_type": "IA3"}, "its peft_type is IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "its init_lora_weights is pissa"),
        ({"lora_alpha": None}, "has a bad adapter_config.json"),
    ],
)
def test_other_kinds_of_adapter_are_refused_before_the_start(base, tmp_path, change, message):
    tune(load(base), tmp_path)
    edit(tmp_path / "adapter_config.json", **change)
    with pytest.raises(SetupError, match=message):
        checks.check(Settings(str(base), adapter=str(tmp_path), transcriber=TRANSCRIBER))


def test_an_adapter_is_never_ignored(tmp_path):
    with pytest.raises(SetupError, match="whisper-tiny takes none"):
        checks.check(Settings(TRANSCRIBER, adapter=str(tmp_path)))
    with pytest.raises(SetupError, match="speech_adapter a speech_model"):
        repository.resolve(speech_adapter=str(tmp_path))


def test_an_adapter_of_a_quantised_checkpoint_is_refused_before_its_weights_are_wanted(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "awq", ignore=shutil.ignore_patterns("*.safetensors"))
    edit(folder / "config.json", quantization_config={"quant_method": "awq", "bits": 4})
    with pytest.raises(SetupError, match="which is quantised: name its 16-bit original"):
        checks.check(Settings(str(folder), adapter=str(tmp_path), transcriber=TRANSCRIBER))
