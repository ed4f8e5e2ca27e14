"""Parsing a query: its keywords, whom it is about, and the period and the speaker that it names.

`Question.parse` is the entry point. Periods are recognized in English, and as numeric dates.
"""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from functools import cached_property
from typing import Literal, Self

from langchain_hivemem.core.clock import Clock, Since
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.recall.passages import QUESTION_MARKS
from langchain_hivemem.search import phrases
from langchain_hivemem.search.index import MAX_QUERY_CHARACTERS

DateRange = tuple[date, date]
"""The first day, and the day after the last."""
_Groups = dict[str, str]
"""The named groups of a date pattern that matched, in lower case."""

ALL_TIME = (-(2**62), 2**62)

_MONTHS = [
    "january", "february", "march", "april", "may", "june",
    "july", "august", "september", "october", "november", "december",
]  # fmt: skip
_SHORT_MONTHS = [name[:3] for name in _MONTHS]
_WEEKDAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_NUMBER_WORDS = {
    "a": 1, "an": 1, "a couple of": 2, "a few": 3,
    "one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6,
    "seven": 7, "eight": 8, "nine": 9, "ten": 10, "eleven": 11, "twelve": 12,
}  # fmt: skip
_DAYS_PER_UNIT = {"day": 1, "week": 7, "month": 31, "year": 366}

# The pieces of the patterns in `_PERIOD_PATTERNS`.
_MONTH = rf"(?P<month>{'|'.join([*_MONTHS, 'sept', *_SHORT_MONTHS])})\b\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?\b"
_YEAR = r"(?P<year>(?:19|20)\d\d)"
_COUNT = rf"(?P<count>\d{{1,3}}|{'|'.join(_NUMBER_WORDS)})"
_UNIT = r"(?P<unit>day|week|month|year)"
_WHICH = r"(?P<which>last|previous|this)"


@dataclass(frozen=True)
class Question:
    """A parsed query. Times are in microseconds, as `Clock` gives them."""

    text: str
    """The text to embed."""
    keyword_text: str
    """The text to search by keyword. It leaves out verbs such as "tell". It also leaves out a
    relative date such as "last month", which meant another month in an older message."""
    has_topic: bool
    """The query has more than a date, stop words, greetings and verbs such as "tell"."""
    since: int
    until: int
    period: tuple[int, int] | None
    """The period that the query names. Unlike `since` and `until`, it only affects scores."""
    period_is_relative: bool
    names_last_conversation: bool
    """The query has a phrase such as "last time"."""
    context: str = ""
    """The messages before the question, if it was asked in a conversation."""
    speaker: str | None = None

    @classmethod
    def parse(
        cls,
        query: str,
        clock: Clock,
        since: int | None = None,
        until: int | None = None,
        context: str = "",
    ) -> Self:
        """Parse a query. The speaker is added later, by `with_speaker`."""
        text = without_date = query[:MAX_QUERY_CHARACTERS]
        times, is_relative = None, False
        if period := find_period(text, clock.moment(clock.now()).date()):
            start, stop = (clock.stamp(datetime.combine(day, time.min)) for day in period.days)
            times, is_relative = (start, stop), period.is_relative
            date_start, date_stop = period.span
            without_date = f"{text[:date_start]} {text[date_stop:]}"
        without_date, last_mentions = phrases.LAST_CONVERSATION.subn(" ", without_date)
        if has_topic := phrases.has_topic(without_date):
            keyword_text = without_date if is_relative or last_mentions else text
            keyword_text = phrases.FRAMING_VERB.sub("", keyword_text)
        elif last_mentions or (period and phrases.SPEECH_VERB.search(text)):
            keyword_text = ""  # "What did we discuss yesterday?" is answered by the date alone.
        else:
            keyword_text = text
        return cls(
            text=text,
            keyword_text=keyword_text,
            has_topic=has_topic,
            since=ALL_TIME[0] if since is None else since,
            until=ALL_TIME[1] if until is None else until,
            period=times,
            period_is_relative=is_relative,
            names_last_conversation=bool(last_mentions),
            context=context,
        )

    @property
    def asks_about_conversation(self) -> bool:
        """Whether the query has a verb such as "said" or "discussed"."""
        return bool(phrases.SPEECH_VERB.search(self.text))

    @property
    def asks_when(self) -> bool:
        return bool(phrases.ASKS_WHEN.search(self.text))

    @property
    def asks_for_profile(self) -> bool:
        """Whether the query is a form of "what do you know about me?"."""
        return bool(phrases.ASKS_FOR_PROFILE.search(self.text))

    @cached_property
    def refers_back(self) -> bool:
        """Whether the query has a word such as "it", or says too little to stand by itself."""
        if not self.has_topic or phrases.REFERS_BACK.search(self.text):
            return True
        return not self.is_about_user and phrases.count_topic_words(self.text) == 1

    @property
    def is_request(self) -> bool:
        """Whether the query is more than a courtesy. "Where am I from?" has only stop words."""
        is_question = self.text.rstrip().endswith(QUESTION_MARKS)
        return self.has_topic or is_question or bool(phrases.QUESTION_START.search(self.text))

    @property
    def is_about_model(self) -> bool:
        """Whether the query asks what the model said, as "which hotel did you suggest?" does."""
        return bool(phrases.ABOUT_MODEL.search(self.text))

    @property
    def may_be_about_user(self) -> bool:
        """Whether the query asks neither about the model nor about a speaker that it names."""
        return self.speaker is None and not self.is_about_model

    @cached_property
    def is_about_user(self) -> bool:
        """Whether the query is in the first person, or asks for advice."""
        text = phrases.IMPERSONAL_REQUEST.sub("", self.text)
        is_personal = phrases.FIRST_PERSON.search(text) or phrases.ASKS_FOR_ADVICE.search(text)
        return self.may_be_about_user and bool(is_personal)

    @property
    def asks_for_general_help(self) -> bool:
        """Whether the query is about the user only in the way that "how do I boil an egg?" is."""
        rest = replace(self, text=phrases.GENERAL_HELP.sub("", self.text))
        return self.is_about_user and not rest.is_about_user

    def with_speaker(self, speakers: Collection[str]) -> Self:
        """Set `speaker` to the first of `speakers` that the query names, and remove their names.

        A name is indexed with every message of its speaker, so it would distract from the topic.
        The names are kept if the query has no other topic.
        """
        lower_text, mentions = self.text.lower(), []
        for name in speakers:
            # An agent's name can be an ordinary word, such as "support".
            if name.isalpha() and name.islower() and not self.asks_about_conversation:
                continue
            for form in {name.strip(), name.partition(" ")[0]}:  # The full and the first name.
                if form and form.lower() in lower_text:
                    pattern = re.compile(rf"(?<!\w){re.escape(form)}(?:['’]s)?(?!\w) ?", re.I)
                    if match := pattern.search(self.text):
                        mentions.append(_Mention(name, match.start(), len(form), pattern))
        if not mentions:
            return self
        mentions.sort(key=lambda mention: (mention.start, -mention.length, mention.speaker))
        text, keyword_text = self.text, self.keyword_text
        for mention in mentions:
            text = mention.pattern.sub("", text)
            keyword_text = mention.pattern.sub("", keyword_text)
        if not phrases.has_topic(keyword_text):
            return replace(self, speaker=mentions[0].speaker)
        return replace(self, text=text, keyword_text=keyword_text, speaker=mentions[0].speaker)


@dataclass(frozen=True)
class _Mention:
    """The first place at which a query has a speaker's name."""

    speaker: str
    start: int
    length: int
    pattern: re.Pattern[str]


def parse_time_limit(value: Since, name: Literal["since", "until"], clock: Clock) -> int:
    """Return the first time that `since` includes, or the first time that `until` excludes.

    A date includes its whole day.
    """
    if isinstance(value, str):
        with suppress(ValueError):
            value = date.fromisoformat(value.strip())
    if isinstance(value, date) and not isinstance(value, datetime):
        # For "no limit", a model writes year 1 or 9999, which overflows in a time zone conversion.
        day = min(max(value, date(1970, 1, 2)), date(3000, 1, 1))
        value = datetime.combine(day, time.min if name == "since" else time.max)
    try:
        return clock.since(value) + (name == "until")
    except ArgumentError as error:
        raise ArgumentError(str(error).replace("since", name, 1)) from None
    except (OverflowError, ValueError):
        raise ArgumentError(f"{name} is {value}, which is out of range; leave it out") from None


@dataclass(frozen=True)
class Period:
    """A day, week, month or year that a query names."""

    days: DateRange
    span: tuple[int, int]
    """The start and stop of its words in the query."""
    is_relative: bool
    """It is counted back from today, as "last week" is."""


def find_period(query: str, today: date) -> Period | None:
    """Return the most exact period that a query names. A date with no year is the latest one."""
    for pattern, parse in _PERIOD_PATTERNS:
        for match in pattern.finditer(query):
            groups = {name: text.lower() for name, text in match.groupdict().items() if text}
            with suppress(ValueError, OverflowError):  # The date does not exist, as 31 February.
                is_relative = parse is not _parse_calendar_date
                return Period(parse(groups, today), match.span(), is_relative)
    return None


def _calendar_range(day: date, unit: str, units_back: int = 0) -> DateRange:
    """Return the calendar day, week, month or year that contains `day`, or an earlier one."""
    if unit == "year":
        year = day.year - units_back
        return date(year, 1, 1), date(year + 1, 1, 1)
    if unit == "month":
        months = day.year * 12 + day.month - 1 - units_back
        first, after_last = (date(count // 12, count % 12 + 1, 1) for count in (months, months + 1))
        return first, after_last
    length = _DAYS_PER_UNIT[unit]
    first = day - timedelta(units_back * length + (day.weekday() if unit == "week" else 0))
    return first, first + timedelta(length)


def _parse_count(groups: _Groups) -> int:
    count = groups.get("count", "1")
    return _NUMBER_WORDS.get(count) or int(count)


def _parse_calendar_date(groups: _Groups, today: date) -> DateRange:
    month_text = groups.get("month", "1")
    month = int(month_text) if month_text.isdigit() else _SHORT_MONTHS.index(month_text[:3]) + 1
    day = int(groups.get("day", 1))
    is_last_year = (month, day) > (today.month, today.day)
    is_last_year |= groups.get("which") == "last" and month == today.month
    first = date(int(groups.get("year", today.year - is_last_year)), month, day)
    unit = "day" if "day" in groups else "month" if "month" in groups else "year"
    return _calendar_range(first, unit)


def _parse_units_ago(groups: _Groups, today: date) -> DateRange:
    if groups["unit"] == "week":
        middle = today - timedelta(weeks=_parse_count(groups))
        return middle - timedelta(3), middle + timedelta(4)
    return _calendar_range(today, groups["unit"], _parse_count(groups))


def _parse_past_units(groups: _Groups, today: date) -> DateRange:
    length = timedelta(_parse_count(groups) * _DAYS_PER_UNIT[groups["unit"]])
    return today - length, today + timedelta(1)


def _parse_last_or_this(groups: _Groups, today: date) -> DateRange:
    return _calendar_range(today, groups["unit"], 0 if groups["which"] == "this" else 1)


def _parse_weekday(groups: _Groups, today: date) -> DateRange:
    days_back = (today.weekday() - _WEEKDAYS.index(groups["weekday"])) % 7
    return _calendar_range(today, "day", days_back or 7)


def _parse_weekend(groups: _Groups, today: date) -> DateRange:
    monday, _ = _calendar_range(today, "week")
    return monday - timedelta(2), monday


def _fixed_days_ago(days: int) -> Callable[[_Groups, date], DateRange]:
    return lambda _, today: _calendar_range(today, "day", days)


# Each pattern with its parser. The first that matches is used, so the most exact come first.
_PERIOD_PATTERNS = [
    (phrases.whole_words(pattern), parse)
    for pattern, parse in [
        (rf"{_YEAR}[-/年](?P<month>\d\d?)[-/月](?P<day>\d\d?)[日号]?", _parse_calendar_date),
        (rf"(?P<day>\d\d?)\.(?P<month>\d\d?)\.{_YEAR}", _parse_calendar_date),
        (rf"{_DAY} ?(?:of )?{_MONTH}(?:,? ?{_YEAR})?", _parse_calendar_date),
        (rf"{_MONTH} (?:the )?{_DAY}(?:,? ?{_YEAR})?", _parse_calendar_date),
        (rf"{_MONTH},? (?:of )?{_YEAR}", _parse_calendar_date),
        (rf"{_YEAR}-(?P<month>\d\d)(?!-)", _parse_calendar_date),
        (r"(?:the )?day before yesterday", _fixed_days_ago(2)),
        (r"yesterday|last night|gestern|昨天", _fixed_days_ago(1)),
        (rf"{_COUNT} {_UNIT}s? (?:ago|back)", _parse_units_ago),
        (rf"(?:(?:last|past) {_COUNT}) {_UNIT}s", _parse_past_units),
        (rf"(?:(?:in|over|during|within) the last|past) {_UNIT}", _parse_past_units),
        (rf"(?:last|on) (?P<weekday>{'|'.join(_WEEKDAYS)})", _parse_weekday),
        (r"(?:last|(?:at|on|over) the) weekend", _parse_weekend),
        # A month needs a word before it, because "may" and "march" are verbs and "June" is a name.
        (rf"(?:in|during|from|of|early|late|mid|{_WHICH})[ -]{_MONTH}", _parse_calendar_date),
        (rf"(?<!the ){_WHICH} {_UNIT}", _parse_last_or_this),
        (r"(?:today|this (?:morning|afternoon|evening))", _fixed_days_ago(0)),
        (
            rf"(?:in|during|from|of|year|spring|summer|autumn|fall|winter) {_YEAR}",
            _parse_calendar_date,
        ),
    ]
]
