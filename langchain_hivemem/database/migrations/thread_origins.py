"""A step of the upgrade to format 3, which records where the content of stored threads came from.

It fills in `threads.other_users` from the checkpoints' metadata, and `copy_sources` from the
replayed messages and the results of the memory tools. A copy of a thread that has been deleted is
marked, and the next sweep removes it. An encrypted thread cannot be read, so the source of its
replay is recorded as unknown.

A released migration never changes, so this module has its own copy of the layout of those rows.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from hashlib import blake2b
from typing import Any

import ormsgpack
import zstandard

from langchain_hivemem.database.backend import Transaction
from langchain_hivemem.utils.compression import compress, decompress

_ROWS_PER_READ = 200
# Both are in msgpack, whichever class the message has. The first is followed by a string.
_SOURCE_FIELD = re.compile(
    rb"\xadreplayed_from\x82\xa9thread_id(?:([\xa0-\xbf])|\xd9(.)|\xda(..))", re.S
)
_COPY_ID = re.compile(rb"\xa2id\xd9\x21(replayed-[0-9a-f]{24})")
_TOOL_MESSAGE_START = b"\x93\xa4tool"
_MEMORY_BLOCK = re.compile(rb"<earlier_messages>|<recalled_notes>")
_QUOTED_MESSAGE = re.compile(rb"\n\[m(\d{1,18})\.(\d{1,18})\] ")
_QUOTED_NOTE = re.compile(rb"\n- \[(.+?)\] \(")


def record_origins(tx: Transaction) -> None:
    thread_ids: dict[int, str] = dict(
        tx.all("SELECT id, thread_id FROM threads WHERE deleted_at IS NULL")
    )
    existing = set(thread_ids.values())
    sql = "SELECT id, user_id, replay_start, replay_stop FROM threads WHERE deleted_at IS NULL"
    for thread, owner, replay_start, replay_stop in tx.all(sql):
        if others := set(_users_of(tx, thread)) - {owner}:
            sql = "UPDATE threads SET other_users = ? WHERE id = ?"
            tx.run(sql, json.dumps(sorted(others)), thread)
        copies: dict[str | None, list[tuple[int, bytes, bool]]] = defaultdict(list)
        for source, copy in _copies_in(tx, thread, thread_ids):
            copies[source if source in existing or source.startswith("note ") else ""].append(copy)
        if not copies and replay_start < replay_stop:
            copies[None] = [(number, b"", False) for number in range(replay_start, replay_stop)]
        tx.run_many(
            "INSERT INTO copy_sources VALUES (?, ?, ?, ?)",
            [
                (thread, link, source, compress(items))
                for link, (source, items) in enumerate(copies.items(), 1)
            ],
        )


def _users_of(tx: Transaction, thread: int) -> Iterator[str]:
    where = "FROM checkpoints WHERE namespace = '' AND thread = ? AND checkpoint_id > ?"
    for _, ((_, header), *_) in _records(tx, f"SELECT checkpoint_id, body {where}", thread, ""):
        with suppress(ValueError, TypeError, AttributeError):  # Another serializer wrote it.
            _, metadata = ormsgpack.unpackb(
                header, ext_hook=lambda *_: None, option=ormsgpack.OPT_NON_STR_KEYS
            )
            if metadata.get("user_id") not in (None, ""):
                yield str(metadata["user_id"])


def _copies_in(
    tx: Transaction, thread: int, thread_ids: Mapping[int, str]
) -> Iterator[tuple[str, tuple[int, bytes, bool]]]:
    """Yield the source of each copy, with its number, its digest and whether it is a result."""
    sql = "SELECT first_item, body FROM checkpoint_blocks WHERE thread = ? AND first_item > ?"
    for start, payloads in _records(tx, sql, thread, 0):
        for number, payload in enumerate(payloads, start):
            data = payload[1] if payload else b""
            if (field := _SOURCE_FIELD.search(data)) and (copy_id := _COPY_ID.search(data)):
                length = field[1][0] & 31 if field[1] else int.from_bytes(field[2] or field[3])
                source = data[field.end() : field.end() + length].decode(errors="replace")
                yield source, (number, _digest(b"id " + copy_id[1]), False)
            if not (data.startswith(_TOOL_MESSAGE_START) and _MEMORY_BLOCK.search(data)):
                continue
            for note_id in _QUOTED_NOTE.findall(data):
                yield f"note {note_id.decode(errors='replace')}", (number, b"note", True)
            for row_id, quoted in _QUOTED_MESSAGE.findall(data):
                yield thread_ids.get(int(row_id), ""), (number, _digest(b"number " + quoted), True)


def _digest(key: bytes) -> bytes:
    return blake2b(key, digest_size=12).digest()


def _records(tx: Transaction, sql: str, thread: int, after: object) -> Iterator[tuple[Any, Any]]:
    """Yield the key and the decoded body of each row that is not encrypted or damaged."""
    while rows := tx.all(f"{sql} ORDER BY 1 LIMIT {_ROWS_PER_READ}", thread, after):
        for key, body in rows:
            try:
                record = decompress(body)
            except (zstandard.ZstdError, ValueError):
                continue
            yield key, record
        after = rows[-1][0]
