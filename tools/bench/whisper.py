"""`make bench-whisper`: trained whisper-base through the real server, and then in faster-whisper, on the same cores."""

import json
import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Annotated, NamedTuple

import jiwer
import numpy as np
import soxr
import typer

from omnitriton.bench.recordings import wav
from omnitriton.client import SAMPLE_RATE, Client
from omnitriton.families import registry
from omnitriton.launch import repository
from omnitriton.launch.server import free_port, run_model
from tools.sentences import sentence

WHISPER = "openai/whisper-base"
BASELINE = Path(".venv/faster-whisper")
RATE = 16_000
PAUSE = np.zeros(SAMPLE_RATE // 3, np.int16)  # after each sentence
ONE_PASS = {"language": "en", "condition_on_previous_text": False}  # as faster-whisper is run


class Recording(NamedTuple):
    file: Path
    text: str
    seconds: float


Rounds = list[list[Recording]]  # each round is sent at once, and is new, since transcripts are cached
Result = tuple[float, str]  # a round's seconds, and all its words


def main(
    clips: Annotated[int, typer.Option(min=1, help="Sentences sent at once.")] = 8,
    rounds: Annotated[int, typer.Option(min=1, help="Of those clips. The median is printed.")] = 3,
    seconds: Annotated[float, typer.Option(min=1, help="The long file's length.")] = 600,
) -> None:
    settings = repository.resolve(device="cpu", dtype="float32", transcriber=WHISPER)
    registry.load(settings).download()
    with tempfile.TemporaryDirectory() as folder:
        with run_model(settings, "127.0.0.1", free_port()) as server, Client(server.url) as client:
            server.wait_until_ready()
            reader = _Reader(client, Path(folder))
            loads = {
                "warm-up": [[reader.read(), reader.read()]],
                f"{clips} clips at once": [[reader.read() for _ in range(clips)] for _ in range(rounds)],
                "One long file": [[reader.read(seconds)]],
            }
            ours = {name: [_transcribe(client, each) for each in load] for name, load in loads.items()}
        theirs = baseline(loads)
    print(f"\n{WHISPER} in float32, greedy, on {len(os.sched_getaffinity(0))} cores")
    for name, ways in theirs.items():
        _report(name, loads[name], ours[name], ways)


class _Reader:
    """Has the server's Piper voice read new sentences into files."""

    def __init__(self, client: Client, folder: Path) -> None:
        self._client = client
        self._folder = folder
        self._sample = random.Random(0)
        self._count = 0

    def read(self, seconds: float = 0) -> Recording:
        """One sentence, or as many as last that long."""
        texts: list[str] = []
        pieces: list[np.ndarray] = []
        while not texts or sum(map(len, pieces)) < seconds * SAMPLE_RATE:
            texts.append(sentence(self._sample))
            pieces += [self._client.speak(texts[-1], seed=self._sample.getrandbits(31)).result().audio, PAUSE]
        samples = soxr.resample(np.concatenate(pieces), SAMPLE_RATE, RATE)
        self._count += 1
        file = self._folder / f"{self._count}.wav"
        file.write_bytes(wav(samples, RATE))
        return Recording(file, " ".join(texts), len(samples) / RATE)


def _transcribe(client: Client, recordings: list[Recording]) -> Result:
    started = time.monotonic()
    streams = [client.transcribe(recording.file, **ONE_PASS) for recording in recordings]
    text = " ".join(stream.result().text for stream in streams)
    return time.monotonic() - started, text


def baseline(loads: dict[str, Rounds]) -> dict[str, dict[str, list[Result]]]:
    files = {name: [[str(recording.file) for recording in each] for each in load] for name, load in loads.items()}
    command = [
        str(BASELINE / "bin/python"),
        "-m",
        "tools.bench.baseline_faster_whisper",
        str(BASELINE / "whisper-base"),
    ]
    return json.loads(subprocess.check_output(command, input=json.dumps(files), text=True))


def _report(name: str, load: Rounds, ours: list[Result], theirs: dict[str, list[Result]]) -> None:
    sound = statistics.median(sum(recording.seconds for recording in each) for each in load)
    spoken = " ".join(recording.text for each in load for recording in each)
    print(f"{name}, {sound:.0f} s of speech:")
    for label, results in {"omnitriton": ours, **{f"faster-whisper, {way}": theirs[way] for way in theirs}}.items():
        errors = jiwer.wer(plain(spoken), plain(" ".join(text for _, text in results)))
        print(f"  {label}: {_median(results):.2f} s, word error rate {errors:.1%}")
    best = min(theirs, key=lambda way: _median(theirs[way]))
    print(f"  omnitriton is {_median(theirs[best]) / _median(ours):.2f} times as fast as the best of those, {best}")


def _median(results: list[Result]) -> float:
    return statistics.median(seconds for seconds, _ in results)


def plain(text: str) -> str:
    return " ".join(re.findall(r"[a-z']+", text.lower()))


if __name__ == "__main__":
    typer.run(main)
