"""Finding the day, week, month or year that a query names: in English, or as an ISO date.

What a query says beside its subject: when, and who.
"""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from typing import Literal

from langchain_hivemem.core.clock import Clock, Since
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.search import keywords

Days = tuple[date, date]
"""The first day, and the day after the last."""

_MONTHS = [
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
]
_WEEKDAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_COUNTS = {"a": 1, "an": 1, "a couple of": 2, "a few": 3} | {
    word: count
    for count, word in enumerate(
        re.findall(r"\w+", "one two three four five six seven eight nine ten eleven twelve"), 1
    )
}
_UNIT_DAYS = {"day": 1, "week": 7, "month": 31, "year": 366}

_MONTH = rf"(?P<month>{'|'.join([*_MONTHS, 'sept', *(name[:3] for name in _MONTHS)])})\b\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?\b"
_YEAR = r"(?P<year>(?:19|20)\d\d)"
_COUNT = rf"(?P<count>\d{{1,3}}|{'|'.join(_COUNTS)})"
_UNIT = r"(?P<unit>day|week|month|year)"
_WHICH = r"(?P<which>last|previous|this)"


@dataclass(frozen=True)
class Period:
    days: Days
    span: tuple[int, int]
    """Where the query names it."""
    is_relative: bool


def period_in(query: str, today: date) -> Period | None:
    """Return the most exact period that a query names. One with no year is the latest such."""
    for pattern, read in _FORMS:
        for found in pattern.finditer(query):
            parts = {name: part.lower() for name, part in found.groupdict().items() if part}
            with suppress(ValueError, OverflowError):  # Such as 31 February.
                return Period(read(parts, today), found.span(), read is not _on_calendar)
    return None


def bound(value: Since, name: Literal["since", "until"], clock: Clock) -> int:
    """Return the first time of a `since`, or the first past an `until`. A day is included whole."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = date.fromisoformat(value.strip())
    if isinstance(value, date) and not isinstance(value, datetime):
        # A model writes "no limit" as the first or the last date, which a zone cannot shift.
        day = min(max(value, date(1970, 1, 2)), date(3000, 1, 1))
        value = datetime.combine(day, time.min if name == "since" else time.max)
    try:
        return clock.since(value) + (name == "until")
    except ArgumentError as error:
        raise ArgumentError(str(error).replace("since", name, 1)) from None
    except (OverflowError, ValueError):
        raise ArgumentError(f"{name} is {value}, which is out of range; leave it out") from None


def _on_calendar(parts: dict[str, str], today: date) -> Days:
    name = parts.get("month", "1")
    month = int(name) if name.isdigit() else [each[:3] for each in _MONTHS].index(name[:3]) + 1
    day = int(parts.get("day", 1))
    is_ahead = (month, day) > (today.month, today.day)
    is_ahead |= parts.get("which") == "last" and month == today.month
    first = date(int(parts.get("year", today.year - is_ahead)), month, day)
    return _around(first, "day" if "day" in parts else "month" if "month" in parts else "year")


def _around(day: date, unit: str, back: int = 0) -> Days:
    """Return the calendar's day, week, month or year of `day`, or one some `back` from it."""
    if unit == "year":
        return date(day.year - back, 1, 1), date(day.year - back + 1, 1, 1)
    if unit == "month":
        month = day.year * 12 + day.month - 1 - back
        first, after = (date(each // 12, each % 12 + 1, 1) for each in (month, month + 1))
        return first, after
    length = _UNIT_DAYS[unit]
    first = day - timedelta(back * length + (day.weekday() if unit == "week" else 0))
    return first, first + timedelta(length)


def _count(parts: dict[str, str]) -> int:
    count = parts.get("count", "1")
    return _COUNTS.get(count) or int(count)


def _ago(parts: dict[str, str], today: date) -> Days:
    if parts["unit"] == "week":
        middle = today - timedelta(weeks=_count(parts))
        return middle - timedelta(3), middle + timedelta(4)
    return _around(today, parts["unit"], _count(parts))


def _up_to_now(parts: dict[str, str], today: date) -> Days:
    return today - timedelta(_count(parts) * _UNIT_DAYS[parts["unit"]]), today + timedelta(1)


def _last_or_this(parts: dict[str, str], today: date) -> Days:
    return _around(today, parts["unit"], parts["which"] != "this")


def _weekday(parts: dict[str, str], today: date) -> Days:
    back = (today.weekday() - _WEEKDAYS.index(parts["weekday"])) % 7
    return _around(today, "day", back or 7)


def _weekend(parts: dict[str, str], today: date) -> Days:
    monday, _ = _around(today, "week")
    return monday - timedelta(2), monday


def _days_back(days: int) -> Callable[[dict[str, str], date], Days]:
    return lambda _, today: _around(today, "day", days)


_FORMS = [
    (re.compile(rf"\b{pattern}(?!\w)", re.IGNORECASE), read)
    for pattern, read in [
        (rf"{_YEAR}[-/](?P<month>\d\d?)[-/](?P<day>\d\d?)", _on_calendar),
        (rf"{_DAY} ?(?:of )?{_MONTH}(?:,? ?{_YEAR})?", _on_calendar),
        (rf"{_MONTH} (?:the )?{_DAY}(?:,? ?{_YEAR})?", _on_calendar),
        (rf"{_MONTH},? (?:of )?{_YEAR}", _on_calendar),
        (rf"{_YEAR}-(?P<month>\d\d)(?!-)", _on_calendar),
        (r"(?:the )?day before yesterday", _days_back(2)),
        (r"(?:yesterday|last night)", _days_back(1)),
        (rf"{_COUNT} {_UNIT}s? (?:ago|back)", _ago),
        (rf"(?:(?:last|past) {_COUNT}) {_UNIT}s", _up_to_now),
        (rf"(?:(?:in|over|during|within) the last|past) {_UNIT}", _up_to_now),
        (rf"(?:last|on) (?P<weekday>{'|'.join(_WEEKDAYS)})", _weekday),
        (r"(?:last|(?:at|on|over) the) weekend", _weekend),
        # Without a word before it, "may" or "march" is a verb, and "June" a name.
        (rf"(?:in|during|from|of|early|late|mid|{_WHICH})[ -]{_MONTH}", _on_calendar),
        (rf"(?<!the ){_WHICH} {_UNIT}", _last_or_this),
        (r"(?:today|this (?:morning|afternoon|evening))", _days_back(0)),
        (rf"(?:in|during|from|of|year|spring|summer|autumn|fall|winter) {_YEAR}", _on_calendar),
    ]
]


ALWAYS = (-(2**62), 2**62)

_MAX_CHARACTERS = 10_000
_TELLING = r"says?|said|tell|told|mention(?:ed)?|talk(?:ed|ing)?|discuss(?:ed)?|remember|remind"
_SPEECH = rf"(?:{_TELLING}|(?:ask|recommend|suggest|chat)\w*|advised?|wr[io]te|happened|spoke)"
_ASKS_WHEN = re.compile(r"\b(?:when|how long|(?:what|which) (?:year|month|day|date))\b", re.I)
_MODEL_SAID = re.compile(rf"\b(?:did you|you(?:'ve| had| have)? {_SPEECH}|your)\b", re.I)
_PERSON_SAID = re.compile(r"\b(?:i|my|the user)\b", re.IGNORECASE)
_RECALLING = re.compile(rf"\b{_SPEECH}\b", re.IGNORECASE)
_NO_SUBJECT = re.compile(
    rf"\b(?:{_SPEECH}|hi|hello|hey|thanks?|ok(?:ay)?|yes|sure|please|great|bye)\b", re.IGNORECASE
)
_FRAME = re.compile(rf"\b(?:{_TELLING})\b", re.IGNORECASE)


@dataclass(frozen=True)
class Question:
    text: str
    words: str
    """The text without "tell" and the like, and without a date such as "last month", which meant
    another month when it was said."""
    has_subject: bool
    since: int
    until: int
    period: tuple[int, int] | None
    """The time that the text names. Unlike `since` and `until`, it leaves nothing out."""
    is_relative: bool
    speaker: str | None = None

    @classmethod
    def of(cls, query: str, clock: Clock, since: int | None, until: int | None) -> "Question":
        text = undated = query[:_MAX_CHARACTERS]
        times, is_relative = None, False
        if period := period_in(text, clock.moment(clock.now()).date()):
            start, stop = (clock.stamp(datetime.combine(day, time.min)) for day in period.days)
            times, is_relative = (start, stop), period.is_relative
            undated = f"{text[: period.span[0]]} {text[period.span[1] :]}"
        if has_subject := _has_subject(undated):
            words = _FRAME.sub("", undated if is_relative else text)
        else:  # All that it has are the words to look for, unless it asks what was said then.
            words = "" if period and _RECALLING.search(text) else text
        since, until = ALWAYS[0] if since is None else since, ALWAYS[1] if until is None else until
        return cls(text, words, has_subject, since, until, times, is_relative)

    @property
    def asks_what_was_said(self) -> bool:
        return bool(_RECALLING.search(self.text))

    @property
    def asks_when(self) -> bool:
        return bool(_ASKS_WHEN.search(self.text))

    def with_speaker(self, speakers: Collection[str]) -> "Question":
        """Return the question with the speaker that it names first, and with no speaker's name.

        A name is in each of its speaker's messages, so it would blur what the question is about.
        """
        asked, mentions = self.text.lower(), []
        for name in speakers:
            # An agent's name can be a plain word, such as "support".
            if name.isalpha() and name.islower() and not self.asks_what_was_said:
                continue
            for form in {name.strip(), name.partition(" ")[0]}:
                if form and form.lower() in asked:
                    pattern = re.compile(rf"(?<!\w){re.escape(form)}(?:['’]s)?(?!\w) ?", re.I)
                    if found := pattern.search(self.text):
                        mentions.append((found.start(), -len(form), name, pattern))
        mentions.sort(key=lambda mention: mention[:3])
        text, words = self.text, self.words
        for *_, pattern in mentions:
            text, words = pattern.sub("", text), pattern.sub("", words)
        if not mentions or not _has_subject(words):
            return replace(self, speaker=mentions[0][2] if mentions else None)
        return replace(self, text=text, words=words, speaker=mentions[0][2])

    @property
    def wants_person(self) -> bool | None:
        """True for "what did I say", False for "what did you say", and None if it is open."""
        if _MODEL_SAID.search(self.text):
            return False
        return True if _PERSON_SAID.search(self.text) else None


def _has_subject(text: str) -> bool:
    """Say whether a text has more than stop words, greetings and words such as "tell"."""
    # Stop words are terms only where they stand alone, so a number is put beside them.
    return len(keywords.query_terms(f"{_NO_SUBJECT.sub('', text)} {2**64}")) > 1
