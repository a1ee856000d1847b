"""The subcommands as one application, and its handling of errors and signals."""

import signal
import sys
from types import FrameType
from typing import Annotated

import typer

from hvdgluon.cli.bench import bench
from hvdgluon.cli.check import check
from hvdgluon.cli.compare import compare
from hvdgluon.cli.doctor import doctor
from hvdgluon.cli.plan import plan
from hvdgluon.cli.run import COMMAND_TAKES_THE_REST, launch, run
from hvdgluon.cli.serve import serve
from hvdgluon.cli.setup import setup
from hvdgluon.errors import HvdgluonError, UsageError


def _new_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # brackets in help and in users' arguments are text
        context_settings={"help_option_names": ["-h", "--help"]},
    )


app = _new_app()
app.command(context_settings=COMMAND_TAKES_THE_REST)(run)
app.command(context_settings=COMMAND_TAKES_THE_REST)(check)
app.command(context_settings=COMMAND_TAKES_THE_REST)(compare)
app.command()(plan)
app.command()(bench)
app.command()(serve)
app.command()(doctor)
app.command()(setup)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"hvdgluon {version('hvdgluon')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Data-parallel training for MXNet Gluon, on Horovod or the kvstore."""


def execute(name: str) -> None:
    """`name` is "hvdgluon" or "launch.py"."""
    application = app
    if name == "launch.py":
        application = _new_app()
        application.command(context_settings=COMMAND_TAKES_THE_REST)(launch)
    signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        application(prog_name=name)
    except HvdgluonError as error:
        print(f"{name}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    """Unwind, so that a job has ended by the time the command returns."""
    sys.exit(128 + number)
