"""Opening a thread to read or write it."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from langchain_hivemem.checkpoints.storage import deletion, queries
from langchain_hivemem.checkpoints.storage.cache import Cache
from langchain_hivemem.checkpoints.storage.codec import Codec, decoding
from langchain_hivemem.checkpoints.storage.queries import ThreadRow
from langchain_hivemem.checkpoints.storage.thread import Thread
from langchain_hivemem.clock import Clock
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.errors import ArgumentError


@dataclass(frozen=True)
class Origin:
    """What a new thread begins with."""

    history_key: str | None
    user_id: str
    retention: int | None


@dataclass(frozen=True)
class Storage:
    database: Database
    clock: Clock
    cache: Cache
    codec: Codec

    @contextmanager
    def existing(self, thread_id: str, *, write: bool = False) -> Iterator[Thread | None]:
        """Open a thread, or give None if there is none or its retention has run out."""
        now, lock = self.clock.now(), deletion.lock_name(thread_id)
        with (
            decoding(thread_id),
            self.database.write(lock) if write else self.database.read() as tx,
        ):
            row = queries.thread(tx, thread_id)
            if row is None or row.has_expired(now):
                yield None
                return
            yield (thread := Thread(tx, row, self.cache, self.codec, now))
            thread.finish()

    @contextmanager
    def saving(
        self, thread_id: str, origin: Origin, continues: tuple[str, str] | None
    ) -> Iterator[Thread]:
        """Open a thread for a run to write to, or create it.

        `continues` is the namespace and id of the checkpoint that the run builds on. A thread that
        has it is in use, even if its retention ran out during the run.
        """
        now = self.clock.now()
        with decoding(thread_id), self.database.write(deletion.lock_name(thread_id)) as tx:
            row = _live_row(tx, thread_id, now, continues)
            if row is None:
                secret = self.codec.seal(self.codec.dumps(secrets.token_hex(16)))
                row = ThreadRow(
                    *(0, thread_id, origin.history_key, origin.user_id),
                    created_at=now,
                    updated_at=now,
                    retention=origin.retention,
                    started=0,
                    secret=secret,
                    revision=0,
                )
                row = replace(row, id=queries.insert_thread(tx, row))
            yield (thread := Thread(tx, row, self.cache, self.codec, now))
            thread.finish()

    def copy(self, source_id: str, target_id: str) -> None:
        """Copy a thread whole, with its history key, user and times."""
        now = self.clock.now()
        with self.database.write() as tx:
            for thread_id in sorted({source_id, target_id}):
                tx.lock(deletion.lock_name(thread_id))
            if (source := _live_row(tx, source_id, now)) is None:
                return
            if _live_row(tx, target_id, now):
                raise ArgumentError(
                    f"thread {target_id!r} exists already; copy to a new id, or delete it first"
                )
            copy = replace(source, thread_id=target_id, updated_at=now)
            queries.copy_content(tx, source.id, queries.insert_thread(tx, copy))


def _live_row(
    tx: Transaction, thread_id: str, now: int, continues: tuple[str, str] | None = None
) -> ThreadRow | None:
    row = queries.thread(tx, thread_id)
    if (
        row
        and row.has_expired(now)
        and not (continues and queries.checkpoint(tx, row.id, *continues))
    ):
        deletion.delete_rows(tx, [row], now)
        return None
    return row
