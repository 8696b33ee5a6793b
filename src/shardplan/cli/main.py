"""The `shardplan` command: finds the subcommand, and turns each way of ending into a status."""

import atexit
import contextlib
import gc
import importlib
import io
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from shardplan.errors import ShardplanError

COMMANDS: dict[str, str] = {
    "plan": "shardplan.cli.plan",
    "init": "shardplan.cli.init",
    "emit": "shardplan.cli.emit",
    "apply": "shardplan.cli.apply",
    "verify": "shardplan.cli.verify",
    "calibrate": "shardplan.cli.calibrate",
    "diff": "shardplan.cli.diff",
    "check": "shardplan.cli.check",
    "explain": "shardplan.cli.explain",
    "size": "shardplan.cli.size",
    "export": "shardplan.cli.export",
}
"""Per subcommand, the module whose function `command` runs it. `--help` imports them all, so each
imports its heavy libraries inside that function."""

BUG_STATUS = 70
INTERRUPTED_STATUS = 130
BROKEN_PIPE_STATUS = 141


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
        if arguments[:1] in (["diff"], ["explain"]):
            _skip_garbage_collection()
            # Looking for them reads the metadata of every installed package.
            os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
        elif arguments[:1] in (["plan"], ["check"], ["size"]):
            _collect_garbage_rarely()
    _make_streams_forgiving()
    try:
        with _failures_as_statuses():
            wanted = [name for name in arguments[:1] if name in COMMANDS]
            group = typer.main.get_command(build_app(wanted or COMMANDS))
            try:
                group.main(arguments, prog_name="shardplan")
            finally:
                sys.stdout.flush()
    except SystemExit as end:
        return int(end.code or 0)
    return 0


def build_app(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        cls=_Group,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_top_level)
    for name in names:
        app.command(name)(importlib.import_module(COMMANDS[name]).command)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"shardplan {version('shardplan')}")
        raise typer.Exit


def _top_level(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Plan how to shard a PyTorch model over a cluster, then train it that way."""


class _Group(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        # Typer would end both of these with status 1, which here means a failed gate.
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise SystemExit(_leave_broken_pipe()) from None
        except EOFError:
            raise SystemExit(_report_bug()) from None


@contextlib.contextmanager
def _failures_as_statuses() -> Iterator[None]:
    try:
        yield
    except ShardplanError as error:
        from shardplan.cli.console import err

        err.print("error:", style="bold red", end=" ")
        err.print(str(error), soft_wrap=True)
        raise SystemExit(error.exit_status) from None
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED_STATUS) from None
    except BrokenPipeError:
        raise SystemExit(_leave_broken_pipe()) from None
    except Exception:
        raise SystemExit(_report_bug()) from None


def _report_bug() -> int:
    traceback.print_exc()
    print("This is a bug in shardplan. Please report it with the text above.", file=sys.stderr)
    return BUG_STATUS


def _leave_broken_pipe() -> int:
    # Python flushes stdout once more at exit, and would complain.
    with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
    return BROKEN_PIPE_STATUS


def _skip_garbage_collection() -> None:
    """A short command spends much of its time scanning its own imports, above all at exit."""
    gc.disable()
    atexit.register(gc.freeze)


def _collect_garbage_rarely() -> None:
    """Importing, tracing and searching make millions of objects that last, and few cycles.
    This looks for those only after about a gigabyte of growth."""
    gc.set_threshold(10_000_000, 2, 2)
    atexit.register(gc.freeze)


def _make_streams_forgiving() -> None:
    """Files and pipes get UTF-8; a terminal gets `?` for a character that it lacks."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")


if __name__ == "__main__":
    sys.exit(main())
