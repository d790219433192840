"""The `omnitriton` command."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from omnitriton import __version__
from omnitriton.cli import benchmark, draw, server, speech, transcribe, voices
from omnitriton.client import OmnitritonError
from omnitriton.protocol.errors import SetupError

app = typer.Typer(
    help="Models that hear, see, speak and draw, on Triton Inference Server.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
PANELS: dict[str, list[Callable[..., None]]] = {
    "Run a server": [server.serve, server.gateway, server.build, server.plan, server.download, server.health],
    "Use one": [speech.chat, speech.say, transcribe.transcribe, draw.draw, benchmark.bench],
}
for panel, commands in PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
app.add_typer(voices.app, name="voices", rich_help_panel="Use one")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"omnitriton {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    try:
        app()
    except (SetupError, OmnitritonError, OSError) as error:
        sys.exit(f"omnitriton: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"omnitriton: {error.name} is missing: that needs omnitriton's `all` extra")
