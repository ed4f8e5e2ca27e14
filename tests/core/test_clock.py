from datetime import UTC, date, datetime, timedelta

import pytest

from langchain_hivemem.core.clock import Clock


@pytest.mark.parametrize(
    ("since", "expected"),
    [
        (timedelta(hours=1), "2026-03-02 08:00"),
        ("2d", "2026-02-28 09:00"),
        (" 1 Week ", "2026-02-23 09:00"),
        ("90m", "2026-03-02 07:30"),
        ("0d", "2026-03-02 09:00"),
        (date(2026, 1, 5), "2026-01-05 00:00"),
        ("2026-01-05", "2026-01-05 00:00"),
        ("2026-01-05T12:00+02:00", "2026-01-05 10:00"),
        (datetime(2026, 1, 5, 12), "2026-01-05 12:00"),
    ],
)
def test_since_takes_a_span_a_day_or_a_time(clock, since, expected):
    moment = Clock(clock).moment(Clock(clock).since(since))
    assert moment == datetime.fromisoformat(expected).replace(tzinfo=UTC)


@pytest.mark.parametrize("since", ["soon", "30", "3 months", "500ms", "01/02/2026", 30, "-1d"])
def test_an_ambiguous_time_is_refused(clock, since):
    with pytest.raises(ValueError, match="since"):
        Clock(clock).since(since)


def test_a_clock_with_no_zone_is_refused():
    with pytest.raises(ValueError, match="aware datetime"):
        Clock(datetime.now).now()
