"""`make demo`: starts the cascade, asks it a question out loud, shows the answer as it streams, and saves it."""

import sys
import tempfile
from pathlib import Path

from omnitriton.cli.speech import show
from omnitriton.client import Client
from omnitriton.families import registry
from omnitriton.launch import repository
from omnitriton.launch.server import free_port, run_model
from omnitriton.protocol.errors import SetupError

QUESTION = "What is the capital of France?"


def main() -> None:
    settings = repository.resolve()
    registry.load(settings).download()
    print(f"Starting Triton with {settings.model} ...", flush=True)
    with tempfile.TemporaryFile() as log, run_model(settings, "127.0.0.1", free_port(), log) as server:
        try:
            server.wait_until_ready()
        except SetupError:
            log.seek(0)
            sys.stderr.buffer.write(log.read())
            raise
        with Client(server.url) as client:
            client.speak(QUESTION, seed=1).result().save("question.wav")
            print(f"\nAsking question.wav: {client.transcribe('question.wav').result().text}\n", flush=True)
            show(client.chat(audio="question.wav"), Path("answer.wav"))


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(f"demo: {error}")
