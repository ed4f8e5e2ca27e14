"""The `hivemem` command.

Each module defines a group of commands. They import the library inside their functions, so that a
command loads only what it uses and `--help` stays fast.
"""

import atexit
import gc
import logging
import warnings
from typing import Annotated

import typer

from langchain_hivemem.cli import config, demo, maintenance, mcp, notes, output, threads
from langchain_hivemem.errors import ArgumentError, HiveMemError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (demo, notes, threads, maintenance, mcp):
    app.add_typer(module.commands)
app.add_typer(config.commands, name="config")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        output.say(f"hivemem {version('langchain-hivemem')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Memory for LangChain and LangGraph agents."""


def run() -> None:
    """The entry point of the installed command, which has the process to itself."""
    # A command spends most of its time on imports. Garbage collection during them, and again at
    # exit, takes time and frees little.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    main()


def main() -> None:
    """Run the command, and print each warning and expected error as a single line."""
    logging.basicConfig(format="warning: %(message)s")
    warnings.showwarning = lambda message, *_, **__: output.remark(f"warning: {message}")
    try:
        app(prog_name="hivemem")
    except (HiveMemError, OSError) as error:
        output.remark(f"error: {error}")
        raise SystemExit(2 if isinstance(error, ArgumentError) else 1) from None
