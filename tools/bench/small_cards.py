"""The figures in docs/small-cards.md: servers under `gpu_memory`, with the driver's own count of what they hold."""

import json
import subprocess
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from omnitriton.bench.workload import Workload
from omnitriton.loading.memory import GIB, MIB
from tools.bench import flow_voices, images, media_rows, speech
from tools.bench.serving import apart, measure, served
from tools.checkpoints import presets, tiny_qwen2_5_omni

STREAMS = 8
QUERY = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
SLOWEST_PICTURE = 1.3  # times as long as with no limit
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


class Case(NamedTuple):
    write: Callable[[Path], Any]
    gibibytes: int
    workloads: list[Workload]
    quantization: str = ""


def quantised_omni(quantization_config: dict[str, Any]) -> Callable[[Path], None]:
    def write(folder: Path) -> None:
        config = presets.write_omni(folder) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantization_config}))

    return write


THINKER_ALONE = Workload("text", requests=6, words=92, tokens=256)
OMNI_LOADS = [THINKER_ALONE, speech.CHATS[0], replace(media_rows.SPOKEN, streams=STREAMS, requests=2), media_rows.PHOTO]
CASES = {
    "Qwen3-Omni, 4-bit": Case(quantised_omni(AWQ), 32, OMNI_LOADS),
    "Qwen3-Omni, FP8": Case(quantised_omni(FP8_BLOCKS), 46, OMNI_LOADS),
    "Qwen2.5-Omni-7B, int8": Case(
        lambda folder: tiny_qwen2_5_omni.config("7B").save_pretrained(folder),
        22,
        [replace(flow_voices.CHATS[1], streams=STREAMS)],
        "int8",
    ),
    "Qwen3-TTS 1.7B": Case(presets.write_tts, 8, [speech.SENTENCES[STREAMS]]),
}


class Meter:
    """Owns the thread that asks the driver, a few times a second, what this process's descendants hold."""

    def __init__(self) -> None:
        self.peak = 0  # of all together
        self.peaks: Counter[str] = Counter()  # of each Triton model
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._stopped.wait(0.2):
            rows = [line.split(",") for line in subprocess.check_output(QUERY, text=True).splitlines()]
            ours = {child.pid: child for child in psutil.Process().children(recursive=True)}
            held = Counter({_name(ours[int(pid)]): int(size) * MIB for pid, size in rows if int(pid) in ours})
            self.peak = max(self.peak, held.total())
            self.peaks |= held


@cache  # by its end, a process no longer says
def _name(process: psutil.Process) -> str:
    try:
        return next(
            (Path(word).parts[-3] for word in process.cmdline() if word.endswith("/1/model.py")), process.name()
        )
    except psutil.Error:  # it has just ended
        return str(process.pid)


@contextmanager
def within(gibibytes: int, shared: int = 0) -> Iterator[None]:
    """From the server's start to its end. The driver counts the bytes of `shared` weights for no process."""
    meter = Meter()
    try:
        yield
    finally:
        meter.stop()
        each = ", ".join(f"{name} {size / GIB:.2f}" for name, size in meter.peaks.items())
        print(f"At most {meter.peak / GIB:.2f} GiB of {gibibytes - shared / GIB:g}: {each}", flush=True)
    if not 0 < meter.peak <= gibibytes * GIB - shared:
        raise SystemExit("the driver's count is not within the limit")


def speak(folder: Path, case: Case) -> None:
    case.write(folder)
    with (
        within(case.gibibytes),
        served(folder, gpu_memory=f"{case.gibibytes}GiB", quantization=case.quantization) as target,
    ):
        rows = measure(target, case.workloads)
    if any(row["gapless"] not in (None, 1) for row in rows):
        raise SystemExit("a stream had a gap")


def speech_models(folder: Path) -> None:
    for number, (name, case) in enumerate(CASES.items()):
        print(name, flush=True)
        (folder / str(number)).mkdir()
        speak(folder / str(number), case)
    bf16_thinker(folder / "bf16")


def bf16_thinker(folder: Path) -> None:
    """For the quantised thinkers' first rows to be set beside."""
    print("Qwen3-Omni, bf16, with no limit", flush=True)
    with served(presets.write_omni(folder)) as target:
        measure(target, OMNI_LOADS[:2])


def qwen_image(folder: Path) -> None:
    apart(images.write, folder, "qwen_image")
    unlimited, _ = images.ours(folder, images.QWEN, small=False, dit_quantization="fp8")
    with within(22):
        limited, _ = images.ours(folder, images.QWEN, small=False, dit_quantization="fp8", gpu_memory="22GiB")
    ratio = limited.seconds / unlimited.seconds
    print(f"{limited.seconds:.2f} s, which is {ratio:.2f} times the {unlimited.seconds:.2f} s with no limit")
    if ratio > SLOWEST_PICTURE:
        raise SystemExit("that is too slow")
