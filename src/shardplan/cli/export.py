"""`shardplan export`."""

from pathlib import Path
from typing import Annotated

import typer

from shardplan.cli.console import out


def command(
    checkpoint: Annotated[Path, typer.Argument(help="A folder that shardplan.save wrote.")],
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the model.")],
) -> None:
    """Write a sharded checkpoint as safetensors that the plain model loads."""
    from shardplan.checkpoint.export import export

    for folder in export(checkpoint, directory):
        out.print(f"Wrote {folder}", soft_wrap=True)
