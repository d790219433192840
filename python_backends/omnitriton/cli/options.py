"""What several commands share."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

Url = Annotated[str, Option(help="Triton's gRPC address.")]
Prefix = Annotated[str, Option(help="What comes before every model's name.", show_default=False)]
ApiKey = Annotated[str | None, Option(envvar="OMNITRITON_API_KEY", help="The gateway's key.")]
Voice = Annotated[str | None, Option(help="One of those that `omnitriton voices list` lists.")]
Seed = Annotated[int | None, Option(help="The same seed gives the same result.")]
MediaFile = Annotated[Path | None, Option(exists=True, dir_okay=False)]


def note(text: str) -> None:
    """For the person, apart from the result."""
    print(text, file=sys.stderr, flush=True)
