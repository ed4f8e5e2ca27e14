"""Clocks, and timestamps as the package stores them: whole microseconds since 1970, UTC."""

import re
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from time import time_ns

from langchain_hivemem.core.arguments import duration
from langchain_hivemem.errors import ArgumentError

Since = timedelta | datetime | date | str

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Windows has no local time before 1970 or after 3000. Such a time gets the offset of this one.
_SUPPORTED_TIME = datetime(1971, 1, 1, tzinfo=UTC)
# Before Python 3.13, the system time on Windows advances only 64 times a second.
_TICK_MICROSECONDS = 16_000
_MICROSECOND = timedelta(microseconds=1)
_SPAN = re.compile(
    r"(\d{1,6}(?:\.\d+)?) *(s|sec|second|m|min|minute|h|hr|hour|d|day|w|week|y|year)s?(?<!\dms)",
    re.IGNORECASE,
)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800, "y": 31_536_000}

_last_now = 0


def machine_now() -> int:
    """Return the system time. Leases and erasures use it, because a `clock` may be frozen.

    Calls within one tick of the system's clock get increasing times, so records keep their order.
    """
    global _last_now
    now, last = time_ns() // 1000, _last_now
    _last_now = now = last + 1 if 0 <= last - now < _TICK_MICROSECONDS else now
    return now


class Clock:
    """A user's `clock` argument, or the machine's clock in its local zone."""

    def __init__(self, source: Callable[[], datetime] | None = None) -> None:
        if source is not None and not callable(source):
            raise ArgumentError(
                f"clock must be a callable that returns an aware datetime, not {source!r}"
            )
        self._source = source

    def default_to(self, source: Callable[[], datetime]) -> None:
        """Use `source`, unless this clock was given one of its own."""
        self._source = self._source or source

    def now(self) -> int:
        return machine_now() if self._source is None else self.stamp(self._read())

    def stamp(self, moment: datetime) -> int:
        """Convert a datetime to a timestamp. A naive datetime is in the clock's time zone."""
        if moment.tzinfo is None:
            try:
                moment = moment.replace(tzinfo=self._zone()).astimezone(UTC)
            except OSError:
                moment = moment.replace(tzinfo=_SUPPORTED_TIME.astimezone().tzinfo)
        return (moment - _EPOCH) // _MICROSECOND

    def moment(self, stamp: int) -> datetime:
        """Convert a timestamp to an aware datetime in the clock's time zone."""
        moment = _EPOCH + stamp * _MICROSECOND
        try:
            return moment.astimezone(self._zone())
        except OSError:
            return moment.astimezone(_SUPPORTED_TIME.astimezone().tzinfo)

    def period_start(self, days: int) -> int:
        """Return the timestamp of midnight at the start of the day `days` days ago."""
        today = self._read().date()
        first = today - timedelta(days=min(days, (today - date(1971, 1, 1)).days))
        return self.stamp(datetime.combine(first, time.min))

    def since(self, value: Since) -> int:
        """Convert a `since` argument to a timestamp. It is a duration ago, a date or a time."""
        if isinstance(value, str):
            span = parse_span(value)
            try:
                value = datetime.fromisoformat(value.strip()) if span is None else span
            except ValueError:
                raise ArgumentError(
                    f"since is {value!r}; write a span such as 30d, 12h or 2w, "
                    "or a date such as 2026-01-31"
                ) from None
        if isinstance(value, datetime):
            return self.stamp(value)
        if isinstance(value, date):
            return self.stamp(datetime.combine(value, time.min))
        return self.now() - duration(value, "since")

    def _read(self) -> datetime:
        if self._source is None:
            return datetime.now(UTC).astimezone()
        moment = self._source()
        if not isinstance(moment, datetime) or moment.tzinfo is None:
            raise ArgumentError(
                f"clock returned {moment!r}; it must return an aware datetime, "
                "such as datetime.now(timezone.utc)"
            )
        return moment

    def _zone(self) -> tzinfo | None:
        # None means the local zone with daylight saving. `astimezone()` has only today's offset.
        return self._read().tzinfo if self._source else None


def parse_span(text: str) -> timedelta | None:
    """Parse a duration such as `30d`, `12h` or `2 weeks`. Return None for any other text."""
    if not (match := _SPAN.fullmatch(text.strip())):
        return None
    return timedelta(seconds=float(match[1]) * _SECONDS[match[2][0].lower()])
