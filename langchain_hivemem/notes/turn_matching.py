"""Finding the turn that a note came from, among several that it may have come from."""

from collections.abc import Sequence

from langchain_hivemem.notes.note import Note, detail_lines
from langchain_hivemem.search import keywords, ranking
from langchain_hivemem.store.catalog import Catalog

_MAX_TURN_CHARACTERS = 4000
# A fact that was said twice has two turns, which match it about equally well.
_TIE_SHARE = 0.95


def best_matching(catalog: Catalog, note: Note, turn_texts: Sequence[str]) -> list[int]:
    """Return the index of the turn that matches a note best, and of any that match as well."""
    if len(turn_texts) < 2:
        return list(range(len(turn_texts)))
    note_text = "\n".join([note.text, *detail_lines(note)])
    turn_terms = [set(keywords.terms(text)) for text in turn_texts]
    rarities = {
        term: ranking.rarity(sum(term in terms for terms in turn_terms), len(turn_terms))
        for term in keywords.query_terms(note_text)
    }
    total = sum(rarities.values()) or 1
    shares = [
        sum(rarities[term] for term in terms & rarities.keys()) / total for terms in turn_terms
    ]
    scores = [
        share + cosine
        for share, cosine in zip(shares, _cosines(catalog, note_text, turn_texts), strict=True)
    ]
    if not any(scores):  # Nothing tells them apart, and choosing them all would forget too much.
        return [len(scores) - 1]
    return [index for index, score in enumerate(scores) if score >= _TIE_SHARE * max(scores)]


def _cosines(catalog: Catalog, text: str, others: Sequence[str]) -> list[float]:
    """Return how near `text` is to each of `others`, or zeros if there is no embedding model."""
    semantic = catalog.index.semantic
    if semantic is None or (query := semantic.query(text)) is None:
        return [0.0] * len(others)
    embedded = (semantic.query(other[:_MAX_TURN_CHARACTERS]) for other in others)
    return [max(float(query.vector @ other.vector), 0) if other else 0.0 for other in embedded]
