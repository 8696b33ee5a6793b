"""`shardplan init`."""

from pathlib import Path
from typing import Annotated

import typer

from shardplan.cli import job_options as options
from shardplan.cli.console import out
from shardplan.errors import InputError

_DEFAULT = Path("shardplan.toml")


def command(
    file: Annotated[Path | None, typer.Argument(help=f"By default {_DEFAULT}.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The same.")] = None,
    model: options.Model = None,
    cluster: options.Cluster = None,
    batch: options.Batch = None,
    seq_len: options.SeqLen = None,
    lora: options.Lora = None,
    tokens: options.Tokens = None,
    masking: options.Masking = None,
    target: options.Target = None,
    overrides: options.Overrides = None,
) -> None:
    """Write the flags of `plan` as a commented config."""
    from shardplan.config import load_config
    from shardplan.config.shorthand import Shorthand, check_enough
    from shardplan.config.template import commented_config
    from shardplan.files import write_atomically

    path = output or file or _DEFAULT
    if path.exists():
        raise InputError(f"{path} exists. Name another file, or delete it.")
    flags = Shorthand(model, cluster, batch, seq_len, lora, tokens, masking, target)
    settings = flags.overrides(None, overrides or [])
    check_enough(None, settings)
    write_atomically(path, commented_config(load_config(None, settings, path.parent)))
    out.print(f"Wrote {path}. Plan it with: shardplan plan {path} -o plan.json", soft_wrap=True)
