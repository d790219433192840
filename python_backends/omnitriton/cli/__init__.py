"""The `omnitriton` command."""

import sys

import typer

from omnitriton.cli import operating, talking, voices
from omnitriton.client import OmnitritonError
from omnitriton.errors import SetupError

app = typer.Typer(
    help="Models that hear, see and speak, on Triton Inference Server.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (operating.serve, operating.build, talking.chat, talking.say, operating.health, operating.bench):
    app.command()(command)
app.add_typer(voices.app, name="voices")


def main() -> None:
    try:
        app()
    except (SetupError, OmnitritonError, OSError) as error:
        sys.exit(f"omnitriton: {error}")
