"""The errors that the package raises on purpose."""


class HiveMemError(Exception):
    """The base of every error that this package raises on purpose.

    One that a bad argument caused is also a `ValueError`, and one that refuses a user is also a
    `PermissionError`.
    """


class ArgumentError(HiveMemError, ValueError):
    """An argument, a setting or an input is wrong."""


class StorageError(HiveMemError):
    """A location cannot be opened, read or written."""


class AccessError(HiveMemError, PermissionError):
    """A run asked for what is not its user's, or has no user where one is required."""
