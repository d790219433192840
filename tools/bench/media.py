"""The `make bench` cases with recordings, photos and clips: each is one server, and its rows in media_rows.py."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from omnitriton.bench.target import Target
from tools.bench import media_rows
from tools.bench.serving import served
from tools.checkpoints import presets


def omni(folder: Path) -> None:
    _run(omni_server(folder), media_rows.OMNI)


def cascade(folder: Path) -> None:
    _run(cascade_server(folder), media_rows.CASCADE)


def cloning(folder: Path) -> None:
    _run(cloning_server(folder), media_rows.CLONING)


def omni_server(folder: Path, tiny: bool = False, **settings: str) -> AbstractContextManager[Target]:
    presets.qwen3_omni(tiny).save_pretrained(folder)
    return served(folder, **settings)


def cascade_server(folder: Path, tiny: bool = False, **settings: str) -> AbstractContextManager[Target]:
    chat = presets.write_qwen3(folder / "chat", tiny)
    speech = presets.write_tts(folder / "speech", "custom_voice", tiny)
    whisper = presets.write_whisper(folder / "whisper", tiny)
    return served(chat, speech, **{"transcriber": str(whisper)} | settings)


def cloning_server(folder: Path, tiny: bool = False, **settings: str) -> AbstractContextManager[Target]:
    return served(presets.write_tts(folder, "base", tiny), **{"data_dir": str(folder)} | settings)


def _run(server: AbstractContextManager[Target], rows: Mapping[str, media_rows.Row]) -> None:
    with server as target:
        results = media_rows.measure(target, rows)
    if failed := [name for name, figures in results.items() if figures["errors"]]:
        raise SystemExit(f"these rows failed: {', '.join(failed)}")
