"""Degrading when the embedding model or the index fails."""

import logging
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SLOW_SECONDS = 2
_MAX_PAUSE_SECONDS = 300


class Outage:
    """Warns once when attempts start to fail, and pauses them if failing takes long."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self._warned = False
        self._paused_until = 0.0

    def attempt(self, action: Callable[[], T]) -> T | None:
        """Return what `action` returns, or None if it fails or is paused."""
        start = monotonic()
        if start < self._paused_until:
            return None
        try:
            result = action()
        except Exception as error:
            if (spent := monotonic() - start) > _SLOW_SECONDS:
                self._paused_until = monotonic() + min(20 * spent, _MAX_PAUSE_SECONDS)
            if not self._warned:
                self._warned = True
                logger.warning("%s. %s", str(error).rstrip(".") or repr(error), self._consequence)
            return None
        self._warned = False
        return result
