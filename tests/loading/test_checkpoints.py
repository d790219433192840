"""Loading: every tensor at the published shapes, other kinds of checkpoint, and what goes wrong."""

import json
import math
import re
import shutil

import pytest
import torch
import transformers

from omnitriton.families import registry
from omnitriton.families.qwen3_omni import encoder, models
from omnitriton.loading import memory
from omnitriton.loading.weights import MetaWeights
from omnitriton.protocol import settings
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import Prompt
from tests.support import files
from tests.support.chains import chat, local_chain, needs_on_a_gpu, speech
from tests.support.chat_models import KINDS, write_chat_model
from tools.checkpoints import presets, tiny_omni

H100 = 81_559 << 20


def names_on_disk(model):
    """transformers fuses the experts and renames the thinker's modules in memory."""
    for name, tensor in model.state_dict().items():
        name = re.sub(r"^thinker\.model\.(audio_tower|visual)", r"thinker.\1", name).replace(".language_model.", ".")
        if name.endswith("experts.gate_up_proj"):
            for index in range(len(tensor)):
                for half in ("gate", "up"):
                    yield (
                        name.replace("gate_up_proj", f"{index}.{half}_proj.weight"),
                        (tensor.shape[1] // 2, tensor.shape[2]),
                    )
        elif name.endswith("experts.down_proj"):
            yield from (
                (name.replace("down_proj", f"{at}.down_proj.weight"), tensor.shape[1:]) for at in range(len(tensor))
            )
        else:
            yield name, tensor.shape


def test_the_loader_accounts_for_every_tensor_of_the_published_checkpoint():
    config = presets.qwen3_omni()
    inventory = MetaWeights(torch.bfloat16)
    encoder.OmniTowers(inventory, config.thinker_config)
    (
        models.OmniThinkerModel(inventory, config),
        models.OmniTalkerModel(inventory, config),
        models.Code2Wav(inventory, config, 1),
    )
    with torch.device("meta"):
        assert inventory.shapes == dict(names_on_disk(transformers.Qwen3OmniMoeForConditionalGeneration(config)))
    assert len(inventory.shapes) == 28_010
    assert sum(map(math.prod, inventory.shapes.values())) == 35_259_818_545


def test_the_stages_divide_a_card_or_say_what_they_need(tmp_path):
    presets.qwen3_omni().save_pretrained(tmp_path)
    needs = needs_on_a_gpu(registry.load(settings.Settings(str(tmp_path))))
    caches = {stage: memory.cache_bytes(stage, needs, H100) for stage in needs}
    assert (
        caches["thinker"] // needs["thinker"].per_position == caches["talker"] // needs["talker"].per_position > 32_768
    )
    assert sum(caches.values()) + sum(need.fixed for need in needs.values()) < H100 - 4 * memory.GIB
    with pytest.raises(SetupError, match=r"the card has 48\.0 GiB.* thinker 5\d\.\d"):
        memory.cache_bytes("thinker", needs, 48 * memory.GIB)


@pytest.mark.parametrize("kind", KINDS)
def test_chat_models_give_transformers_greedy_tokens(tmp_path, kind):
    folder = write_chat_model(tmp_path, kind)
    prompt = list(range(300, 340))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False, repetition_penalty=1.3)
    chain = local_chain(folder, ["thinker"])
    parameters = chat("hi", max_tokens=20, repetition_penalty=1.3).parameters
    _, trace = chain.start(Prompt(prompt, "", parameters, voice="ljspeech"), "thinker")
    chain.settle()
    assert trace.tokens == expected[0, len(prompt) :].tolist()
    assert len(set(trace.tokens)) > 10


def test_a_thinker_only_checkpoint_serves_text(tmp_path):
    chain = local_chain(tiny_omni.write(tmp_path, speaks=False))
    reply = chain.run(chat("hi", image=files.picture(files.pixels(0)), max_tokens=4))[0]
    assert (len(reply.text.split()), len(reply.audio), reply.ended) == (4, 0, True)
    for request, field in ((chat("hi", modalities=["audio"]), "modalities"), (speech("hi"), "model")):
        with pytest.raises(RuntimeError, match=f"{field}: .* cannot speak"):
            chain.run(request)


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    request = chat(
        "héllo 世界", files.picture(files.pixels(0)), files.wav(files.chirp(1)), max_tokens=3, talker={"max_tokens": 4}
    )
    reply = local_chain(tmp_path, load_format="dummy").run(request)[0]
    assert (len(reply.tokens), len(reply.audio)) == (3, 4 * 1920 - 555)
    assert reply.audio.std() > 100
    with pytest.raises(SetupError, match=r"lacks model\.safetensors; --load-format dummy"):
        local_chain(tmp_path, ["thinker"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "model_type 'bert'; the supported ones are .*qwen3_omni_moe"),
        ({"num_hidden_layers": 3}, r"has no tensor model\.layers\.2\."),
        ({"intermediate_size": 50}, r"gate_proj\.weight has the shape \[48, 32\]"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_says_how(tmp_path, change, message):
    config = write_chat_model(tmp_path, "llama") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(SetupError, match=message):
        local_chain(tmp_path, ["thinker"])


@pytest.mark.parametrize(("key", "value"), [("max_num_seqs", "0"), ("dtype", "int4"), ("max_seqs", "4")])
def test_a_bad_setting_is_named(key, value):
    with pytest.raises(SetupError, match=key):
        settings.parse({key: value})


def test_a_folder_with_no_config_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"no readable config\.json"):
        registry.load(settings.Settings(str(tmp_path)))
