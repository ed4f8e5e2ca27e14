"""The error of reading or querying a table."""

from langchain_hivemem.errors import ArgumentError


class TableError(ArgumentError):
    """Content cannot be read, or a query on it failed. The message may quote content."""

    def __init__(self, message: str, *, discreet: str = "it cannot be read as a table") -> None:
        super().__init__(message)
        self.discreet = discreet
        """What can be said without quoting any content."""


def refusal(message: str) -> TableError:
    """Return an error that quotes no content, and so can be shown for a sealed table."""
    return TableError(message, discreet=message)


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "…")
