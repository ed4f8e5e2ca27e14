"""`hivemem config`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from langchain_hivemem import settings
from langchain_hivemem.cli import output
from langchain_hivemem.database.database import resolve_location
from langchain_hivemem.search.chroma import resolve_address
from langchain_hivemem.utils.text import redact

commands = typer.Typer(help="Show or change the settings.", no_args_is_help=True)


@commands.command("set")
def set_(
    key: Annotated[str, typer.Argument(help=f"One of: {', '.join(settings.KEYS)}.")],
    value: Annotated[str | None, typer.Argument(help='The value; "" unsets it.')] = None,
    secret: Annotated[
        bool, typer.Option("--secret", help="Never print the value. With no VALUE, ask for it.")
    ] = False,
) -> None:
    """Save a setting in ~/.hivemem/config.toml, which only you can read."""
    if value is None:
        if not secret:
            raise typer.BadParameter("give a VALUE, or --secret to be asked for it")
        value = typer.prompt(key, hide_input=True, err=True)
    if key == "location" and value and isinstance(folder := resolve_location(value), Path):
        value = str(folder)  # A relative folder would move with the working directory.
    if key == "chroma" and value:
        resolve_address(value)
    settings.save(key, value, secret=secret)
    current = _printable(settings.look_up(key))
    if current.source.startswith("$"):
        output.say(f"Saved {key}, but {current.source} is set and wins over it.")
    else:
        output.say(f"{key} = {current.value}" if value else f"{key} is unset.")


@commands.command()
def show(as_json: output.JsonOption = False) -> None:
    """List the settings, and where each value comes from."""
    current = [_printable(settings.look_up(key)) for key in settings.KEYS]
    output.show_listing(current, asdict, as_json=as_json, empty="")


def _printable(setting: settings.Setting) -> settings.Setting:
    if setting.value is None:
        return setting
    hidden = settings.is_secret(setting.key)
    return replace(setting, value="***" if hidden else redact(setting.value))
