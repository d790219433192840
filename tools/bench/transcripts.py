"""`make bench-transcripts`: how right trained whisper-base is on a meeting, through the real server, on the CPU."""

import tempfile
import threading
import time
from pathlib import Path
from typing import Annotated, NamedTuple

import jiwer
import numpy as np
import psutil
import soundfile
import typer

from omnitriton.client import Chunk, Client
from omnitriton.families import registry
from omnitriton.launch import repository
from omnitriton.launch.server import free_port, run_model
from tools import meetings
from tools.bench.whisper import WHISPER, Recording, baseline, plain

NEAR = 0.3  # seconds
MB = 1e6


class Run(NamedTuple):
    transcript: Chunk
    seconds: float
    growth: int  # of the server's memory at its peak, in bytes


def main(
    seconds: Annotated[float, typer.Option(min=1, help="The meeting's length.")] = 600,
    seed: Annotated[int, typer.Option(help="Of its sentences, voices and pauses.")] = 0,
    repeats: Annotated[int, typer.Option(min=0, help="Also time the meeting this many times over, as one file.")] = 10,
    compare: Annotated[bool, typer.Option(help="Also run faster-whisper.")] = True,
) -> None:
    meeting = meetings.meeting(seconds, seed)
    longest = (repeats + 1) * len(meeting.samples) / meetings.RATE
    settings = repository.resolve(model=WHISPER, device="cpu", dtype="float32", max_media_seconds=longest)
    registry.load(settings).download()
    with tempfile.TemporaryDirectory() as folder:
        once = _write(Path(folder, "once.wav"), meeting.samples)
        with run_model(settings, "127.0.0.1", free_port()) as server, Client(server.url) as client:
            server.wait_until_ready()
            first = _transcribe(client, once)
            _score(meeting, first)
            print("With condition_on_previous_text:")
            _score(meeting, _transcribe(client, once, condition_on_previous_text=True))
            if repeats:
                long = _write(Path(folder, "long.wav"), np.tile(meeting.samples, repeats))
                _scale(meeting, repeats, {once: first, long: _transcribe(client, long)})
        if compare:
            warm_up = _write(Path(folder, "warm-up.wav"), meetings.spoken("Good morning."))
            loads = {"warm-up": [[Recording(warm_up, "", 0)]], "meeting": [[Recording(once, "", 0)]]}
            for way, [(taken, text)] in baseline(loads)["meeting"].items():
                print(f"faster-whisper, {way}: {taken:.1f} s, word error rate {_errors(meeting.text, text):.2%}")


def _write(file: Path, samples: np.ndarray) -> Path:
    soundfile.write(file, samples, meetings.RATE)
    return file


def _transcribe(client: Client, file: Path, **options: bool) -> Run:
    processes = psutil.Process().children(recursive=True)
    sizes = []
    finished = threading.Event()

    def measure() -> None:
        sizes.append(sum(process.memory_info().rss for process in processes))

    def watch() -> None:
        while not finished.wait(0.2):
            measure()

    measure()
    threading.Thread(target=watch, daemon=True).start()
    started = time.monotonic()
    transcript = client.transcribe(file, timestamps="word", **options).result()
    finished.set()
    return Run(transcript, time.monotonic() - started, max(sizes) - sizes[0])


def _score(meeting: meetings.Meeting, run: Run) -> None:
    segments = run.transcript.segments
    truth = meeting.sentences
    misses = np.array([min(abs(segment.start - said.start) for segment in segments) for said in truth])
    words = [word for segment in segments for word in segment.words]
    in_pauses = [
        word
        for word in words
        if not any(said.start - NEAR < word.end and word.start < said.end + NEAR for said in truth)
    ]
    print(f"{run.transcript.duration:.0f} s, {len(truth)} sentences, {len(meeting.text.split())} words")
    print(f"omnitriton: {run.seconds:.1f} s, word error rate {_errors(meeting.text, run.transcript.text):.2%}")
    print(f"  {len(segments)} segments, and {len(in_pauses)} words in pauses")
    print(f"  {(misses <= NEAR).mean():.1%} of sentence starts are within {NEAR} s; the worst is {misses.max():.2f} s")


def _scale(meeting: meetings.Meeting, repeats: int, runs: dict[Path, Run]) -> None:
    for file, run in runs.items():
        sizes = f"a file of {file.stat().st_size / MB:.0f} MB, and the server grew by {run.growth / MB:.0f} MB"
        print(f"{run.transcript.duration / 60:.1f} minutes in {run.seconds:.1f} s: {sizes}")
    errors = _errors(" ".join([meeting.text] * repeats), run.transcript.text)
    print(f"  the long one's word error rate is {errors:.2%}")


def _errors(said: str, written: str) -> float:
    return jiwer.wer(plain(said), plain(written))


if __name__ == "__main__":
    typer.run(main)
