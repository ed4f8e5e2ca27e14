"""`hivemem config`: showing and changing the settings."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from langchain_hivemem import settings
from langchain_hivemem.cli import output
from langchain_hivemem.database.cipher import EncryptionKey
from langchain_hivemem.database.database import resolve_location
from langchain_hivemem.search.chroma import resolve_address
from langchain_hivemem.utils.text import redact

commands = typer.Typer(help="Show or change the settings.", no_args_is_help=True)


@commands.command("set")
def set_setting(
    key: Annotated[str, typer.Argument(help=f"One of: {', '.join(settings.KEYS)}.")],
    value: Annotated[str | None, typer.Argument(help='The value; "" unsets it.')] = None,
    secret: Annotated[
        bool, typer.Option("--secret", help="Never print it. Without VALUE, prompt for it.")
    ] = False,
) -> None:
    """Save a setting in ~/.hivemem/config.toml, which only you can read."""
    if value is None:
        if not (secret or key == "encryption_key"):
            raise typer.BadParameter("pass a VALUE, or --secret to be prompted for it")
        value = typer.prompt(key, hide_input=True, err=True)
    if key == "location" and value and isinstance(folder := resolve_location(value), Path):
        value = str(folder)  # A relative path would depend on the working directory.
    if key == "chroma" and value:
        resolve_address(value)  # This raises if the address is invalid.
    if key == "encryption_key" and value:
        EncryptionKey.parse(value)
    settings.save(key, value, secret=secret)
    current = _redacted(settings.look_up(key))
    if current.source.startswith("$"):
        output.say(f"Saved {key}, but {current.source} is set and overrides it.")
    else:
        output.say(f"{key} = {current.value}" if value else f"{key} is unset.")


@commands.command()
def show(as_json: output.JsonOption = False) -> None:
    """List the settings, and where each value comes from."""
    current = [_redacted(settings.look_up(key)) for key in settings.KEYS]
    output.show_listing(current, asdict, as_json=as_json, empty="")


def _redacted(setting: settings.Setting) -> settings.Setting:
    if setting.value is None:
        return setting
    is_secret = settings.is_secret(setting.key)
    return replace(setting, value="***" if is_secret else redact(setting.value))
