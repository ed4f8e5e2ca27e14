"""The messages that wait to be learned from, in SQL, where they outlast a failure or a restart.

A worker claims some of one user's messages, and no other takes that user's meanwhile. The notes
that it makes commit together with the messages' removal, and only if the claim still holds. So
each message is learned once, and none of a user who was erased in between.
"""

import logging
import os
import secrets
import socket
from base64 import b64encode
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.clock import machine_now
from langchain_hivemem.core.lifecycle import Dataset, Record
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.database.sql import Sql
from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.utils.text import json_from_stored

logger = logging.getLogger(__name__)

PLAIN = "bytes"
"""The encoding of a message that is not encrypted."""

_LOCK = "learning"
_MINUTE = 60_000_000
_HOLD = 10 * _MINUTE  # How long a message waits for its run to end.
_CLAIM_LIFETIME = 10 * _MINUTE
_MESSAGE_LIFETIME = 7 * 24 * 60 * _MINUTE
_DIGEST_LIFETIME = 90 * 24 * 60 * _MINUTE
# So many failures are tried again at the next chance, ahead of the user's later messages.
_QUICK_RETRIES = 8
_BATCH_BYTES = 60_000
_WAITING = "project = ? AND position IS NOT NULL"


@dataclass(frozen=True)
class QueuedMessage:
    digest: bytes
    encoding: str
    data: bytes


@dataclass(frozen=True)
class Batch:
    """Messages of one session that a worker has claimed."""

    claim: str
    user_id: str | None
    session: str
    failures: int
    messages: Sequence[QueuedMessage]


class ClaimLost(HiveMemError):
    """A batch's user was erased, or another worker has taken it over."""


def now() -> int:
    return machine_now()  # Not a part's clock, which may stand still.


@dataclass(frozen=True)
class LearningQueue:
    """The queue of one project."""

    database: Database
    project: str

    def add(
        self,
        user_id: str | None,
        session: str,
        messages: Sequence[QueuedMessage],
        *,
        began: int | None,
        run_ended: bool,
    ) -> None:
        """Queue the messages that were not queued before. They are held until the run has ended."""
        at, user = now(), user_id or ""
        with self.database.write(_LOCK) as tx:
            lifecycle.check_not_erased(tx, user_id, began)
            last = tx.value(
                f"SELECT MAX(position) FROM learning_queue WHERE {_WAITING}", self.project
            )
            tx.run_many(
                "INSERT INTO learning_queue VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 1, 0, NULL, NULL)"
                " ON CONFLICT (user_id, digest) DO NOTHING",
                [
                    (user, m.digest, self.project, session, n, m.encoding, m.data, at, at + _HOLD)
                    for n, m in enumerate(messages, start=(last or 0) + 1)
                ],
            )
            if run_ended:
                tx.run(
                    f"UPDATE learning_queue SET held = 0, due_at = ? WHERE {_WAITING}"
                    " AND user_id = ? AND session = ? AND held = 1",
                    *(at, self.project, user, session),
                )

    def has_seen(self, user_id: str | None, message: QueuedMessage) -> bool:
        """Say whether a message waits in the queue, or was learned from."""
        with self.database.read() as tx:
            sql = "SELECT 1 FROM learning_queue WHERE user_id = ? AND digest = ?"
            return tx.value(sql, user_id or "", message.digest) is not None

    def is_empty(self) -> bool:
        with self.database.read() as tx:
            sql = f"SELECT 1 FROM learning_queue WHERE {_WAITING} LIMIT 1"
            return tx.value(sql, self.project) is None

    def has_unclaimed(self, due_by: int, encodings: Collection[str]) -> bool:
        """Say whether `claim` has a batch to give, now or when its user's other batch is done."""
        with self.database.read() as tx:
            return self._first(tx, "claim IS NULL", due_by, encodings) is not None

    def claim(self, due_by: int, encodings: Collection[str]) -> Batch | None:
        """Claim the oldest messages that are due, of a user whom nobody is learning from."""
        pid = os.getpid()
        claim = f"{socket.gethostname()} {pid} {_start_of(pid)} {secrets.token_hex(8)}"
        with self.database.write(_LOCK) as tx:
            self._release_abandoned(tx)
            idle = (
                "user_id NOT IN (SELECT user_id FROM learning_queue other WHERE"
                " other.project = own.project AND position IS NOT NULL AND claim IS NOT NULL)"
            )
            if not (first := self._first(tx, idle, due_by, encodings)):
                return None
            user, session, encoding, failures = first
            rows = tx.all(
                f"SELECT digest, message FROM learning_queue WHERE {_WAITING} AND user_id = ?"
                " AND session = ? AND encoding = ? AND due_at <= ?"
                # Messages that keep failing do not take newer ones down with them.
                f" AND {'failures >= ?' if failures >= _QUICK_RETRIES else 'failures < ?'}"
                " ORDER BY position LIMIT 200",
                *(self.project, user, session, encoding, due_by, _QUICK_RETRIES),
            )
            messages: list[QueuedMessage] = []
            size = 0
            for digest, data in rows:
                if (size := size + len(data)) > _BATCH_BYTES and messages:
                    break
                messages.append(QueuedMessage(digest, encoding, data))
            tx.run_in(
                "UPDATE learning_queue SET claim = ?, claimed_at = ?"
                " WHERE user_id = ? AND digest IN (...)",
                *(claim, now(), user),
                values=[message.digest for message in messages],
            )
        return Batch(claim, user or None, session, failures, messages)

    def finish(self, tx: Transaction, batch: Batch) -> None:
        """Drop a batch's text, in the transaction that saves its notes."""
        tx.lock(_LOCK)
        dropped = tx.run(
            "UPDATE learning_queue SET session = NULL, position = NULL, encoding = NULL,"
            " message = NULL, claim = NULL, claimed_at = NULL, due_at = ?"
            f" WHERE {_WAITING} AND claim = ?",
            *(now() + _DIGEST_LIFETIME, self.project, batch.claim),
        )
        if dropped != len(batch.messages):
            raise ClaimLost("these messages are no longer this worker's to learn from")

    def put_back(self, batch: Batch, due_by: int) -> None:
        """Release a batch that failed: until the next wake, or after many failures for longer."""
        slow = batch.failures + 1 - _QUICK_RETRIES
        due_at = due_by + 1 if slow < 0 else now() + _MINUTE * 2 ** min(slow, 10)
        with self.database.write(_LOCK) as tx:
            tx.run(
                "UPDATE learning_queue SET claim = NULL, claimed_at = NULL, due_at = ?,"
                f" failures = failures + 1 WHERE {_WAITING} AND claim = ?",
                *(due_at, self.project, batch.claim),
            )

    def _first(
        self, tx: Transaction, condition: str, due_by: int, encodings: Collection[str]
    ) -> tuple[Any, ...] | None:
        rows = tx.all_in(
            f"SELECT user_id, session, encoding, failures FROM learning_queue own WHERE {_WAITING}"
            f" AND due_at <= ? AND {condition} AND user_id NOT IN (SELECT user_id"
            f" FROM learning_queue WHERE {_WAITING} AND failures BETWEEN 1 AND ? AND due_at > ?)"
            " AND encoding IN (...) ORDER BY position LIMIT 1",
            *(self.project, due_by, self.project, _QUICK_RETRIES - 1, due_by),
            values=encodings,
        )
        return rows[0] if rows else None

    def _release_abandoned(self, tx: Transaction) -> None:
        claims = tx.all(
            f"SELECT DISTINCT claim, claimed_at FROM learning_queue WHERE {_WAITING}"
            " AND claim IS NOT NULL",
            self.project,
        )
        tx.run_in(
            f"UPDATE learning_queue SET claim = NULL, claimed_at = NULL WHERE {_WAITING}"
            " AND claim IN (...)",
            self.project,
            values=[claim for claim, at in claims if _is_abandoned(claim, at)],
        )


class QueueDataset(Dataset):
    """The rows of the queue. They are small, so they are deleted at once and never marked."""

    name = "learning"
    table = "learning_queue"
    key_column = "digest"
    lock = _LOCK
    batch_size = 2000
    is_counted = False

    def where(self, tx: Transaction, selection: Selection) -> Sql:
        return selection.where(
            {"user_id": "user_id = ?", "expired_at": "position IS NULL AND due_at < ?"}
        )

    def mark_deleted(self, tx: Transaction, selection: Selection, keys: Sequence[Any]) -> int:
        where, parameters = self.where(tx, selection)
        sql = f"DELETE FROM learning_queue WHERE {where} AND digest IN (...)"
        return tx.run_in(sql, *parameters, values=keys)

    def has_marked(self, tx: Transaction) -> bool:
        return False

    def purge(self, tx: Transaction) -> None:
        pass

    def export(self, selection: Selection) -> Iterator[Record]:
        after = b""
        while True:
            with self.storage.database.read() as tx:
                where, parameters = self.where(tx, selection)
                rows = tx.all(
                    "SELECT digest, project, session, queued_at, encoding, message"
                    f" FROM learning_queue WHERE {where} AND digest > ? ORDER BY digest LIMIT 500",
                    *parameters,
                    after,
                )
            if not rows:
                return
            after = rows[-1][0]
            for digest, project, session, queued_at, encoding, data in rows:
                at = datetime.fromtimestamp(queued_at / 1e6, UTC).isoformat()
                record = {"digest": digest.hex(), "project": project, "queued_at": at}
                if data is None:
                    yield {**record, "learned": True}
                    continue
                encrypted = {"encoding": encoding, "base64": b64encode(data).decode()}
                message = json_from_stored(data) if encoding == PLAIN else encrypted
                yield {**record, "learned": False, "session": session, "message": message}

    def sweep(self) -> None:
        """Delete old digests, and the messages that could not be learned from in a week."""
        if not self.storage.worker.is_due(self.name, at := now()):
            return
        lifecycle.delete_rows(self, Selection(Scope(), expired_at=at))
        with self.storage.database.write(_LOCK) as tx:
            sql = "DELETE FROM learning_queue WHERE position IS NOT NULL AND queued_at < ?"
            dropped = tx.run(sql, at - _MESSAGE_LIFETIME)
        if dropped:
            logger.warning(
                "%d messages could not be learned from in a week, and are dropped", dropped
            )


def _is_abandoned(claim: str, claimed_at: int) -> bool:
    """Say whether a claim is too old, or is that of a process on this host that is gone."""
    host, pid, started, _ = claim.rsplit(" ", 3)
    is_gone = host == socket.gethostname() and _start_of(int(pid)) != started
    return is_gone or claimed_at + _CLAIM_LIFETIME < now()


def _start_of(pid: int) -> str:
    """Return when a process began, or "" if it is gone. A restarted container reuses its ids."""
    import psutil  # type: ignore[import-untyped]

    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return str(round(process.create_time()))
    return ""
