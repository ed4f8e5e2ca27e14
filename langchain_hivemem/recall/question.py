"""What a query says beside its subject: when, and who."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime, time

from langchain_hivemem.core.clock import Clock
from langchain_hivemem.recall.periods import period_in
from langchain_hivemem.search import keywords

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
