"""Searching one long text, such as an artifact, without building an index first.

Passages are numbered. Passage `n` starts near character `n * _STRIDE`, so it can be located without
reading the text before it. That is why this module does not use `split_spans`, which would have to
go through the whole text on every search.
"""

import heapq
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from langchain_core.embeddings import Embeddings

from langchain_hivemem.core.cache import Cache
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.search import keywords, ranking

if TYPE_CHECKING:
    from numpy.typing import NDArray

logger = logging.getLogger(__name__)

_STRIDE = 600
_OVERLAP = 200  # Each passage extends this far into the next, so that no fact is cut in two.
# The places at which a passage can start or stop, from best to worst. "}," ends a JSON record.
_BREAKS = tuple(map(re.compile, (r"\n", r"[.!?。！？]\s|\},\s?", r"[\s,;，、]")))

_MAX_QUERY_CHARACTERS = 2000
_KEYWORD_SHORTLIST = 300
_EMBEDDED_PER_SEARCH = 64
_EMBEDDED_KEYWORD_MATCHES = 16
_MAX_CACHED_VECTORS = 20_000


@dataclass(frozen=True)
class PassageMatches:
    """The passages that a search found."""

    spans: dict[tuple[int, int], float]
    """The score of each passage, by its start and stop, best first."""
    unembedded_share: float
    """The share of the text that was searched by keyword only. It is 0 if no part was embedded."""


class PassageFinder:
    """Finds the passages of a text that match a query, by keyword and by meaning.

    A search embeds only a few passages, and caches their vectors. So no search waits for a huge
    text to be embedded, and each search that keywords do not answer covers more of it.
    """

    def __init__(self, embeddings: Embeddings | None, storage: Storage) -> None:
        self._embeddings = embeddings
        self._vectors: Cache[str, dict[int, NDArray[Any]]] = storage.cache(
            _MAX_CACHED_VECTORS, size_of=len
        )
        self._has_warned = False

    def find(self, cache_key: str, text: str, query: str, limit: int) -> PassageMatches:
        """Return the best `limit` passages. `cache_key` must identify the text."""
        if not isinstance(query, str) or not 0 < len(query.strip()) <= _MAX_QUERY_CHARACTERS:
            raise ArgumentError(f"query must be text of 1 to {_MAX_QUERY_CHARACTERS:,} characters")
        keyword_scores = _keyword_scores(text, query)
        to_embed = _passages_to_embed(text, query, list(keyword_scores))
        cosines = self._cosines(cache_key, text, query, to_embed)
        best_cosines: dict[int, float] = dict(Counter(cosines).most_common(ranking.CANDIDATES))
        best_cosines |= {number: cosines[number] for number in keyword_scores if number in cosines}
        chosen: dict[int, float] = {}
        for number, score in ranking.rank_items(keyword_scores, best_cosines).items():
            if len(chosen) < limit and not _matches_only_in_overlap(number, chosen, text, query):
                chosen[number] = score
        return PassageMatches(
            spans={_span(text, number): score for number, score in chosen.items()},
            unembedded_share=1 - len(cosines) / _passage_count(text) if cosines else 0,
        )

    def clear_cache(self) -> None:
        self._vectors.clear()

    def _cosines(
        self, cache_key: str, text: str, query: str, to_embed: Sequence[int]
    ) -> dict[int, float]:
        """Embed the first few of `to_embed`, and return the cosine of every embedded passage."""
        if self._embeddings is None or not text.strip():
            return {}
        from langchain_hivemem.search.embedder import unit_vectors  # It loads NumPy.

        vectors = self._vectors.get(cache_key) or {}
        missing = [number for number in to_embed if number not in vectors][:_EMBEDDED_PER_SEARCH]
        try:
            if missing:
                texts = [_passage(text, number) for number in missing]
                new_vectors = unit_vectors(self._embeddings.embed_documents(texts), len(texts))
                vectors = vectors | dict(zip(missing, new_vectors, strict=True))
            [query_vector] = unit_vectors([self._embeddings.embed_query(query)], 1)
            cosines = {number: float(vector @ query_vector) for number, vector in vectors.items()}
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                cause = type(error).__name__  # The error's message could quote a sealed artifact.
                logger.warning("embedding failed (%s), so artifacts are searched by keyword", cause)
            return {}
        self._vectors.put(cache_key, dict(list(vectors.items())[-_MAX_CACHED_VECTORS:]))
        return cosines


def _passage_count(text: str) -> int:
    return max(1, math.ceil((len(text) - _OVERLAP) / _STRIDE))


def _passage(text: str, number: int) -> str:
    start, stop = _span(text, number)
    return text[start:stop]


def _span(text: str, number: int) -> tuple[int, int]:
    """Return the start and stop of a passage."""
    start = _next_break(text, number * _STRIDE) if number else 0
    return start, _next_break(text, (number + 1) * _STRIDE + _OVERLAP)


def _next_break(text: str, position: int) -> int:
    """Return the best place to split the text at or shortly after `position`."""
    limit = position + _OVERLAP // 2
    for pattern in _BREAKS:
        if match := pattern.search(text, position, limit):
            return match.end()
    return len(text) if limit >= len(text) else position


def _passages_to_embed(text: str, query: str, keyword_matches: list[int]) -> list[int]:
    """Return the passages that are worth embedding, the most promising first."""
    best = keyword_matches[:_EMBEDDED_KEYWORD_MATCHES]
    if best and _passage_count(text) > _EMBEDDED_PER_SEARCH:
        best_terms = keywords.terms(_passage(text, best[0]))
        if set(keywords.query_terms(query)) <= set(best_terms):
            return best  # One passage has every keyword, so embedding more is not worth the wait.
    return list(dict.fromkeys([*best, *range(_passage_count(text))]))


def _matches_only_in_overlap(number: int, chosen: Collection[int], text: str, query: str) -> bool:
    """Return whether a passage has keywords only in the part that it shares with a chosen one."""
    start, stop = full_span = _span(text, number)
    if number - 1 in chosen:
        _, start = _span(text, number - 1)
    if number + 1 in chosen:
        stop, _ = _span(text, number + 1)
    if (start, stop) == full_span:
        return False
    query_terms = set(keywords.query_terms(query))

    def has_keyword(part: str) -> bool:
        return not query_terms.isdisjoint(keywords.terms(part))

    return not has_keyword(text[start:stop]) and has_keyword(_passage(text, number))


def _keyword_scores(text: str, query: str) -> dict[int, float]:
    """Return the best passages' BM25 scores, as shares of the highest possible score, best first.

    Splitting all of a large text into terms would take too long. So a scan for the query's terms
    as substrings picks a shortlist of passages, and only those are split.
    """
    words = keywords.query_words(query)  # Each of the query's words, by its term.
    # A term can end in a letter that its word does not have: "happi" for happy, "hope" for hoping.
    prefixes = {term: term[:-1] if len(term) > 3 and term[-1] in "ie" else term for term in words}
    roots = {term: root for term, word in words.items() if (root := keywords.root(word))}
    occurrences = _scan(text, prefixes)
    occurrences |= _scan(
        text, {term: root for term, root in roots.items() if not occurrences[term]}
    )
    passage_count = _passage_count(text)
    rarities = {term: ranking.rarity(len(occurrences[term]), passage_count) for term in words}

    rough_scores: defaultdict[int, float] = defaultdict(float)
    for term in words:
        for number, likelihood in occurrences[term].items():
            rough_scores[number] += rarities[term] * likelihood
    shortlist = heapq.nlargest(_KEYWORD_SHORTLIST, rough_scores, key=rough_scores.__getitem__)

    term_counts = {number: Counter(keywords.terms(_passage(text, number))) for number in shortlist}
    total_length = sum(counts.total() for counts in term_counts.values())
    average_length = total_length / len(term_counts) if total_length else 1
    for term, root in roots.items():
        # If no passage has a term, other forms of its word count in its place.
        if not any(term in counts for counts in term_counts.values()):
            for counts in term_counts.values():
                counts[term] = sum(
                    count
                    for other, count in counts.items()
                    if other.startswith(root) and keywords.is_form(other, words[term])
                )

    phrase = keywords.folded(query.strip())
    max_score = 2 * ranking.max_bm25(rarities.values())
    shares = {}
    for number, counts in term_counts.items():
        repeats = [counts[term] for term in words]
        score = ranking.bm25(rarities.values(), repeats, counts.total(), average_length)
        # The exact phrase counts double. By terms alone, "id 17 ... 4" would tie with "17-4".
        if phrase in keywords.folded(_passage(text, number)):
            score *= 2
        if score:
            shares[number] = score / max_score
    return dict(Counter(shares).most_common(ranking.CANDIDATES))


def _scan(text: str, substrings: Mapping[str, str]) -> dict[str, dict[int, float]]:
    """Return the passages that contain each term's substring, and how likely each is a true match.

    A substring inside another word, or followed by more digits, is probably not one.
    """
    at_word_start = {
        term: re.compile(rf"(?<![a-z0-9]){re.escape(part)}" + r"(?!\d)" * part[-1].isdigit())
        for term, part in substrings.items()
    }
    occurrences: dict[str, dict[int, float]] = {term: {} for term in substrings}
    for number in range(_passage_count(text) if substrings else 0):
        start = number * _STRIDE
        window = keywords.folded(text[start : start + _STRIDE + _OVERLAP * 3 // 2])
        for term, substring in substrings.items():
            if (position := window.find(substring)) >= 0:
                is_likely = at_word_start[term].search(window, position)
                occurrences[term][number] = 1 if is_likely else 0.1
    return occurrences
