"""Threads that wait their turn, in the order in which they came."""

from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic


class Ticket:
    """A place in a line."""

    def __init__(self) -> None:
        self.bell: SimpleQueue[None] = SimpleQueue()


class Line:
    """The first `width` tickets have their turn.

    An interrupt can leave a `Condition` or a `Semaphore` locked or miscounted. Here the only state
    is one list, each change to it is atomic, and `leave` can be repeated.
    """

    def __init__(self, width: int) -> None:
        self.width = width
        self.tickets: list[Ticket] = []

    def join(self, ticket: Ticket) -> None:
        self.tickets.append(ticket)

    def wait(self, ticket: Ticket, deadline: float | None = None) -> bool:
        """Wait for a ticket's turn, and say whether it came before the deadline."""
        while self.tickets.index(ticket) >= self.width:
            try:
                ticket.bell.get(timeout=deadline and max(deadline - monotonic(), 0))
            except Empty:
                return False
        return True

    def leave(self, ticket: Ticket) -> None:
        with suppress(ValueError):
            self.tickets.remove(ticket)
        for served in self.tickets[: self.width]:
            served.bell.put(None)
