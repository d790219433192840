"""The commands, the example programs and perf_analyzer, against the cascade."""

import json
import subprocess
import sys

import av
import pytest
import soundfile

from omnitriton.bench.load import Timing
from tests.support.servers import OMNITRITON, ROOT, system_prompt_tokens


def test_say_then_chat_with_that_recording(cascade, tmp_path):
    question = tmp_path / "my question.mp3"
    answer = tmp_path / "answer.wav"
    assert cascade.command("say", "What is the capital of Italy?", "-o", question, "--seed", 1).returncode == 0
    assert "Rome" in cascade.command("chat", "--audio", question, "-o", answer, "--max-tokens", 30).stdout
    assert soundfile.info(answer).duration > 1


def test_chat_at_the_terminal_remembers_earlier_turns(cascade):
    typed = "Hello, my name is Zebedee.\nWhat is my name?\n"
    assert "Zebedee" in cascade.command("chat", "--max-tokens", 20, input=typed).stdout.strip().splitlines()[-1]


def test_a_refusal_is_one_line_and_leaves_the_old_file(cascade, tmp_path):
    (old := tmp_path / "old.wav").write_text("precious")
    result = cascade.command("say", "hi", "--voice", "[bold]", "-o", old)
    assert result.stderr == "omnitriton: voice: there is no voice '[bold]'; choose from ljspeech\n"
    assert (result.returncode, old.read_text()) == (1, "precious")


def test_health_follows_the_server(cascade):
    assert json.loads(cascade.command("health").stdout)["family"] == "cascade"
    absent = subprocess.run(
        [OMNITRITON, "health", "--url", f"127.0.0.1:{cascade.port + 3}"], capture_output=True, text=True
    )
    assert (absent.returncode, "is not available" in absent.stderr) == (1, True)


def test_bench_reports_a_row_for_each_load(omni):
    system = system_prompt_tokens(omni)
    lengths = ["--words", 12, "--tokens", 5, "--frames", 7]
    rows = json.loads(
        omni.command("bench", "--streams", 1, "--streams", 33, "--requests", 2, *lengths, "--json").stdout
    )
    assert [(row["requests"], row["failed"], row["input_tokens"], row["output_tokens"]) for row in rows] == [
        (2, 0, 20 + system, 5),
        (66, 0, 20 + system, 5),
    ]
    assert rows[0]["rtf"] == pytest.approx(rows[0]["seconds"] / ((7 * 1920 - 555) / 24_000))


@pytest.mark.parametrize(("second_chunk", "gap"), [(1.39, False), (1.41, True)])
def test_a_gap_is_a_chunk_that_comes_after_the_player_ran_dry(second_chunk, gap):
    timing = Timing(0)
    timing.hear(1.0, 0.4), timing.hear(second_chunk, 0.4)
    assert (timing.gap, timing.first_audio, timing.half_second) == (gap, 1.0, second_chunk)


@pytest.mark.parametrize(
    ("program", "arguments", "printed", "saved"),
    [
        ("grpc_stream.py", ["What is the capital of Spain?"], "Madrid", "reply.wav"),
        ("http_unary.py", ["Good morning, everyone."], "morning", "speech.wav"),
        ("sdk_async.py", [], "Tokyo", "Japan.wav"),
        ("openai_speech.py", ["Good morning, everyone."], "morning", "speech.mp3"),
    ],
)
def test_examples(cascade, cascade_api, tmp_path, program, arguments, printed, saved):
    address = {"http_unary.py": cascade.http, "openai_speech.py": f"127.0.0.1:{cascade_api.port}"}.get(
        program, cascade.url
    )
    line = [sys.executable, ROOT / "client" / program, *arguments, address]
    assert printed in subprocess.run(line, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert soundfile.info(tmp_path / saved).duration > 0.5


def test_perf_analyzer_completes_against_chat_and_speech(cascade):
    result = subprocess.run(["make", "perf", f"URL={cascade.url}"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("Request count: 16") == 2, result.stdout
    cascade.wait_until_idle()


def test_the_sdk_the_commands_and_the_gateway_import_no_torch():
    imports = "import sys, omnitriton.cli, omnitriton.launch.serve, omnitriton.backends.fronts.parsing"
    subprocess.run([sys.executable, "-c", f"{imports}; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    ("encoding", "suffix"), [("utf-8-sig", "mp3"), ("utf-16", "flac"), ("cp1252", "ogg"), ("utf-8", "opus")]
)
def test_say_reads_a_file_as_people_save_it_into_one_clean_recording(cascade, tmp_path, encoding, suffix):
    text = (
        "\u201cIt\u2019s late,\u201d she said, and we left the caf\xe9\r\nby the side door \u2014 without a word.\r\n"
    )
    (book := tmp_path / "book.txt").write_bytes(text.encode(encoding))
    result = cascade.command("say", "--file", book, "-o", output := tmp_path / f"book.{suffix}", "--seed", 1)
    assert "100%" in result.stderr
    assert len(soundfile.read(output)[0]) == len(cascade.client.speak(text, seed=1).result().audio)
    assert set(tmp_path.iterdir()) == {book, output}


def test_say_reads_standard_input_into_an_audiobook_with_its_chapters(cascade, tmp_path):
    chapters = {"Café": "# Café\n\nIt opened.\n", "CHAPTER II": "CHAPTER II\n\nIt shut."}
    result = cascade.command("say", "-o", book := tmp_path / "a.m4b", "--seed", 1, input="\n".join(chapters.values()))
    assert result.returncode == 0, result.stderr
    first, second = (len(cascade.client.speak(text, seed=1).result().audio) / 24_000 for text in chapters.values())
    with av.open(book) as container:
        found = {each["metadata"]["title"]: float(each["start"] * each["time_base"]) for each in container.chapters()}
        seconds = sum(frame.samples for frame in container.decode(audio=0)) / 24_000
    assert found == {"Café": 0, "CHAPTER II": pytest.approx(first + 1.5, abs=0.01)}
    assert seconds == pytest.approx(first + second + 3, abs=0.1)
    assert "standard input is empty" in cascade.command("say", "-o", book, input="\n").stderr
