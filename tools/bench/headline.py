"""The README's table. Where several servers fit the card they load together, and take their loads in turn."""

from pathlib import Path

from omnitriton.client import Client
from tools.bench import flow_voices, media_rows, speech
from tools.bench.serving import RUNS, launched, measure, ready, served
from tools.checkpoints import presets, tiny_cosyvoice3, tiny_qwen2_5_omni


def omni(folder: Path) -> None:
    media = [media_rows.OMNI[name].workload for name in ("spoken-1", "spoken-64", "photo")]
    with served(presets.write_omni(folder)) as target:
        measure(target, [*media, speech.CHATS[0], speech.CHATS[-1]], RUNS)


def cascade_and_tts(folder: Path) -> None:
    preset_voices = presets.write_tts(folder / "tts")
    whisper = str(presets.write_whisper(folder / "whisper", False))
    chat = presets.write_qwen3(folder / "chat", False)
    with (
        launched(chat, preset_voices, transcriber=whisper, max_cache_tokens="20000") as cascade,
        launched(presets.write_tts(folder / "base", "base"), data_dir=str(folder), max_cache_tokens="20000") as cloning,
        launched(preset_voices, max_cache_tokens="60000") as tts,
    ):
        targets = [*map(ready, (cascade, cloning, tts))]
        measure(targets[0], [media_rows.CASCADE["spoken-1"].workload], RUNS)
        measure(targets[1], [media_rows.CLONING["clone-1"].workload], RUNS)
        measure(targets[2], [speech.SENTENCES[1], speech.SENTENCES[256]], RUNS)


def flows(folder: Path) -> None:
    tiny_qwen2_5_omni.config("7B").save_pretrained(folder / "omni")
    with (
        launched(tiny_cosyvoice3.describe(folder / "cosy"), data_dir=str(folder), max_cache_tokens="30000") as cosy,
        launched(folder / "omni", max_cache_tokens="30000") as qwen,
    ):
        targets = [*map(ready, (cosy, qwen))]
        with Client(targets[0].url) as client:
            flow_voices.add_clone(client)
        measure(targets[0], flow_voices.sentences(flow_voices.Cloned, 1), RUNS)
        measure(targets[1], flow_voices.CHATS[:1], RUNS)


def table(folder: Path) -> None:
    for part in omni, cascade_and_tts, flows:
        part(folder / part.__name__)
