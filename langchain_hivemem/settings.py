"""Settings: the environment wins over `~/.hivemem/config.toml`, which wins over the defaults."""

import os
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from langchain_hivemem.errors import ArgumentError, StorageError
from langchain_hivemem.utils.text import decode


@dataclass(frozen=True)
class Key:
    default: str | None = None
    choices: tuple[str, ...] = ()
    secret: bool = False


@dataclass(frozen=True)
class Setting:
    key: str
    value: str | None
    source: str


KEYS = {
    "location": Key("~/.hivemem"),
    "project": Key(),
    "chroma": Key(),
    "tokenizer": Key("tiktoken", choices=("tiktoken", "estimate")),
    "embedding.provider": Key("local", choices=("local", "openai", "gemini", "none")),
    "embedding.model": Key(),
    "openai.api_key": Key(secret=True),
    "gemini.api_key": Key(secret=True),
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
        return _checked(key, value, f"${variable}")
    path = config_file()
    if stored := _values(_read(path), path).get(key):
        return _checked(key, stored, str(path))
    return Setting(key, KEYS[key].default, "default")


def is_secret(key: str) -> bool:
    """Say whether a setting's value must never be printed."""
    path = config_file()
    return KEYS[key].secret or key in _values(_read(path), path).get("secrets", ())


def save(key: str, value: str, *, secret: bool = False) -> None:
    """Write a setting to the config file, which only its owner can read. "" unsets it."""
    if key not in KEYS:
        raise ArgumentError(f"{key!r} is not a setting; the settings are {', '.join(KEYS)}")
    if value:
        _checked(key, value, "the command")
    path = config_file()
    document = _parse(_read(path), path)
    section, _, name = key.rpartition(".")
    if section:
        document.pop(key, None)  # The same setting, written as one quoted key.
    (document.setdefault(section, {}) if section else document)[name] = value
    secrets = [other for other in document.pop("secrets", ()) if other != key] + [key] * secret
    if secrets:
        document["secrets"] = secrets
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(tomlkit.dumps(document).encode())
        Path(draft.name).replace(path)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error


def _checked(key: str, value: object, source: str) -> Setting:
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
        raise ArgumentError(f"{path} is not valid TOML: {error}") from None


@lru_cache(maxsize=4)
def _values(content: bytes, path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in _parse(content, path).unwrap().items() if content else ():
        if isinstance(value, dict):
            values.update({f"{name}.{inner}": item for inner, item in value.items()})
        else:
            values[name] = value
    return values
