"""How long work reports to a progress bar."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Takes what is being done, how much of it is done, and how much there is."""


def unreported(task: str, done: int, total: int) -> None:
    pass
