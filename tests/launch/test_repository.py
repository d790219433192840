"""What `build` writes, removes and refuses. No server is started."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from omnitriton import __version__, cli
from omnitriton.launch import repository
from omnitriton.protocol.errors import SetupError
from omnitriton.protocol.settings import Settings
from tests.support.servers import ROOT
from tools.checkpoints import tts_presets

ALWAYS = {"status", "metrics"}
HEARING = {"transcribe", "transcribe_unary", "text_chain", "encoder", "thinker"}
CHATTING = HEARING | {"chat", "chat_unary", "voice_chain", "talker", "code2wav"}
SPEAKING = {"speech", "speech_unary", "speech_live", "voices", "speech_chain", "talker", "code2wav"}
DRAWING = {"image", "image_unary", "image_chain", "ar", "dit", "vae"}
FILES = {
    "omni": ("config.json", {"model_type": "qwen3_omni_moe"}),
    "mute": ("config.json", {"model_type": "qwen3_omni_moe", "enable_audio_output": False}),
    "whisper": ("config.json", {"model_type": "whisper"}),
    "tts": ("config.json", tts_presets.qwen3_tts("custom_voice", tiny=True)),
    "painter": ("model_index.json", {"_class_name": "QwenImagePipeline"}),
    "bert": ("config.json", {"model_type": "bert"}),
}


@pytest.fixture(autouse=True)
def shapes(tmp_path, monkeypatch):
    """Checkpoints with no weights, in the working folder."""
    monkeypatch.chdir(tmp_path)
    for name, (file, content) in FILES.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / file).write_text(json.dumps(content))


def command(*arguments, **environment):
    result = CliRunner().invoke(cli.app, arguments, env=environment, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def build(*arguments):
    command("build", *arguments, "-o", "models", "--load-format", "dummy")


def names(folder):
    return {each.name for each in folder.iterdir()}


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        ([], CHATTING | SPEAKING),
        (["omni"], CHATTING | SPEAKING),
        (["mute"], CHATTING),
        (["whisper"], HEARING),
        (["tts"], SPEAKING),
        (["painter"], DRAWING),
        (["tts", "painter"], SPEAKING | DRAWING),
        (["painter", "--llm-url", "http://127.0.0.1:1/v1", "--llm-model", "big"], CHATTING | SPEAKING | DRAWING),
    ],
)
def test_only_the_models_that_the_checkpoints_use_are_written(tmp_path, models, expected):
    build(*models)
    assert names(tmp_path / "models") == ALWAYS | expected


def test_a_rebuild_removes_our_unwanted_models_and_nothing_else(tmp_path):
    models = shutil.copytree(ROOT / "tests/recorded/repository-1", tmp_path / "models")
    (models / "video/1/model.py").write_text("from omnitriton.client import Client\n\nclass TritonPythonModel: ...\n")
    shutil.copytree(models / "chat", models / "chat_2")
    shutil.copytree(models / "thinker", models / "thinker_2")
    (models / "notes.txt").write_text("mine")
    build("whisper", "--prefix", "image_")
    build("tts")
    others = {"video", "chat_2", "notes.txt", *(f"image_{name}" for name in ALWAYS | HEARING)}
    assert names(models) == ALWAYS | SPEAKING | others


def test_a_checkpoint_named_after_the_build_may_need_chains_that_it_lacks():
    speaking = Settings(chains="speech_chain")
    assert speaking.unbuilt({"model": ["speech", "speech_live"]}) is None
    assert speaking.unbuilt({"model": ["chat", "speech"]}) == "model"
    assert Settings(chains="speech_chain", image_model="painter").unbuilt({"model": ["speech"]}) == "image_model"
    assert Settings().unbuilt({"model": ["chat"], "image_model": ["image"]}) is None


def test_the_committed_repository_is_never_pruned(monkeypatch, tmp_path):
    whole = names(shutil.copytree(repository.template(), tmp_path / "models"))
    monkeypatch.setattr(repository, "template", lambda: tmp_path / "models")
    with pytest.raises(SetupError, match="is in the way"):
        build("tts")
    assert names(tmp_path / "models") == whole


@pytest.mark.parametrize("name", ["build", "download"])
@pytest.mark.parametrize(
    ("models", "settings", "complaint"),
    [
        (["bert"], {}, "has the model_type 'bert'"),
        (["omni"], {}, r"lacks model\.safetensors"),
        (["omni", "tts"], {}, "takes no second model"),
        (["/no/such/folder"], {}, "is not on this machine"),
        ([], {"transcriber": "/no/such/whisper", "load_format": "dummy"}, "/no/such/whisper is not on this machine"),
        ([], {"piper_voices": "bob"}, "piper_voices: 'bob' is neither"),
        (["tts"], {"pronunciations": "words.yaml"}, "pronunciations: .* cannot be read"),
        (["painter"], {"loras": "ink=/no/ink.safetensors"}, "loras: ink cannot be loaded"),
        (["omni"], {"stages": '{"talker": {"devices": "0", "tensor_parallel_size": 2}}'}, "devices: the talker has 2"),
    ],
)
def test_what_serve_would_refuse_is_refused_and_nothing_is_written(tmp_path, name, models, settings, complaint):
    environment = {f"OMNITRITON_{key.upper()}": value for key, value in settings.items()}
    with pytest.raises(SetupError, match=complaint):
        command(name, *models, *["-o", "models"] * (name == "build"), **environment)
    assert not (tmp_path / "models").exists()


def test_files_that_settings_name_are_found_from_any_folder(tmp_path):
    (tmp_path / "words.yaml").write_text("SQL: sequel")
    llm = {"llm_url": "grpc://127.0.0.1:1", "llm_model": "big"}
    chosen = repository.resolve(pronunciations="words.yaml", llm_tokenizer="bert", **llm)
    assert (chosen.pronunciations, chosen.llm_tokenizer) == (str(tmp_path / "words.yaml"), str(tmp_path / "bert"))


def test_the_version():
    assert command("--version") == f"omnitriton {__version__}\n"
