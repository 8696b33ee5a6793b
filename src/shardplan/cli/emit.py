"""`shardplan emit`."""

from pathlib import Path
from typing import Annotated

import typer

from shardplan.cli.console import out
from shardplan.errors import InputError

_LAUNCH, _MARK = "launch.sh", "shardplan emit"


def command(
    plan: Annotated[Path, typer.Argument(help="A plan whose train.target is another trainer.")],
    folder: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where to write.")],
) -> None:
    """Write the settings and the launch command for the plan's trainer. No model code is run."""
    from shardplan.config.targets import TARGETS
    from shardplan.files import read_prose, write_atomically
    from shardplan.integrations.targets import files_for
    from shardplan.plan import read_plan

    loaded = read_plan(plan)
    files, launch = files_for(loaded, folder), folder / _LAUNCH
    is_ours = launch.is_file() and _MARK in read_prose(launch, 2**20)
    taken = [name for name in files if (folder / name).exists()]
    if taken and not is_ours:
        raise InputError(
            f"{folder} already has a {taken[0]} that `emit` did not write. Name another folder."
        )
    for name, text in files.items():
        write_atomically(folder / name, text)
    launch.chmod(launch.stat().st_mode | 0o111)
    version = TARGETS[loaded.config.train.target].version
    out.print(f"Wrote {', '.join(files)} in {folder}, for {version}.", soft_wrap=True)
    out.print(*(line[2:] for line in files[_LAUNCH].splitlines()[3:] if line[0] == "#"), sep="\n")
