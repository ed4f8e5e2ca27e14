"""Splitting text into search terms.

This is done in Python so that every database ranks alike, and because no tokenizer of SQLite's
finds a two-character Chinese word. Terms are stored, so changing them needs a migration
that marks every item as pending.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

import Stemmer

from langchain_hivemem.utils.text import normalize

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
# Accents, the optional vowel signs of Hebrew, Arabic and Syriac, and characters that do not show.
# The breve of the Cyrillic short i stays, because Russian endings are told apart by it.
_IGNORED = re.compile(
    "[\u0300-\u036f\u1ab0-\u1aff\u1dc0-\u1dff\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7"
    "\u0610-\u061a\u0640\u064b-\u065f\u0670\u06d6-\u06ed\u0730-\u074a"
    "\xad\u200c\u200d\u2060\ufe00-\ufe0f](?<![\u0418\u0438]\u0306)"
)
# Letters that Unicode does not decompose, and that people type plain: Latin ones with a stroke or
# in a ligature, and the Persian shapes of two Arabic ones.
_PLAIN_LETTERS = str.maketrans(
    dict(zip("\u0131łŁøØđĐħĦ\u06a9\u06cc", "ilLoOdDhH\u0643\u064a", strict=True))
    | {"æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE"}
)
_OTHER_DIGIT = re.compile(r"[^\D0-9]")
_HAN = "[\u3400-\u9fff\U00020000-\U000323af]"
_HAN_WORD = re.compile(f"(?![的了是在我你他她它们这那什么吗呢吧和有不一个]){_HAN}")
_HAN_PAIR = re.compile(f"{_HAN}{{2}}")
_CONJUNCTION = re.compile("^[\u0648\u0641](?=\u0627\u0644..)")
# A word's script chooses its stemmer. A word in Latin letters does not show its language, so it is
# stored as English, and the other stemmers serve only to find the forms of a query's word.
_LANGUAGES = {
    "ARABIC": "arabic",
    "ARMENIAN": "armenian",
    "CYRILLIC": "russian",
    "DEVANAGARI": "hindi",
    "GREEK": "greek",
    "TAMIL": "tamil",
}
_LATIN_LANGUAGES = sorted(
    {"czech", "danish", "dutch", "finnish", "french", "german", "hungarian", "italian"}.union(
        {"polish", "portuguese", "romanian", "spanish", "swedish", "turkish"}
    ).intersection(Stemmer.algorithms())
)
_MIN_ROOT = 4
_MIN_COMPOUND_PART = 6
_MAX_RUNS = 4
_DIGIT_EDGE = re.compile(r"(?<=\d)(?=[^\W\d])|(?<=[^\W\d])(?=\d)")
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
    for token in text.split():
        found += _terms(token) if len(token) > _MAX_TERM_CHARACTERS else _cached_terms(token)
    return found


def query_terms(query: str) -> list[str]:
    """Return the terms to look for, each once. Stop words and signs count only if alone."""
    return list(query_words(query))


def query_words(query: str) -> dict[str, str]:
    """As `query_terms`, each with the word that it was made of."""
    telling: dict[str, str] = {}
    weak: dict[str, str] = {}
    for kind, piece in _pieces(query):
        if kind == "unspaced":
            # Many Han words are one character. Two characters alone are taken to be one word.
            singles = _HAN_WORD.findall(piece) if not _HAN_PAIR.fullmatch(piece) else []
            telling |= {term: term for term in [*(_pairs(piece) or [piece]), *singles]}
        else:
            is_weak = kind == "sign" or _is_stop_word(piece)
            (weak if is_weak else telling)[_stem(piece)] = piece[:_MAX_TERM_CHARACTERS].casefold()
    return telling or weak


def root(word: str) -> str | None:
    """Return what the other forms of a word begin with, or None if it is too short to tell."""
    if len(word) < _MIN_ROOT or not word.isalpha():
        return None
    shared = (stem for _, stem in _latin_stems(word) if word.startswith(stem))
    return min(shared, key=len, default=word)


def is_form(term: str, word: str) -> bool:
    """Say whether a stored term is a form of `word` in some language, or a compound of it."""
    if not term.isalpha():
        return False
    is_compound = len(word) >= _MIN_COMPOUND_PART and term.startswith(word)
    return is_compound or not _latin_stems(word).isdisjoint(_latin_stems(term))


def folded(text: str) -> str:
    """Return text without accents or case, as terms are compared."""
    return _unaccented(text).casefold()


def _terms(token: str) -> tuple[str, ...]:
    found: list[str] = []
    for kind, piece in _pieces(token):
        if kind == "unspaced":
            found += [*piece, *_pairs(piece)]
            continue
        found.append(_stem(piece))
        if not (piece.isdigit() or (piece.isalpha() and piece.islower())):
            found += map(_stem, _parts(piece))
    return tuple(found)


_cached_terms = lru_cache(maxsize=50_000)(_terms)


def _unaccented(text: str) -> str:
    if text.isascii():
        return text
    bare = _IGNORED.sub("", normalize("NFKD", text)).translate(_PLAIN_LETTERS)
    return normalize("NFC", _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), bare))


def _pieces(text: str) -> Iterator[tuple[str | None, str]]:
    return ((found.lastgroup, found[0]) for found in _PIECE.finditer(_unaccented(text)))


def _pairs(run: str) -> list[str]:
    return [run[start : start + 2] for start in range(len(run) - 1)]


def _parts(word: str) -> list[str]:
    """Return the parts of a name in code, so that "timeout" finds ReadTimeoutError."""
    runs = _DIGIT_EDGE.split(word, _MAX_RUNS)
    if len(runs) > _MAX_RUNS:  # A hash or a key.
        runs = [word]
    humps = (hump for each in (word, *runs) for hump in _HUMP.split(each))
    return [part for part in dict.fromkeys([*runs, *humps]) if part != word]


def _is_stop_word(word: str) -> bool:
    # In capitals it is a name or a keyword: IT, US, NOT.
    return word.lower() in _STOP_WORDS and not (word.isupper() and len(word) > 1)


def _stem(word: str) -> str:
    if (word := word[:_MAX_TERM_CHARACTERS].casefold()).isdigit():
        return word
    language = _LANGUAGES.get(unicodedata.name(word[0], "").partition(" ")[0], "english")
    if language != "arabic":
        return _snowball(language, word)
    # This stemmer takes off one prefix, and misses an article that follows "and" or "so".
    word = _CONJUNCTION.sub("", word)
    while len(stem := _snowball(language, word)) < len(word):
        word = stem
    return stem


@lru_cache(maxsize=5000)
def _latin_stems(word: str) -> frozenset[tuple[str, str]]:
    stems = ((language, _snowball(language, word)) for language in _LATIN_LANGUAGES)
    return frozenset(each for each in stems if len(each[1]) >= _MIN_ROOT)


def _snowball(language: str, word: str) -> str:
    # A stemmer must not be shared between threads, and costs little to make.
    return str(Stemmer.Stemmer(language, 0).stemWord(word)) or word
