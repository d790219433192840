"""Quantised checkpoints against their dequantised twins, and quantising at load."""

import json
import math
import shutil
from dataclasses import replace
from pydoc_data.topics import topics
from statistics import fmean

import pytest
import torch
import torch.nn.functional as F
import transformers

from omnitriton.families import registry
from omnitriton.families.cascade.llm import chat_model
from omnitriton.kernels.operands import PAGE, Experts, Layout, QuantisedMatrix
from omnitriton.launch import checks, repository
from omnitriton.loading.checkpoint import Checkpoint
from omnitriton.loading.models import open_weights, read_config
from omnitriton.ops.device import Sharding
from omnitriton.ops.quantised import dense
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.messages import Prompt
from omnitriton.protocol.settings import Settings
from tests.support import quantisers, servers
from tests.support.chains import chat, local_chain

TRANSCRIBER = "openai/whisper-tiny"
CHAT_CASES = [f"{name} {model}" for name, model in quantisers.CASES if model != "omni"]
PROMPT = list(range(300, 340))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return quantisers.write(tmp_path_factory.mktemp("quantised"))


def load(folder, split=Sharding(), **settings):  # noqa: B008
    checkpoint = Checkpoint(str(folder))
    weights = open_weights(checkpoint, Settings(device="cpu", **settings))
    return chat_model(weights.on(replace(weights.device, split=split)), read_config(checkpoint), set())


def matrices(decoder):
    for layer in decoder.layers:
        mlp = layer.mlp
        linears = [layer.qkv, layer.out, *(() if isinstance(mlp, Experts) else mlp)]
        yield from (each.weight if each.quantised is None else each.quantised for each in linears)
        yield from (mlp.up, mlp.down) if isinstance(mlp, Experts) else ()


def greedy(folder, **settings):
    chain = local_chain(folder, ["thinker"], **settings)
    parameters = chat("hi", max_tokens=20, repetition_penalty=1.3).parameters
    _, trace = chain.start(Prompt(PROMPT, "", parameters, voice="ljspeech"), "thinker")
    chain.settle()
    return trace.tokens


def configured(source, folder, quantization_config, **more):
    """With no weights."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | more | {"quantization_config": quantization_config}))
    return str(folder)


@pytest.mark.parametrize("case", CHAT_CASES)
def test_each_format_stays_quantised_and_gives_transformers_tokens_for_its_twin(checkpoints, case):
    quantised, twin = (load(checkpoints / case / kind) for kind in ("quantised", "twin"))
    for ours, expected in zip(matrices(quantised.decoder), matrices(twin.decoder), strict=True):
        assert isinstance(ours, QuantisedMatrix)
        torch.testing.assert_close(dense(ours, torch.float32), expected)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints / case / "twin")
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=20, do_sample=False, repetition_penalty=1.3)
    tokens = greedy(checkpoints / case / "quantised")
    assert tokens == expected[0, len(PROMPT) :].tolist()
    assert len(set(tokens)) > 10


@pytest.mark.parametrize("split", [Sharding(1, 2), Sharding(1, 2, by_expert=True)])
@pytest.mark.parametrize("name", ["awq", "fp8-blocks", "fp8-channel"])
def test_a_ranks_share_is_that_of_the_twin_even_where_it_cuts_a_group(checkpoints, name, split):
    quantised, twin = (load(checkpoints / f"{name} experts" / kind, split) for kind in ("quantised", "twin"))
    for ours, expected in zip(matrices(quantised.decoder), matrices(twin.decoder), strict=True):
        assert isinstance(ours, QuantisedMatrix)
        torch.testing.assert_close(dense(ours, torch.float32), expected)


def test_an_omni_model_with_a_quantised_talker_too_speaks_as_its_twin(checkpoints):
    request = chat("hi", max_tokens=6, talker={"max_tokens": 5}, seed=1)
    ours, expected = (local_chain(checkpoints / "w4a16 omni" / kind).run(request)[0] for kind in ("quantised", "twin"))
    assert ours.tokens == expected.tokens
    assert ours.audio.tolist() == expected.audio.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        ("awq experts", 2),
        ("gptq dense", 1),
        ("w4a16 dense", 1),
        ("fp8-blocks experts", 1),
        ("fp8-channel dense", 1),
    ],
)
def test_each_format_gives_its_twins_reply_through_the_server(checkpoints, tmp_path, case, ranks):
    options = {"max_tokens": 16, "repetition_penalty": 1.3, "temperature": 0}
    twin = local_chain(checkpoints / case / "twin", ["encoder", "thinker"], transcriber=TRANSCRIBER)
    expected = twin.run(chat("Hello", **options))[0].text
    arguments = checkpoints / case / "quantised", "--tensor-parallel-size", str(ranks)
    with servers.built(tmp_path, *arguments, transcriber=TRANSCRIBER) as server:
        assert server.client.chat("Hello", modalities=["text"], **options).result().text == expected
    assert len(expected) > 10


@pytest.mark.parametrize(("encoding", "furthest"), [("int8", 0.01), ("fp8", 0.04)])
def test_quantising_at_load_stays_near_the_weights(checkpoints, encoding, furthest):
    quantised = load(checkpoints / "experts", quantization=encoding)
    for ours, exact in zip(matrices(quantised.decoder), matrices(load(checkpoints / "experts").decoder), strict=True):
        assert ours.encoding == encoding
        assert 0 < (dense(ours, torch.float32) - exact).norm() < furthest * exact.norm()


def test_a_talker_with_a_shared_expert_is_quantised_at_load_and_its_predictor_is_not(tiny):
    stages = json.dumps({"talker": {"quantization": "int8"}})
    thinker = registry.build_worker("thinker", Settings(str(tiny), device="cpu", stages=stages)).engine.model
    talker = registry.build_worker("talker", Settings(str(tiny), device="cpu", stages=stages)).engine.model
    assert all(isinstance(matrix, QuantisedMatrix) for matrix in matrices(talker.decoder))
    unquantised = talker._predictor._decoder, thinker.decoder
    assert all(isinstance(matrix, torch.Tensor) for decoder in unquantised for matrix in matrices(decoder))
    plain = registry.build_worker("talker", Settings(str(tiny), device="cpu")).engine.model
    for ours, exact in zip(matrices(talker.decoder), matrices(plain.decoder), strict=True):
        assert (dense(ours, torch.float32) - exact).norm() < 0.01 * exact.norm()


def loss(model, tokens):
    decoder = model.decoder
    count = len(tokens)
    positions = torch.arange(count, dtype=torch.int32)
    pages = positions[: -(-count // PAGE)]
    layout = Layout(positions, torch.tensor([[0, count, 0, 0]], dtype=torch.int32), pages, count)
    rope = decoder.rotary(positions[:, None].expand(-1, 3).float())
    hidden = decoder(model.table[tokens], rope, decoder.new_cache(len(pages) * PAGE), layout)
    return F.cross_entropy(model.logits(hidden[:-1]), tokens[1:]).item()


@pytest.mark.slow
@torch.no_grad()
def test_smollm2_quantised_at_load_keeps_its_perplexity():
    """Over 1,024 tokens of each of four chapters of Python's language reference."""
    name = Settings().model
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chapters = [topics[key] for key in ("types", "specialnames", "compound", "formatstrings")]
    texts = [tokenizer(" ".join(each.split()[:1024]), return_tensors="pt").input_ids[0, :1024] for each in chapters]

    def perplexity(model):
        return math.exp(fmean(loss(model, tokens) for tokens in texts))

    plain = load(name)
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert loss(plain, texts[0]) == pytest.approx(stock(texts[0][None], labels=texts[0][None]).loss.item(), rel=1e-3)
    exact = perplexity(plain)
    for encoding in ("int8", "fp8"):
        found = perplexity(load(name, quantization=encoding))
        print(f"{encoding}: {found:.3f}, against {exact:.3f}")
        assert found == pytest.approx(exact, rel=0.02)
        assert found != exact


NVFP4 = {"config_groups": {"all": {"weights": {"num_bits": 4, "type": "float"}}}}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quantised by bitsandbytes, and the supported kinds"),
        ({"group_size": 64, "bits": 4}, "by an unnamed method"),
        ({"quant_method": "awq", "version": "gemv"}, "by awq with gemv packing"),
        ({"quant_method": "gptq", "bits": 3}, "by gptq in 3 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "with marlin packing"),
        ({"quant_method": "gptq", "group_size": 96}, "in groups of 96"),
        ({"quant_method": "gptq", "desc_act": True}, "experts in the order of their activations"),
        ({"quant_method": "gptq", "bits": "four"}, r"bad quantization_config: .*\$\.bits"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "by fp8 in e5m2"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"} | NVFP4, "format nvfp4"),
        ({"quant_method": "compressed-tensors", "format": "mixed-precision"} | NVFP4, "in 4-bit float"),
        ({"quant_method": "compressed-tensors", "format": "int-quantized", "transform_config": {"a": 1}}, "transforms"),
    ],
)
def test_an_unsupported_kind_is_refused_in_one_line_with_no_weights(checkpoints, tmp_path, given, message):
    folder = configured(checkpoints / "experts", tmp_path / "model", given)
    with pytest.raises(SetupError, match=message) as refusal:
        checks.check(Settings(folder, transcriber=TRANSCRIBER))
    assert "\n" not in str(refusal.value)


def test_tensors_that_are_not_as_the_config_says_are_named(checkpoints, tmp_path):
    folder = configured(checkpoints / "dense", tmp_path / "model", {"quant_method": "gptq", "group_size": 32})
    shutil.copy(checkpoints / "awq dense/quantised/model.safetensors", folder)
    with pytest.raises(SetupError, match=r"layers\.0\.self_attn\.q_proj\.weight is not quantised as config\.json says"):
        load(folder)


def test_the_flag_and_the_deploy_file_choose_the_stage(tiny, tts_checkpoints, tmp_path):
    assert repository.resolve([str(tiny)], quantization="fp8").by_stage == {"thinker": {"quantization": "fp8"}}
    speech = str(tts_checkpoints["base"])
    assert repository.resolve([speech], quantization="int8").by_stage == {"talker": {"quantization": "int8"}}
    deploy = tmp_path / "deploy.yaml"
    deploy.write_text("stages:\n- {stage_id: 1, quantization: int8}\n")
    assert repository.resolve([str(tiny)], deploy).by_stage == {"talker": {"quantization": "int8"}}
    deploy.write_text("stages:\n- {stage_id: code2wav, quantization: int8}\n")
    with pytest.raises(SetupError, match=r"line 2.*the code2wav takes none"):
        repository.resolve([str(tiny)], deploy)
    with pytest.raises(SetupError, match="has no decoder of ours to quantise"):
        checks.check(repository.resolve([TRANSCRIBER], quantization="int8"))
