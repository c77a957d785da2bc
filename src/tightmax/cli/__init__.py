"""The command line.

The command NAME is the function NAME in the module `tightmax.cli.NAME`. Only the command that
was asked for is imported, and each imports the heavy parts of the library inside its function.
"""

import sys
import time
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

import tightmax
from tightmax.cli.terminal import exit_status, stop

COMMANDS = (
    "demo",
    "verify",
    "run",
    "certify",
    "radius",
    "explain",
    "explore",
    "supports",
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Without `arguments`, act as the whole process."""
    if arguments is not None:
        return _execute(list(arguments), time.monotonic())
    # So far the process has done nothing but compute, so its CPU time tells when it began.
    status = _execute(sys.argv[1:], time.monotonic() - min(time.process_time(), 0.3))
    # Unloading torch takes about half a second, and Python would retry output that has failed.
    if status or "torch" in sys.modules:
        stop(status)
    return status


def _execute(arguments: list[str], started: float) -> int:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_global_options)
    for name in arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS:
        module = import_module(f"tightmax.cli.{name}")
        settings = getattr(module, "CONTEXT_SETTINGS", None)
        app.command(name, context_settings=settings)(getattr(module, name))
    return exit_status(lambda: app(arguments, prog_name="tightmax", obj=started))


def _print_and_exit(text: str, asked: bool) -> None:
    if asked:
        print(text)
        raise typer.Exit


def _global_options(
    name: Annotated[
        bool,
        typer.Option(
            "--name",
            callback=lambda value: _print_and_exit("tightmax", value),
            help="Print the program's name.",
        ),
    ] = False,
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=lambda value: _print_and_exit(tightmax.__version__, value),
            help="Print its version.",
        ),
    ] = False,
) -> None:
    """Compute softmax, bound it, and prove properties of networks that contain it."""
