from datetime import date, timedelta

import pytest

from langchain_hivemem.recall.question import find_period

WEDNESDAY = date(2026, 3, 18)


@pytest.mark.parametrize(
    ("query", "first", "days"),
    [
        ("on 2025-11-03", "2025-11-03", 1),
        ("the 3rd of May, 2023", "2023-05-03", 1),
        ("Oct. 9 2024", "2024-10-09", 1),
        ("on December 24th", "2025-12-24", 1),
        ("March 2", "2026-03-02", 1),
        ("SEPT 2024", "2024-09-01", 30),
        ("2024-02", "2024-02-01", 29),
        ("in March", "2026-03-01", 31),
        ("last March", "2025-03-01", 31),
        ("in May", "2025-05-01", 31),
        ("in 2024", "2024-01-01", 366),
        ("today", "2026-03-18", 1),
        ("yesterday's plan", "2026-03-17", 1),
        ("the day before yesterday", "2026-03-16", 1),
        ("3 days ago", "2026-03-15", 1),
        ("two weeks ago", "2026-03-01", 7),
        ("three months ago", "2025-12-01", 31),
        ("a year ago", "2025-01-01", 365),
        ("last week", "2026-03-09", 7),
        ("this week", "2026-03-16", 7),
        ("last month?", "2026-02-01", 28),
        ("last year", "2025-01-01", 365),
        ("in the last week", "2026-03-11", 8),
        ("the past 10 days", "2026-03-08", 11),
        ("on Monday", "2026-03-16", 1),
        ("last Wednesday", "2026-03-11", 1),
        ("last weekend", "2026-03-14", 2),
        ("the last week of August 2023", "2023-08-01", 31),
    ],
)
def test_a_period_in_a_query_is_recognized(query, first, days):
    start = date.fromisoformat(first)
    assert find_period(query, WEDNESDAY).days == (start, start + timedelta(days))


@pytest.mark.parametrize(
    "query", ["may I ask", "port 2024", "June said so", "31 February", "in marching order", ""]
)
def test_other_words_and_numbers_are_not_taken_for_a_period(query):
    assert find_period(query, WEDNESDAY) is None
