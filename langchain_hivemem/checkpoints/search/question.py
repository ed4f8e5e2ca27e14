"""What a query says beside its subject: when, and who."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, time

from langchain_hivemem.checkpoints.search.periods import period_in
from langchain_hivemem.conventions.clock import Clock
from langchain_hivemem.search import keywords

_MAX_CHARACTERS = 10_000
_SPEECH = r"(?:say|said|tell|told|mention|ask|talk|discuss|recommend|suggest|advise|wr[io]te)\w*"
_ASKS_WHEN = re.compile(r"\b(?:when|how long|(?:what|which) (?:year|month|day|date))\b", re.I)
_MODEL_SAID = re.compile(rf"\b(?:did you|you(?:'ve| had| have)? {_SPEECH}|your)\b", re.I)
_PERSON_SAID = re.compile(r"\b(?:i|my|the user)\b", re.IGNORECASE)
_RECALLING = re.compile(rf"\b(?:{_SPEECH}|remember|remind)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Question:
    text: str
    words: str
    """The text without a date such as "last month", which meant another month when it was said."""
    period: tuple[int, int] | None
    is_relative: bool
    asks_only_for_period: bool

    @classmethod
    def of(cls, query: str, clock: Clock) -> "Question":
        text = query[:_MAX_CHARACTERS]
        if (period := period_in(text, clock.moment(clock.now()).date())) is None:
            return cls(text, text, None, False, False)
        start, stop = (clock.stamp(datetime.combine(day, time.min)) for day in period.days)
        rest = f"{text[: period.span[0]]} {text[period.span[1] :]}"
        subject = keywords.query_terms(f"{_RECALLING.sub('', rest)} subject")
        is_bare = len(subject) == 1 and bool(_RECALLING.search(rest))
        words = rest if period.is_relative else text
        return cls(text, words, (start, stop), period.is_relative, is_bare)

    @property
    def asks_when(self) -> bool:
        return bool(_ASKS_WHEN.search(self.text))

    def speaker(self, names: Collection[str]) -> str | None:
        """Return the speaker that the query names, if it names just one."""
        asked = set(keywords.terms(self.text)) if names else set()
        named = [name for name in names if (own := keywords.query_terms(name)) and own[0] in asked]
        if len(named) > 1:  # Such as Ann Lee, beside Ann Ray.
            named = [name for name in named if asked.issuperset(keywords.query_terms(name))]
        return named[0] if len(named) == 1 else None

    @property
    def wants_person(self) -> bool | None:
        """True for "what did I say", False for "what did you say", and None if it is open."""
        if _MODEL_SAID.search(self.text):
            return False
        return True if _PERSON_SAID.search(self.text) else None
