"""The package's exception classes."""

from contextlib import suppress


class HiveMemError(Exception):
    """The base class of every error that this package raises deliberately.

    An error caused by a bad argument is also a `ValueError`, and an error that denies a user access
    is also a `PermissionError`.
    """


class ArgumentError(HiveMemError, ValueError):
    """An argument, a setting or an input is invalid."""


class StorageError(HiveMemError):
    """A location cannot be opened, read or written."""


class AccessError(HiveMemError, PermissionError):
    """A run requested data that its user does not own, or has no user where one is required."""


class EncryptionKeyError(HiveMemError):
    """A location needs a key or another key, or is not encrypted.

    This is not a `StorageError`, so that nothing takes it for damage and skips or rebuilds data.
    """


class UnsupportedVersion(HiveMemError):
    """A library has changed a private detail that `compat` relies on. This names its version."""

    def __init__(self, problem: str, *packages: str) -> None:
        super().__init__(problem, *packages)

    def __str__(self) -> str:
        problem, *packages = self.args
        return (
            f"{_name_and_version('langchain-hivemem')} cannot work with "
            f"{' and '.join(map(_name_and_version, packages))}: {problem}; "
            f"upgrade langchain-hivemem, or install an earlier {packages[0]}"
        )


def _name_and_version(package: str) -> str:
    from importlib.metadata import PackageNotFoundError, version

    with suppress(PackageNotFoundError):
        return f"{package} {version(package)}"
    return package
