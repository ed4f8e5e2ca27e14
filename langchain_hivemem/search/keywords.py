"""Splitting text into search terms, and weighing them by BM25.

This is done in Python so that every database ranks alike, and because no tokenizer of SQLite's
finds a two-character Chinese word. Terms are stored, so a change here needs a migration.
"""

import math
import re
from collections.abc import Iterator
from functools import lru_cache

import Stemmer

from langchain_hivemem.conventions.unicode import normalize

VERSION = 1
"""Rises whenever `terms` changes. What was indexed under another one is indexed again."""
K1 = 0.9
"""How soon repeats of a term stop adding to a score."""
B = 0.4
"""How much a text's length counts against it. Both are the usual values for short passages."""

_MAX_TERM_CHARACTERS = 64
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: no space marks where a word or its stem ends.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff"
    "\uac00-\ud7a3\U00020000-\U000323af"
)
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # `\w` leaves out their vowel signs.
_PIECE = re.compile(
    rf"(?P<unspaced>[{_UNSPACED}]+)"
    rf"|(?P<word>(?:[^\W_{_UNSPACED}]|[{_INDIC}])+(?:(?:\+\+|#)(?!\w))?)"
    r"|(?P<sign>[\u2600-\u27bf\U0001f300-\U0001faff]|(?<!\S)[!-/:-@\[-`{-~]+(?!\S))"
)
_ACCENT = re.compile("[\u0300-\u036f]")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about after all also am an and any are as at be been before being both but by can
        could d did do does doing during each for from had has have having he her here hers him
        his how i if in into is it its just ll m many me might much my no nor not of on or our
        ours re s she should so some such t than that the their theirs them then there these they
        this those to too us ve very was we were what when where which while who whom whose why
        will with would you your yours""",
    )
)


def terms(text: str) -> list[str]:
    """Return the terms under which a text is found, in order, repeats included."""
    found: list[str] = []
    for kind, piece in _pieces(text):
        if kind == "unspaced":
            found += [*piece, *_pairs(piece)]
            continue
        found.append(_stem(piece))
        if not piece.islower() and len(parts := _HUMP.split(piece)) > 1:
            found += map(_stem, parts)  # "timeout" finds ReadTimeoutError.
    return found


def query_terms(query: str) -> list[str]:
    """Return the terms to look for, each once. Stop words and signs count only if alone."""
    telling: list[str] = []
    weak: list[str] = []
    for kind, piece in _pieces(query):
        if kind == "unspaced":
            telling += _pairs(piece) or [piece]
        elif kind == "sign" or _is_stop_word(piece):
            weak.append(_stem(piece))
        else:
            telling.append(_stem(piece))
    return list(dict.fromkeys(telling or weak))


def rarity(matching: int, total: int) -> float:
    """Return BM25's weight for a term that `matching` of `total` texts hold."""
    return math.log(1 + (max(total - matching, 0) + 0.5) / (matching + 0.5))


def saturation(count: int, length: int, average_length: float) -> float:
    """Return BM25's factor for a term that a text of `length` terms holds `count` times."""
    return count * (K1 + 1) / (count + K1 * (1 - B + B * length / average_length))


def folded(text: str) -> str:
    """Return text without accents or case, as terms are compared."""
    return _unaccented(text).casefold()


def _unaccented(text: str) -> str:
    if text.isascii():
        return text
    return normalize("NFC", _ACCENT.sub("", normalize("NFKD", text)))


def _pieces(text: str) -> Iterator[tuple[str | None, str]]:
    return ((found.lastgroup, found[0]) for found in _PIECE.finditer(_unaccented(text)))


def _pairs(run: str) -> list[str]:
    return [run[start : start + 2] for start in range(len(run) - 1)]


def _is_stop_word(word: str) -> bool:
    # In capitals it is a name or a keyword: IT, US, NOT.
    return word.lower() in _STOP_WORDS and not (word.isupper() and len(word) > 1)


def _stem(word: str) -> str:
    return _cached_stem(word[:_MAX_TERM_CHARACTERS])


@lru_cache(maxsize=50_000)
def _cached_stem(word: str) -> str:
    # A stemmer must not be shared between threads, and costs little to make.
    return str(Stemmer.Stemmer("english", 0).stemWord(word.casefold()))
