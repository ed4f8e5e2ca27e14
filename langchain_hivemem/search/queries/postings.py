"""The keyword index: for each term, the items that hold it."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.search.keywords import K1, B
from langchain_hivemem.search.queries.scope import (
    Corpus,
    Scope,
    Sql,
    among,
    every,
    has_term,
    joined,
    posting_of,
)

_NEWEST_FIRST = "ORDER BY created_at DESC, item_id DESC"


def add(tx: Transaction, corpus: Corpus, items: Sequence[Row], postings: Sequence[Row]) -> None:
    """Add items (namespace, length) and postings (namespace, term, time, item, repeats, length)."""
    _insert(tx, f"{corpus.name}_postings", sorted(postings))
    _count(tx, corpus, items, postings, +1)


def remove(tx: Transaction, corpus: Corpus, items: Sequence[Row], postings: Sequence[Row]) -> None:
    """Take out items (namespace, length) and their postings (namespace, term, time, item)."""
    columns = ("namespace_id", "term", "created_at", "item_id")
    _delete(tx, f"{corpus.name}_postings", columns, sorted(postings))
    _count(tx, corpus, items, postings, -1)


def of_terms(tx: Transaction, scope: Scope, terms: Collection[str]) -> list[Row]:
    """Return every posting of some terms in a scope: term, item, repeats and length."""
    where, parameters = scope.where(tx, "posting")
    sql = f"SELECT term, item_id, repeats, length FROM {scope.corpus.name}_postings posting"
    return tx.all_in(f"{sql} WHERE {where} AND term IN (...)", *parameters, values=terms)


def frequencies(tx: Transaction, scope: Scope, terms: Collection[str]) -> dict[str, int]:
    """Return how many items of the scope's namespaces hold each term that any holds."""
    where, parameters = among(tx, "namespace_id", scope.namespace_ids)
    sql = (
        f"SELECT term, SUM(items) FROM {scope.corpus.name}_terms"
        f" WHERE {where} AND term IN (...) GROUP BY term"
    )
    return {term: int(count) for term, count in tx.all_in(sql, *parameters, values=terms)}


def beginning_with(tx: Transaction, scope: Scope, start: str, limit: int) -> list[str]:
    """Return the first terms of the scope's namespaces that begin with `start`."""
    where, parameters = among(tx, "namespace_id", scope.namespace_ids)
    rows = tx.all(
        f"SELECT DISTINCT term FROM {scope.corpus.name}_terms"
        f" WHERE {where} AND term >= ? AND term < ? ORDER BY term LIMIT ?",
        *parameters,
        start,
        start + "\U0010ffff",
        limit,
    )
    return [row[0] for row in rows]


def holders(tx: Transaction, scope: Scope, terms: Collection[str]) -> list[int]:
    """Return the items that hold any of `terms`."""
    where, parameters = scope.where(tx, "posting")
    sql = (
        f"SELECT item_id FROM {scope.corpus.name}_postings posting WHERE {where} AND term IN (...)"
    )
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
        f"SELECT item_id, SUM(weight) FROM ({union}) weights GROUP BY item_id"
        # Rounded, so that the order of a database's additions does not break a tie.
        " ORDER BY ROUND(SUM(weight) * 1e9) DESC, MAX(created_at) DESC, item_id DESC LIMIT ?",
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
        parts.append(
            (f"COALESCE((SELECT {weight} {posting_of(scope.corpus, 'item')}), 0)", [*factors, term])
        )
    total, parameters = joined(" + ", parts)
    where, ids = among(tx, "item.id", item_ids)
    rows = tx.all(
        f"SELECT item.id, {total} FROM {scope.corpus.name}_items item WHERE {where}",
        *parameters,
        *ids,
    )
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
    others = (has_term(scope.corpus, "posting", term) for term in terms[1:])
    where, parameters = every([("term = ?", [terms[0]]), scope.where(tx, "posting"), *others])
    sql = f"FROM {scope.corpus.name}_postings posting WHERE {where}"
    if newest is None:
        return sql, parameters
    return f"{sql} {_NEWEST_FIRST} LIMIT ?", [*parameters, newest]


def _weight(table: str, scope: Scope, rarity: float) -> Sql:
    """Return `rarity * keywords.saturation(...)` for a posting."""
    sql = f"? * {table}.repeats / ({table}.repeats + ? + ? * {table}.length)"
    return sql, [rarity * (K1 + 1), K1 * (1 - B), K1 * B / scope.average_length]


def _count(
    tx: Transaction, corpus: Corpus, items: Sequence[Row], postings: Sequence[Row], sign: int
) -> None:
    """Count items (namespace, length) and postings (namespace, term) in or out of the totals."""
    terms = Counter(posting[:2] for posting in postings)
    _insert(
        tx,
        f"{corpus.name}_terms",
        [(*term, sign * count) for term, count in terms.items()],
        "ON CONFLICT (namespace_id, term) DO UPDATE"
        f" SET items = {corpus.name}_terms.items + excluded.items",
    )
    lengths: defaultdict[int, list[int]] = defaultdict(list)
    for space, length, *_ in items:
        lengths[space].append(length)
    _for_each(
        tx,
        f"UPDATE {corpus.name}_namespaces SET items = items + ?, length = length + ? WHERE id = ?",
        [(sign * len(each), sign * sum(each), space) for space, each in lengths.items()],
    )
    if sign < 0:
        _delete(tx, f"{corpus.name}_terms", ("namespace_id", "term"), list(terms), "items = 0")
        tx.run_in(
            f"DELETE FROM {corpus.name}_namespaces WHERE items = 0 AND id IN (...)", values=lengths
        )


def _for_each(tx: Transaction, sql: str, rows: Sequence[Row]) -> None:
    if len(rows) == 1:
        tx.send(sql, *rows[0])
    else:
        tx.run_many(sql, rows)


def _insert(tx: Transaction, table: str, rows: Sequence[Row], on_conflict: str = "") -> None:
    """Insert many small rows of text and whole numbers."""
    if not rows:
        return
    if tx.dialect == "sqlite":
        marks = ", ".join("?" * len(rows[0]))
        tx.run_many(f"INSERT INTO {table} VALUES ({marks}) {on_conflict}", rows)
        return
    tx.send(f"INSERT INTO {table} {_select(rows[0])} {on_conflict}", _as_json(rows))


def _delete(
    tx: Transaction, table: str, columns: Sequence[str], rows: Sequence[Row], also: str = "TRUE"
) -> None:
    """Delete the rows whose `columns` equal one of `rows`."""
    if not rows:
        return
    if tx.dialect == "sqlite":
        where = " AND ".join(f"{column} = ?" for column in columns)
        tx.run_many(f"DELETE FROM {table} WHERE {where} AND {also}", rows)
        return
    # Each row is looked up in the index. As a join, the server may choose to read the whole table.
    where = " AND ".join(f"found.{column} = gone.{column}" for column in columns)
    place = f"SELECT found.ctid FROM {table} found WHERE {where} AND {also}"
    places = f"SELECT ({place}) FROM ({_select(rows[0])}) gone ({', '.join(columns)})"
    tx.send(f"DELETE FROM {table} WHERE ctid = ANY(ARRAY({places}))", _as_json(rows))


def _select(example: Row) -> str:
    """Read rows from one JSON parameter. A statement for each takes a server many times as long."""
    columns = ", ".join(
        f"CAST(cells ->> {position} AS {'TEXT' if isinstance(cell, str) else 'BIGINT'})"
        for position, cell in enumerate(example)
    )
    return f"SELECT {columns} FROM jsonb_array_elements(CAST(? AS JSONB)) cells"


def _as_json(rows: Sequence[Row]) -> str:
    return json.dumps(rows, ensure_ascii=False)  # A SQL_ASCII database refuses escapes.
