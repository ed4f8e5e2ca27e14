"""The package's exception classes."""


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
