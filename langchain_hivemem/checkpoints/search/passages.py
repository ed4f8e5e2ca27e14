"""What is indexed of a message: its text in passages, if a person or the model said it."""

import re
from collections import Counter
from dataclasses import dataclass
from enum import IntFlag
from hashlib import blake2b

from langchain_core.messages import AIMessage, BaseMessage, ChatMessage

from langchain_hivemem.checkpoints.lookback import DatedMessage
from langchain_hivemem.messages.turns import is_replayed, is_summary, is_system, starts_turn
from langchain_hivemem.search import keywords
from langchain_hivemem.utils.text import to_stored

VERSION = f"{keywords.VERSION}.2"
"""A thread that was indexed under another version is indexed again."""

MAX_CHARACTERS = 1_000_000
"""How much of one message is indexed."""

# An embedding model reads a few hundred words at most, and blurs one fact among that many.
_LONGEST, _OVERLAP = 600, 80
_BREAKS = tuple(map(re.compile, (r"(?s).*\n", r"(?s).*(?:[.!?]\s|[。！？])", r"(?s).*[\s,;，、]")))
# A capital after a comma is often just the name of who is spoken to.
_PARTICULARS = re.compile(r'[\d"“]|[a-z] [A-Z][a-z]')
_TIME = re.compile(
    r"\b(?:yesterday|today|tonight|tomorrow|ago|recently|since|(?:19|20)\d\d"
    r"|(?:mon|tues|wednes|thurs|fri|satur|sun)day|(?:week|weekend|month|year)s?"
    r"|(?:last|next|this) (?:night|morning|spring|summer|autumn|fall|winter)"
    r"|january|february|march|april|june|july|august|september|october|november|december)\b",
    re.IGNORECASE,
)


class Trait(IntFlag):
    HUMAN = 1
    QUESTION = 2
    """It ends by asking something."""
    TIME = 4
    """It says when."""
    PARTICULARS = 8
    """It holds a number, a quotation or a proper name."""


@dataclass(frozen=True)
class SaidPassage:
    entry: DatedMessage
    start: int
    stop: int
    text: str
    """With the speaker's name, if there is one."""
    terms: Counter[str]
    traits: int
    id_digest: int
    text_digest: int


def is_said(message: BaseMessage) -> bool:
    """Say whether a person or the model said this here. A summary or a replay only repeats."""
    if isinstance(message, ChatMessage):
        has_voice = not is_system(message) and message.role not in ("tool", "function")
    else:
        has_voice = isinstance(message, AIMessage) or starts_turn(message)
    return (
        has_voice
        and not is_replayed(message)
        and not is_summary(message)
        and bool(message.text.strip())
    )


def passages_of(entry: DatedMessage) -> list[SaidPassage]:
    message, whole = entry.message, str(entry.message.text)
    prefix = f"{message.name}: " if message.name else ""
    digests = digest(message.id), digest(whole)
    found = []
    for start, stop in spans(whole[:MAX_CHARACTERS]):
        text = whole[start:stop].strip()
        traits = (
            Trait.HUMAN * starts_turn(message)
            | Trait.QUESTION * text.endswith(("?", "？"))
            | Trait.TIME * bool(_TIME.search(text))
            | Trait.PARTICULARS * bool(_PARTICULARS.search(text))
        )
        terms = Counter(keywords.terms(prefix + text))
        found.append(SaidPassage(entry, start, stop, prefix + text, terms, traits, *digests))
    return found


def spans(text: str) -> list[tuple[int, int]]:
    """Cut text at lines or sentences. A cut inside a sentence is covered from both sides."""
    found, start = [], 0
    while len(text) - start > _LONGEST:
        window = (start + _LONGEST // 2, start + _LONGEST)
        line, sentence, word = (pattern.match(text, *window) for pattern in _BREAKS)
        cut = line or sentence or word
        stop = cut.end() if cut else window[1]
        found.append((start, stop))
        if line or sentence:
            start = stop
        else:
            earlier = _BREAKS[-1].match(text, stop - 2 * _OVERLAP, stop - _OVERLAP)
            start = earlier.end() if earlier else stop - _OVERLAP
    return [*found, (start, len(text))]


def digest(text: str | None) -> int:
    """Return a number that stands for a text, or 0 for none."""
    return int.from_bytes(blake2b(to_stored(text), digest_size=7).digest()) if text else 0
