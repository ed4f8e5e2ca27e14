"""The store's keyword index: for each term, a *posting* for every item that contains it.

It uses plain tables instead of FTS5 or tsvector, so that both databases rank the same way and term
statistics never span users.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.database.sql import Sql, among, delete_rows, every, insert_rows, joined
from langchain_hivemem.search import keywords, ranking
from langchain_hivemem.search.corpus import ItemSet, has_term, posting_of, require_unencrypted
from langchain_hivemem.search.ranking import K1, B

_MAX_QUERY_TERMS = 32
_POSTINGS_BUDGET = 4000  # A bounded search reads about this many postings.
_COMPLETE_MATCHES = 10  # This many of the newest items that contain every word are always scored.
# If no item contains a query word, the word's other forms are searched for, at a lower weight.
_MAX_FALLBACK_WORDS = 8
_FORM_CANDIDATES = 200
_MAX_FORMS = 4
_FORM_WEIGHT = 0.5

_NEWEST_FIRST = "ORDER BY created_at DESC, item_id DESC"


@dataclass(frozen=True)
class QueryTerms:
    """The terms that a query looks for in one set of items."""

    rarities: Mapping[str, float]
    """The weight (IDF) of each term that occurs in the set, the rarest first."""
    counts: Mapping[str, int]
    """How many items contain each of those terms."""
    max_score: float
    """The upper limit of BM25 for the query, including its words that occur in no item."""
    all_words_occur: bool
    """Whether each of the query's words occurs in at least one item."""


@dataclass(frozen=True)
class Matches:
    """The result of a keyword search."""

    scores: Mapping[int, float] = field(default_factory=dict)
    """BM25 by item id, as a fraction of `QueryTerms.max_score`. The best come first."""
    newest: int | None = None
    """The newest item with any of the query's words."""
    newest_complete: int | None = None
    """The newest item with all of them."""
    cutoff: float = 0.0
    """An upper limit on the scores of the items left out, unless the search was bounded."""


def add(tx: Transaction, postings: Sequence[Row]) -> None:
    """Add postings, each as namespace, term, item time, item, repeats and item length."""
    require_unencrypted(tx)
    postings = sorted(postings)  # Writing in the order of the primary key touches fewer pages.
    insert_rows(tx, "store_postings", postings)
    _update_term_counts(tx, postings, +1)


def remove(tx: Transaction, postings: Sequence[Row]) -> None:
    """Remove postings, each given as namespace, term, the item's time and item."""
    columns = ("namespace_id", "term", "created_at", "item_id")
    postings = sorted(postings)
    delete_rows(tx, "store_postings", columns, postings)
    terms = _update_term_counts(tx, postings, -1)
    delete_rows(tx, "store_terms", ("namespace_id", "term"), terms, "item_count = 0")


def query_terms(tx: Transaction, items: ItemSet, query: str) -> QueryTerms:
    """Return `weigh_query` for a set of stored items."""
    count = partial(frequencies, tx, items)
    return weigh_query(query, items.size, count, partial(_terms_starting_with, tx, items))


def weigh_query(
    query: str,
    size: int,
    count_items: Callable[[Collection[str]], dict[str, int]],
    terms_starting_with: Callable[[str], list[str]],
) -> QueryTerms:
    """Split a query into terms, and weigh each by how rare it is among `size` items."""
    words = keywords.query_words(query)
    word_counts = count_items(words)
    missing = [word for term, word in words.items() if term not in word_counts]
    forms = {
        form
        for word in missing[:_MAX_FALLBACK_WORDS]
        for form in _other_forms(word, terms_starting_with)
    }
    counts = word_counts | count_items(forms)
    rarest = sorted(counts, key=lambda term: (counts[term], term))[:_MAX_QUERY_TERMS]
    rarities = {
        term: ranking.rarity(counts[term], size) * (1 if term in word_counts else _FORM_WEIGHT)
        for term in rarest
    }
    word_rarities = [rarities[term] for term in rarest if term in word_counts]
    max_score = ranking.max_bm25([*word_rarities, len(missing) * ranking.rarity(0, size)])
    return QueryTerms(rarities, {term: counts[term] for term in rarest}, max_score, not missing)


def search(
    tx: Transaction,
    items: ItemSet,
    terms: QueryTerms,
    depth: int,
    also: Collection[int] = (),
    *,
    bounded: bool = False,
) -> Matches:
    """Return the scores of the best `depth` matches, the newest matches, and the items in `also`.

    With `bounded`, a very common word finds only the newest items that contain it. It still adds
    to the score of every item that was found in another way.
    """
    if not (rarities := terms.rarities):
        return Matches()
    complete = []
    if terms.all_words_occur:
        source, parameters = _postings_of(tx, items, list(rarities), _COMPLETE_MATCHES)
        complete = [item_id for (item_id,) in tx.all(f"SELECT item_id {source}", *parameters)]
    newest = _newest_with_any(tx, items, rarities)
    limits = _limits_within_budget(terms.counts, depth) if bounded else dict.fromkeys(rarities)
    best = _best_items(tx, items, rarities, limits, depth)
    candidates = dict.fromkeys([*best, *complete, *also, *([newest] if newest else [])])
    scores = _score_items(tx, items, rarities, candidates)
    fractions = {item: scores[item] / terms.max_score for item in candidates if scores.get(item)}
    cutoff = min(fractions[item] for item in best) if len(best) == depth else 0.0
    return Matches(fractions, newest, next(iter(complete), None), cutoff)


def items_with_any(tx: Transaction, items: ItemSet, terms: Collection[str]) -> list[int]:
    """Return the ids of the set's items that have any of these terms."""
    where, parameters = items.where(tx, "posting")
    sql = f"SELECT item_id FROM store_postings posting WHERE {where} AND term IN (...)"
    return list({item_id for (item_id,) in tx.all_in(sql, *parameters, values=terms)})


def frequencies(tx: Transaction, items: ItemSet, terms: Collection[str]) -> dict[str, int]:
    """Return how many items in the set's namespaces contain each term, omitting zeros."""
    where, parameters = among(tx, "namespace_id", items.namespace_ids)
    sql = (
        "SELECT term, SUM(item_count) FROM store_terms"
        f" WHERE {where} AND term IN (...) GROUP BY term"
    )
    return {term: int(count) for term, count in tx.all_in(sql, *parameters, values=terms)}


def _update_term_counts(tx: Transaction, postings: Sequence[Row], sign: int) -> list[Row]:
    """Add postings to the count of each term, or subtract them. Return the terms' keys."""
    counts = Counter((namespace_id, term) for namespace_id, term, *_ in postings)
    insert_rows(
        tx,
        "store_terms",
        [(*key, sign * count) for key, count in counts.items()],
        "ON CONFLICT (namespace_id, term) DO UPDATE"
        " SET item_count = store_terms.item_count + excluded.item_count",
    )
    return list(counts)


def _other_forms(word: str, terms_starting_with: Callable[[str], list[str]]) -> list[str]:
    """Return stored terms that are other forms of a word."""
    root = keywords.root(word)
    terms = terms_starting_with(root)[:_FORM_CANDIDATES] if root else []
    return sorted((term for term in terms if keywords.is_form(term, word)), key=len)[:_MAX_FORMS]


def _terms_starting_with(tx: Transaction, items: ItemSet, root: str) -> list[str]:
    where, parameters = among(tx, "namespace_id", items.namespace_ids)
    rows = tx.all(
        "SELECT DISTINCT term FROM store_terms"
        f" WHERE {where} AND term >= ? AND term < ? ORDER BY term LIMIT ?",
        *parameters,
        root,
        root + "\U0010ffff",
        _FORM_CANDIDATES,
    )
    return [term for (term,) in rows]


def _limits_within_budget(counts: Mapping[str, int], depth: int) -> dict[str, int | None]:
    """Return how many postings to read for each term, where None means all of them.

    The rarest terms are read in full. The first term that does not fit in the budget gets the
    remainder, and more common terms are left out.
    """
    limits: dict[str, int | None] = {}
    remaining = _POSTINGS_BUDGET
    for term, count in counts.items():
        if count > max(remaining, depth):
            return {**limits, term: max(remaining, depth)}
        limits[term] = None
        remaining -= count
    return limits


def _best_items(
    tx: Transaction,
    items: ItemSet,
    rarities: Mapping[str, float],
    limits: Mapping[str, int | None],
    depth: int,
) -> list[int]:
    """Return the best `depth` items, reading at most `limits[term]` postings of each term.

    The database sorts them by `ranking.bm25`'s formula, so that only the best have to be fetched.
    """
    parts = []
    for term, limit in limits.items():
        source, parameters = _postings_of(tx, items, [term], limit)
        weight = "? * repeats / (repeats + ? + ? * length)"
        factors = [rarities[term] * (K1 + 1), K1 * (1 - B), K1 * B / items.average_length]
        sql = f"SELECT * FROM (SELECT item_id, created_at, {weight} AS weight {source}) part"
        parts.append((sql, [*factors, *parameters]))
    union, parameters = joined(" UNION ALL ", parts)
    rows = tx.all(
        f"SELECT item_id FROM ({union}) weights GROUP BY item_id"
        # The sum is rounded, so that the order of the additions cannot break a tie.
        " ORDER BY ROUND(SUM(weight) * 1e9) DESC, MAX(created_at) DESC, item_id DESC LIMIT ?",
        *parameters,
        depth,
    )
    return [item_id for (item_id,) in rows]


def _score_items(
    tx: Transaction, items: ItemSet, rarities: Mapping[str, float], item_ids: Collection[int]
) -> dict[int, float]:
    """Return the BM25 score of each item."""
    repeats = f"COALESCE((SELECT other.repeats {posting_of('item')}), 0)"
    where, ids = among(tx, "item.id", item_ids)
    rows = tx.all(
        f"SELECT item.id, item.length, {', '.join([repeats] * len(rarities))}"
        f" FROM store_items item WHERE {where}",
        *rarities,
        *ids,
    )
    return {
        item_id: ranking.bm25(rarities.values(), counts, length, items.average_length)
        for item_id, length, *counts in rows
    }


def _newest_with_any(tx: Transaction, items: ItemSet, terms: Collection[str]) -> int | None:
    """Return the newest item that contains any of the terms."""
    sources = (_postings_of(tx, items, [term], 1) for term in terms)
    union, parameters = joined(
        " UNION ALL ",
        [(f"SELECT * FROM (SELECT item_id, created_at {sql}) part", args) for sql, args in sources],
    )
    newest: int | None = tx.value(f"{union} {_NEWEST_FIRST} LIMIT 1", *parameters)
    return newest


def _postings_of(tx: Transaction, items: ItemSet, terms: Sequence[str], newest: int | None) -> Sql:
    """Return the FROM and WHERE for the first term's postings in items that have every term.

    `newest` limits the number of postings. The query is fastest with the rarest term first.
    """
    others = (has_term("posting", term) for term in terms[1:])
    where, parameters = every([("term = ?", [terms[0]]), items.where(tx, "posting"), *others])
    sql = f"FROM store_postings posting WHERE {where}"
    if newest is None:
        return sql, parameters
    return f"{sql} {_NEWEST_FIRST} LIMIT ?", [*parameters, newest]
