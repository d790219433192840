"""The `omnitriton` command."""

import sys
from collections.abc import Callable

import typer

from omnitriton.cli import drawing, measuring, operating, talking, voices
from omnitriton.client import OmnitritonError
from omnitriton.errors import SetupError

app = typer.Typer(
    help="Models that hear, see, speak and draw, on Triton Inference Server.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
PANELS: dict[str, list[Callable[..., None]]] = {
    "Run a server": [operating.serve, operating.gateway, operating.build, operating.health],
    "Use one": [talking.chat, talking.say, drawing.draw, measuring.bench],
}
for panel, commands in PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
app.add_typer(voices.app, name="voices", rich_help_panel="Use one")


def main() -> None:
    try:
        app()
    except (SetupError, OmnitritonError, OSError) as error:
        sys.exit(f"omnitriton: {error}")
