"""Reading the keyword index."""

from collections.abc import Collection, Mapping, Sequence

from langchain_hivemem.database import Transaction
from langchain_hivemem.search.keywords import K1, B
from langchain_hivemem.search.queries.scope import (
    Scope,
    Sql,
    among,
    every,
    has_term,
    joined,
    posting_of,
)

_NEWEST_FIRST = "ORDER BY created_at DESC, item_id DESC"


def frequencies(tx: Transaction, scope: Scope, terms: Collection[str]) -> dict[str, int]:
    """Return how many items of the scope's namespaces hold each term that any holds."""
    where, parameters = among(tx, "namespace_id", scope.namespace_ids)
    sql = f"SELECT term, SUM(items) FROM store_terms WHERE {where} AND term IN (...) GROUP BY term"
    return {term: int(count) for term, count in tx.all_in(sql, *parameters, values=terms)}


def holders(tx: Transaction, scope: Scope, terms: Collection[str]) -> list[int]:
    """Return the items that hold any of `terms`."""
    where, parameters = scope.where(tx, "posting")
    sql = f"SELECT item_id FROM store_postings posting WHERE {where} AND term IN (...)"
    return [row[0] for row in tx.all_in(sql, *parameters, values=terms)]


def best(
    tx: Transaction,
    scope: Scope,
    rarities: Mapping[str, float],
    reads: Mapping[str, int | None],
    limit: int,
) -> dict[int, float]:
    """Return the best BM25 scores, from each term's postings in `reads`: all, or the newest n."""
    parts = []
    for term, count in reads.items():
        weight, factors = _weight("posting", scope, rarities[term])
        source, parameters = _postings(tx, scope, [term], count)
        sql = f"SELECT * FROM (SELECT item_id, created_at, {weight} AS weight {source}) part"
        parts.append((sql, [*factors, *parameters]))
    union, parameters = joined(" UNION ALL ", parts)
    rows = tx.all(
        f"SELECT item_id, SUM(weight) AS score FROM ({union}) weights GROUP BY item_id"
        " ORDER BY score DESC, MAX(created_at) DESC, item_id DESC LIMIT ?",
        *parameters,
        limit,
    )
    return dict(rows)


def scores(
    tx: Transaction, scope: Scope, rarities: Mapping[str, float], item_ids: Collection[int]
) -> dict[int, float]:
    """Return the BM25 score of each of some items that holds a term."""
    parts = []
    for term, rarity in rarities.items():
        weight, factors = _weight("other", scope, rarity)
        parts.append((f"COALESCE((SELECT {weight} {posting_of('item')}), 0)", [*factors, term]))
    total, parameters = joined(" + ", parts)
    where, ids = among(tx, "item.id", item_ids)
    rows = tx.all(f"SELECT item.id, {total} FROM store_items item WHERE {where}", *parameters, *ids)
    return {item_id: score for item_id, score in rows if score > 0}


def newest_with_all(tx: Transaction, scope: Scope, terms: Sequence[str], limit: int) -> list[int]:
    """Return the newest items that hold every term. It is quickest with the rarest term first."""
    source, parameters = _postings(tx, scope, terms, limit)
    return [row[0] for row in tx.all(f"SELECT item_id {source}", *parameters)]


def newest_with_any(tx: Transaction, scope: Scope, terms: Collection[str]) -> int | None:
    sources = (_postings(tx, scope, [term], 1) for term in terms)
    union, parameters = joined(
        " UNION ALL ",
        [(f"SELECT * FROM (SELECT item_id, created_at {sql}) part", each) for sql, each in sources],
    )
    newest: int | None = tx.value(f"{union} {_NEWEST_FIRST} LIMIT 1", *parameters)
    return newest


def _postings(tx: Transaction, scope: Scope, terms: Sequence[str], newest: int | None) -> Sql:
    """Return the FROM and WHERE for the first term's postings, of items that hold the rest too."""
    others = (has_term("posting", term) for term in terms[1:])
    where, parameters = every([("term = ?", [terms[0]]), scope.where(tx, "posting"), *others])
    sql = f"FROM store_postings posting WHERE {where}"
    if newest is None:
        return sql, parameters
    return f"{sql} {_NEWEST_FIRST} LIMIT ?", [*parameters, newest]


def _weight(table: str, scope: Scope, rarity: float) -> Sql:
    """Return `rarity * keywords.saturation(...)` for a posting."""
    sql = f"? * {table}.repeats / ({table}.repeats + ? + ? * {table}.length)"
    return sql, [rarity * (K1 + 1), K1 * (1 - B), K1 * B / scope.average_length]
