"""Settings come from the environment, then `~/.hivemem/config.toml`, then the defaults."""

import os
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import ParseError, TOMLKitError

from langchain_hivemem.errors import ArgumentError, StorageError
from langchain_hivemem.utils.files import retry_while_open
from langchain_hivemem.utils.text import decode


@dataclass(frozen=True)
class SettingSpec:
    """A setting's default, its allowed values, and whether it is always secret."""

    default: str | None = None
    choices: tuple[str, ...] = ()
    secret: bool = False


@dataclass(frozen=True)
class Setting:
    """A setting's current value, and where that value came from."""

    key: str
    value: str | None
    source: str


KEYS = {
    "location": SettingSpec("~/.hivemem"),
    "project": SettingSpec(),
    "encryption_key": SettingSpec(secret=True),
    "chroma": SettingSpec(),
    "tokenizer": SettingSpec("tiktoken", choices=("tiktoken", "estimate")),
    "embedding.provider": SettingSpec("local", choices=("local", "openai", "gemini", "none")),
    "embedding.model": SettingSpec(),
    "openai.api_key": SettingSpec(secret=True),
    "gemini.api_key": SettingSpec(secret=True),
}


def config_file() -> Path:
    return Path.home() / ".hivemem" / "config.toml"


def get(key: str) -> str | None:
    """Return the value of a setting."""
    return look_up(key).value


def look_up(key: str) -> Setting:
    """Return the value of a setting, and where it comes from."""
    variable = "HIVEMEM_" + key.replace(".", "_").upper()
    if value := os.environ.get(variable):
        return _validate(key, value, f"${variable}")
    path = config_file()
    if stored := _flatten(_read(path), path).get(key):
        return _validate(key, stored, str(path))
    return Setting(key, KEYS[key].default, "default")


def is_secret(key: str) -> bool:
    """Return whether a setting's value must never be printed."""
    path = config_file()
    return KEYS[key].secret or key in _flatten(_read(path), path).get("secrets", ())


def save(key: str, value: str, *, secret: bool = False) -> None:
    """Write a setting to the config file, which only its owner can read.

    An empty value unsets the setting.
    """
    if key not in KEYS:
        raise ArgumentError(f"{key!r} is not a setting; the settings are {', '.join(KEYS)}")
    if value:
        _validate(key, value, "the command")
    path = config_file()
    document = _parse(_read(path), path)
    section, _, name = key.rpartition(".")
    if section:
        document.pop(key, None)  # The file may also have this setting as one quoted key.
        document.setdefault(section, {})[name] = value
    else:
        document[name] = value
    secrets = [other for other in document.pop("secrets", ()) if other != key]
    if secret:
        secrets.append(key)
    if secrets:
        document["secrets"] = secrets
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.touch(0o600)
            draft.write_bytes(tomlkit.dumps(document).encode())
            retry_while_open(lambda: draft.replace(path))
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error


def _validate(key: str, value: object, source: str) -> Setting:
    if not isinstance(value, str):
        raise ArgumentError(f"{key} in {source} must be text; put its value in quotes")
    if (choices := KEYS[key].choices) and value not in choices:
        raise ArgumentError(f"{key} is {value!r} in {source}; use one of {', '.join(choices)}")
    return Setting(key, value, source)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error


def _parse(content: bytes, path: Path) -> tomlkit.TOMLDocument:
    if (decoded := decode(content)) is None:
        raise ArgumentError(f"{path} is not a text file; save it as UTF-8, or delete it")
    try:
        return tomlkit.parse(decoded.text)
    except TOMLKitError as error:
        # The parser's own message may quote a line that holds a secret.
        place = f" at line {error.line}" if isinstance(error, ParseError) else ""
        raise ArgumentError(
            f'{path} is not valid TOML{place}; write each setting once, as: name = "value"'
        ) from None


@lru_cache(maxsize=4)
def _flatten(content: bytes, path: Path) -> dict[str, Any]:
    """Parse the config file into a dict with dotted keys, such as "embedding.model"."""
    values: dict[str, Any] = {}
    for name, value in _parse(content, path).unwrap().items() if content else ():
        if isinstance(value, dict):
            values.update({f"{name}.{key}": item for key, item in value.items()})
        else:
            values[name] = value
    return values
