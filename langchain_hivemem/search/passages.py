"""Finding the passages of a long text that answer a query, with no index to build first."""

import heapq
import logging
import re
from collections import Counter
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

_STRIDE, _OVERLAP = 600, 200
_SHORTLIST = 300
_EMBEDDED_PER_SEARCH = 64
_BEST_BY_WORDS = 16
_MAX_VECTORS = 20_000
_MAX_QUERY_CHARACTERS = 2000
_BREAKS = tuple(map(re.compile, (r"\n", r"[.!?。！？]\s|\},\s?", r"[\s,;，、]")))


@dataclass(frozen=True)
class Found:
    spans: dict[tuple[int, int], float]
    """The score of each passage, by where it starts and stops, best first."""
    unembedded_share: float
    """The share of the text that has not been compared by meaning, if any has."""


class Finder:
    """Searches by words and by meaning.

    A search embeds only a few passages, and keeps their vectors in memory. So none waits for a
    huge text, and each search that words do not answer reaches further than the last.
    """

    def __init__(self, embeddings: Embeddings | None, storage: Storage) -> None:
        self._embeddings = embeddings
        self._vectors: Cache[str, dict[int, NDArray[Any]]] = storage.cache(
            _MAX_VECTORS, size_of=len
        )
        self._warned = False

    def find(self, namespace: str, text: str, query: str, limit: int) -> Found:
        if not isinstance(query, str) or not 0 < len(query.strip()) <= _MAX_QUERY_CHARACTERS:
            raise ArgumentError(f"query must be text of 1 to {_MAX_QUERY_CHARACTERS:,} characters")
        by_words = _keyword_scores(text, query)
        wanted = _worth_embedding(text, query, list(by_words))
        by_meaning = self._semantic_scores(namespace, text, query, wanted)
        best: dict[int, float] = dict(Counter(by_meaning).most_common(ranking.CANDIDATES))
        chosen: dict[int, float] = {}
        best |= {number: by_meaning[number] for number in by_words if number in by_meaning}
        for number, score in ranking.rank_items(by_words, best).items():
            if len(chosen) < limit and not _repeats(number, chosen, text, query):
                chosen[number] = score
        unembedded_share = 1 - len(by_meaning) / _count(text) if by_meaning else 0
        return Found(
            {_span(text, number): score for number, score in chosen.items()}, unembedded_share
        )

    def clear_cache(self) -> None:
        self._vectors.clear()

    def _semantic_scores(
        self, namespace: str, text: str, query: str, wanted: Sequence[int]
    ) -> dict[int, float]:
        if self._embeddings is None or not text.strip():
            return {}
        from langchain_hivemem.search.embedder import unit_vectors  # It loads NumPy.

        known = self._vectors.get(namespace) or {}
        new = [number for number in wanted if number not in known][:_EMBEDDED_PER_SEARCH]
        try:
            texts = [text[slice(*_span(text, number))] for number in new]
            added = {}
            if new:
                vectors = unit_vectors(self._embeddings.embed_documents(texts), len(new))
                added = dict(zip(new, vectors, strict=True))
            [target] = unit_vectors([self._embeddings.embed_query(query)], 1)
            scores = {number: float(vector @ target) for number, vector in (known | added).items()}
        except Exception as error:
            if not self._warned:  # Its message could quote a sealed passage.
                self._warned, cause = True, type(error).__name__
                logger.warning("embedding failed (%s), so artifacts are searched by keyword", cause)
            return {}
        self._vectors.put(namespace, dict([*(known | added).items()][-_MAX_VECTORS:]))
        return scores


def _worth_embedding(text: str, query: str, by_words: list[int]) -> list[int]:
    """Return passages in the order in which to embed them."""
    best = by_words[:_BEST_BY_WORDS]
    if best and _count(text) > _EMBEDDED_PER_SEARCH:
        found = keywords.terms(text[slice(*_span(text, best[0]))])
        if set(keywords.query_terms(query)) <= set(found):
            return best  # The words have answered, so the search need not wait for more.
    return list(dict.fromkeys([*best, *range(_count(text))]))


def _count(text: str) -> int:
    return max(1, -(-(len(text) - _OVERLAP) // _STRIDE))


def _span(text: str, number: int) -> tuple[int, int]:
    """Return where a passage starts and stops. It reaches into the next, so no fact is cut."""
    start = _break_after(text, number * _STRIDE) if number else 0
    return start, _break_after(text, (number + 1) * _STRIDE + _OVERLAP)


def _break_after(text: str, position: int) -> int:
    for pattern in _BREAKS:
        if found := pattern.search(text, position, position + _OVERLAP // 2):
            return found.end()
    return len(text) if position + _OVERLAP // 2 >= len(text) else position


def _repeats(number: int, chosen: Collection[int], text: str, query: str) -> bool:
    """Say whether a passage matches only in the part that it shares with a chosen one."""
    start, stop = whole = _span(text, number)
    if number - 1 in chosen:
        _, start = _span(text, number - 1)
    if number + 1 in chosen:
        stop, _ = _span(text, number + 1)
    if (start, stop) == whole:
        return False
    wanted = set(keywords.query_terms(query))
    return wanted.isdisjoint(keywords.terms(text[start:stop])) and not wanted.isdisjoint(
        keywords.terms(text[slice(*whole)])
    )


def _keyword_scores(text: str, query: str) -> dict[int, float]:
    """Return the best passages' shares of the highest BM25 score, best first.

    Splitting all of a large text into terms takes too long. A scan for the terms as substrings
    picks a shortlist, and only that is split.
    """
    wanted, total = keywords.query_words(query), _count(text)
    # A stem can end in a letter that its word lacks: "happi" for happy, "hope" for hoping.
    holders = _scan(text, {t: t[:-1] if len(t) > 3 and t[-1] in "ie" else t for t in wanted})
    roots = {term: root for term, word in wanted.items() if (root := keywords.root(word))}
    holders |= _scan(text, {term: root for term, root in roots.items() if not holders[term]})
    rarity = {term: ranking.rarity(len(holders[term]), total) for term in wanted}
    rough: dict[int, float] = {}
    for term in wanted:
        for number, weight in holders[term].items():
            rough[number] = rough.get(number, 0) + rarity[term] * weight
    shortlist = heapq.nlargest(_SHORTLIST, rough, key=rough.__getitem__)
    counts = {n: Counter(keywords.terms(text[slice(*_span(text, n))])) for n in shortlist}
    average = sum(found.total() for found in counts.values()) / (len(counts) or 1) or 1
    for term, root in roots.items():
        if not any(term in found for found in counts.values()):  # Its other forms stand for it.
            for found in counts.values():
                similar = [other for other in found if other.startswith(root)]
                found[term] = sum(found[t] for t in similar if keywords.is_form(t, wanted[term]))
    phrase = keywords.folded(query.strip())
    scores = {
        number: ranking.bm25(
            rarity.values(), map(found.__getitem__, wanted), found.total(), average
        )
        # Terms alone would rank "id 17 ... 4" with "17-4".
        * (2 if phrase in keywords.folded(text[slice(*_span(text, number))]) else 1)
        for number, found in counts.items()
    }
    most = 2 * ranking.max_bm25(rarity.values())
    shares = Counter({number: score / most for number, score in scores.items() if score})
    return dict(shares.most_common(ranking.CANDIDATES))


def _scan(text: str, needles: Mapping[str, str]) -> dict[str, dict[int, float]]:
    """Return the passages that may hold each term, weighted by how likely that is."""
    whole = {
        term: re.compile(rf"(?<![a-z0-9]){re.escape(needle)}" + r"(?!\d)" * needle[-1].isdigit())
        for term, needle in needles.items()
    }
    holders: dict[str, dict[int, float]] = {term: {} for term in needles}
    for number in range(_count(text) if needles else 0):
        start = number * _STRIDE
        window = keywords.folded(text[start : start + _STRIDE + _OVERLAP * 3 // 2])
        for term, needle in needles.items():
            if (at := window.find(needle)) >= 0:
                holders[term][number] = 1 if whole[term].search(window, at) else 0.1
    return holders
