"""The SQL for the summaries of wrapped models, which have no key in a graph's state.

A conversation has a row for each node that has cut it. A row holds a `history.cuts.Cut`.
"""

from collections.abc import Collection
from typing import Any

from langchain_hivemem.conversations.threads.codec import Codec
from langchain_hivemem.database import Transaction
from langchain_hivemem.utils.text import json_from_stored, json_to_stored


def read(tx: Transaction, conversation: int, codec: Codec) -> list[dict[str, Any]]:
    sql = "SELECT body FROM window_summaries WHERE conversation = ? ORDER BY node"
    rows = tx.all(sql, conversation)
    return [json_from_stored(codec.loads(codec.decode(body))) for (body,) in rows]


def save(tx: Transaction, conversation: int, codec: Codec, node: str, cut: dict[str, Any]) -> None:
    tx.run(
        "INSERT INTO window_summaries VALUES (?, ?, ?)"
        " ON CONFLICT (conversation, node) DO UPDATE SET body = excluded.body",
        conversation,
        node,
        codec.encode(codec.dumps(json_to_stored(cut))),
    )


def delete(tx: Transaction, conversations: Collection[int]) -> None:
    tx.run_in("DELETE FROM window_summaries WHERE conversation IN (...)", values=conversations)
