"""`omnitriton voices`: a running server's voices."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from omnitriton.cli.options import Prefix, Url, note
from omnitriton.client import Client
from omnitriton.sdk.clients import DEFAULT_URL

app = typer.Typer(help="Add, list and remove cloned voices.", no_args_is_help=True)


@app.command("list")
def list_all(url: Url = DEFAULT_URL, prefix: Prefix = "") -> None:
    """Print each voice's name and kind."""
    with Client(url, prefix=prefix) as client:
        for voice in client.voices():
            print(f"{voice['name']}\t{voice['kind']}")


@app.command()
def add(
    name: str,
    clip: Annotated[Path, Argument(exists=True, dir_okay=False, help="1 to 30 seconds of one person speaking.")],
    ref_text: Annotated[str | None, Option(help="What the clip says. The talker then continues from it.")] = None,
    url: Url = DEFAULT_URL,
    prefix: Prefix = "",
) -> None:
    """Store a voice, in place of any of that name."""
    with Client(url, prefix=prefix) as client:
        client.add_voice(name, clip, ref_text)
    note(f"Added {name}.")


@app.command()
def remove(name: str, url: Url = DEFAULT_URL, prefix: Prefix = "") -> None:
    """Delete a cloned voice."""
    with Client(url, prefix=prefix) as client:
        client.remove_voice(name)
    note(f"Removed {name}.")
