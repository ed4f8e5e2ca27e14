"""The queue of messages to learn from. It is a SQL table, so it survives failures and restarts.

A job claims a batch of one user's messages. Until it is done, no other job takes any message of
that user. The job's notes commit in the same transaction that removes the messages, and only if
its claim is still valid. So each message is learned once, and never after it was deleted.

A row is *waiting* while it has a `position`. After its message is learned, the row keeps only a
digest, which stops the same message from being queued again.
"""

import logging
import os
import secrets
import socket
from base64 import b64encode
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from langchain_hivemem.core import forgotten, lifecycle
from langchain_hivemem.core.clock import machine_now
from langchain_hivemem.core.forgotten import LEARNING_LOCK
from langchain_hivemem.core.lifecycle import Dataset, Record
from langchain_hivemem.core.scope import NO_TENANT, NO_USER, Scope, Selection
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.database.sql import Sql
from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.utils.text import json_from_stored

logger = logging.getLogger(__name__)

UNENCRYPTED = "bytes"
"""The encoding of a message that is not encrypted."""

_MINUTE = 60_000_000
_DAY = 24 * 60 * _MINUTE
_MAX_HOLD = 10 * _MINUTE  # How long a message waits for its run to end.
_CLAIM_LIFETIME = 10 * _MINUTE
_MESSAGE_LIFETIME = 7 * _DAY
_DIGEST_LIFETIME = 90 * _DAY
# Until a batch has failed this often, the next job retries it, and its user's later messages wait.
_QUICK_RETRIES = 8
_MAX_BACKOFF_DOUBLINGS = 10
# An unusable reply is paid for, and is likely to recur, so it counts as this many failures.
_FAILURES_PER_UNUSABLE_REPLY = 2
# Each failure halves a batch, up to this often, in case it is too much for the model.
_MAX_BATCH_HALVINGS = 4
_MAX_BATCH_BYTES = 60_000
_MAX_BATCH_MESSAGES = 200
_EXPORT_PAGE_SIZE = 500

_WAITING = "project = ? AND position IS NOT NULL"

# The claims that this process is working on. If the database is down, a claim cannot be released,
# so any other claim of this process is abandoned.
_active_claims: set[str] = set()


@dataclass(frozen=True)
class QueuedMessage:
    digest: bytes
    encoding: str
    data: bytes
    turn_digest: bytes = b""
    """Identifies the first message of its turn, so that forgetting the turn deletes it."""


@dataclass(frozen=True)
class ClaimedBatch:
    """Messages of one user and one session that a job has claimed."""

    claim: str
    scope: Scope
    session: str
    failures: int
    messages: Sequence[QueuedMessage]

    @property
    def has_quick_retries(self) -> bool:
        return self.failures < _QUICK_RETRIES


@dataclass(frozen=True)
class _NextMessage:
    tenant_id: str
    user_id: str
    session: str
    encoding: str
    failures: int


class ClaimLost(HiveMemError):
    """A batch's messages were deleted, or another job has claimed them."""


def now() -> int:
    """Return the time for the queue. A part's clock is not used, because it may not advance."""
    return machine_now()


@dataclass(frozen=True)
class LearningQueue:
    """The queue of one project."""

    database: Database
    project: str

    def add(
        self, scope: Scope, session: str, messages: Sequence[QueuedMessage], *, run_ended: bool
    ) -> None:
        """Queue the messages that were not queued before. They are held until a run has ended."""
        queued_at = now()
        user_id, tenant_id = scope.user_id or NO_USER, scope.tenant_id or NO_TENANT
        with self.database.write(LEARNING_LOCK) as tx:
            lifecycle.check_not_erased(tx, QueueDataset.name, scope, scope.started_at)
            forgotten_turns = forgotten.read(tx, [session])[session]
            messages = [m for m in messages if m.turn_digest not in forgotten_turns]
            last_position = tx.value(
                f"SELECT MAX(position) FROM learning_queue WHERE {_WAITING}", self.project
            )
            tx.run_many(
                """INSERT INTO learning_queue (user_id, digest, project, session, position,
                       encoding, message, queued_at, due_at, held, failures, turn_digest, tenant_id)
                   VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 1, 0, ?, ?)
                   ON CONFLICT (user_id, digest) DO NOTHING""",
                [
                    (
                        user_id,
                        message.digest,
                        self.project,
                        session,
                        position,
                        message.encoding,
                        tx.cipher.encrypt(message.data),
                        queued_at,
                        queued_at + _MAX_HOLD,
                        tx.cipher.encrypt(message.turn_digest),
                        tenant_id,
                    )
                    for position, message in enumerate(messages, start=(last_position or 0) + 1)
                ],
            )
            if run_ended:
                tx.run(
                    f"""UPDATE learning_queue SET held = 0, due_at = ?
                        WHERE {_WAITING} AND tenant_id = ? AND user_id = ? AND session = ?
                            AND held = 1""",
                    queued_at,
                    self.project,
                    tenant_id,
                    user_id,
                    session,
                )

    def contains(self, scope: Scope, message: QueuedMessage) -> bool:
        """Return whether the caller's message is waiting in the queue, or has been learned."""
        with self.database.read() as tx:
            sql = "SELECT 1 FROM learning_queue WHERE user_id = ? AND digest = ?"
            return tx.value(sql, scope.user_id or NO_USER, message.digest) is not None

    def is_empty(self) -> bool:
        with self.database.read() as tx:
            sql = f"SELECT 1 FROM learning_queue WHERE {_WAITING} LIMIT 1"
            return tx.value(sql, self.project) is None

    def has_unclaimed(self, due_by: int, encodings: Collection[str]) -> bool:
        """Return whether a message can be claimed, at least once its user's other batch is done."""
        with self.database.read() as tx:
            return self._next_message(tx, "claim IS NULL", due_by, encodings) is not None

    @contextmanager
    def claim(self, due_by: int, encodings: Collection[str]) -> Iterator[ClaimedBatch | None]:
        """Claim the oldest messages that are due, from a user who has no claimed messages.

        Only messages in one of `encodings` are claimed, because the caller cannot decrypt others.
        """
        pid = os.getpid()
        claim = f"{socket.gethostname()} {pid} {_process_start(pid)} {secrets.token_hex(8)}"
        _active_claims.add(claim)
        try:
            yield self._claim(claim, due_by, encodings)
        finally:
            _active_claims.discard(claim)

    def _claim(self, claim: str, due_by: int, encodings: Collection[str]) -> ClaimedBatch | None:
        user_has_no_claim = """(tenant_id, user_id) NOT IN (
            SELECT tenant_id, user_id FROM learning_queue other
            WHERE other.project = candidate.project AND position IS NOT NULL AND claim IS NOT NULL
        )"""
        with self.database.write(LEARNING_LOCK) as tx:
            self._release_abandoned(tx)
            if not (first := self._next_message(tx, user_has_no_claim, due_by, encodings)):
                return None
            messages = self._read_batch(tx, first, due_by)
            tx.run_in(
                """UPDATE learning_queue SET claim = ?, claimed_at = ?
                   WHERE user_id = ? AND digest IN (...)""",
                claim,
                now(),
                first.user_id,
                values=[message.digest for message in messages],
            )
        return ClaimedBatch(
            claim=claim,
            scope=Scope(first.user_id or None, first.tenant_id or None).restricted(),
            session=first.session,
            failures=first.failures,
            messages=messages,
        )

    def finish(self, tx: Transaction, batch: ClaimedBatch) -> None:
        """Delete a batch's text. Call this in the transaction that saves the batch's notes."""
        tx.lock(LEARNING_LOCK)
        updated = tx.run(
            f"""UPDATE learning_queue
                SET session = NULL, position = NULL, encoding = NULL, message = NULL,
                    claim = NULL, claimed_at = NULL, turn_digest = NULL, due_at = ?
                WHERE {_WAITING} AND claim = ?""",
            now() + _DIGEST_LIFETIME,
            self.project,
            batch.claim,
        )
        if updated != len(batch.messages):
            raise ClaimLost("these messages were deleted, or another job has claimed them")

    def release(self, batch: ClaimedBatch) -> None:
        with self.database.write(LEARNING_LOCK) as tx:
            sql = f"UPDATE learning_queue SET claim = NULL, claimed_at = NULL WHERE {_WAITING}"
            tx.run(f"{sql} AND claim = ?", self.project, batch.claim)

    def release_failed(self, batch: ClaimedBatch, due_by: int, *, was_answered: bool) -> None:
        """Release a batch for the next job. After many failures, back off exponentially."""
        failures = _FAILURES_PER_UNUSABLE_REPLY if was_answered else 1
        doublings = batch.failures + failures - _QUICK_RETRIES
        if doublings < 0:
            due_at = due_by + 1
        else:
            due_at = now() + _MINUTE * 2 ** min(doublings, _MAX_BACKOFF_DOUBLINGS)
        with self.database.write(LEARNING_LOCK) as tx:
            tx.run(
                f"""UPDATE learning_queue
                    SET claim = NULL, claimed_at = NULL, due_at = ?, failures = failures + ?
                    WHERE {_WAITING} AND claim = ?""",
                due_at,
                failures,
                self.project,
                batch.claim,
            )

    def _next_message(
        self, tx: Transaction, condition: str, due_by: int, encodings: Collection[str]
    ) -> _NextMessage | None:
        """Return the oldest message that is due and meets a condition.

        A user who is waiting for a quick retry is skipped, so that their messages stay in order.
        """
        rows = tx.all_in(
            f"""SELECT tenant_id, user_id, session, encoding, failures FROM learning_queue candidate
                WHERE {_WAITING} AND due_at <= ? AND {condition}
                    AND (tenant_id, user_id) NOT IN (
                        SELECT tenant_id, user_id FROM learning_queue
                        WHERE {_WAITING} AND failures BETWEEN 1 AND ? AND due_at > ?
                    )
                    AND encoding IN (...)
                ORDER BY position LIMIT 1""",
            self.project,
            due_by,
            self.project,
            _QUICK_RETRIES - 1,
            due_by,
            values=encodings,
        )
        return _NextMessage(*rows[0]) if rows else None

    def _read_batch(self, tx: Transaction, first: _NextMessage, due_by: int) -> list[QueuedMessage]:
        """Return the messages that are learned in the same model call as `first`."""
        # Messages that keep failing get their own batch, so that newer ones do not fail with them.
        same_stage = "failures >= ?" if first.failures >= _QUICK_RETRIES else "failures < ?"
        rows = tx.all(
            f"""SELECT digest, message FROM learning_queue
                WHERE {_WAITING} AND tenant_id = ? AND user_id = ? AND session = ?
                    AND encoding = ? AND due_at <= ? AND {same_stage}
                ORDER BY position LIMIT {_MAX_BATCH_MESSAGES}""",
            self.project,
            first.tenant_id,
            first.user_id,
            first.session,
            first.encoding,
            due_by,
            _QUICK_RETRIES,
        )
        messages: list[QueuedMessage] = []
        size, max_size = 0, _MAX_BATCH_BYTES >> min(first.failures, _MAX_BATCH_HALVINGS)
        for digest, data in rows:
            size += len(data)
            if messages and size > max_size:
                break
            messages.append(QueuedMessage(digest, first.encoding, tx.cipher.decrypt(data)))
        return messages

    def _release_abandoned(self, tx: Transaction) -> None:
        claims = tx.all(
            f"""SELECT DISTINCT claim, claimed_at FROM learning_queue
                WHERE {_WAITING} AND claim IS NOT NULL""",
            self.project,
        )
        tx.run_in(
            f"""UPDATE learning_queue SET claim = NULL, claimed_at = NULL
                WHERE {_WAITING} AND claim IN (...)""",
            self.project,
            values=[claim for claim, claimed_at in claims if _is_abandoned(claim, claimed_at)],
        )


class QueueDataset(Dataset):
    """The rows of the queue. They are small, so they are deleted at once and never marked."""

    name = "learning"
    table = "learning_queue"
    key_column = "digest"
    lock = LEARNING_LOCK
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
        last_digest = b""
        while True:
            with self.storage.database.read() as tx:
                where, parameters = self.where(tx, selection)
                rows = tx.all(
                    f"""SELECT digest, project, session, queued_at, encoding, message
                        FROM learning_queue WHERE {where} AND digest > ?
                        ORDER BY digest LIMIT {_EXPORT_PAGE_SIZE}""",
                    *parameters,
                    last_digest,
                )
            if not rows:
                return
            for digest, project, session, queued_at, encoding, data in rows:
                record = {
                    "digest": digest.hex(),
                    "project": project,
                    "queued_at": datetime.fromtimestamp(queued_at / 1e6, UTC).isoformat(),
                    "learned": data is None,
                }
                if data is not None:
                    message = _export_message(encoding, tx.cipher.decrypt(data))
                    record.update(session=session, message=message)
                yield record
                last_digest = digest

    def sweep(self) -> None:
        """Delete old digests, and the messages that could not be learned within a week."""
        current_time = now()
        if not self.storage.worker.is_due(self.name, current_time):
            return
        lifecycle.mark_and_purge(self, Selection(Scope(), expired_at=current_time))
        with self.storage.database.write(LEARNING_LOCK) as tx:
            sql = "DELETE FROM learning_queue WHERE position IS NOT NULL AND queued_at < ?"
            deleted = tx.run(sql, current_time - _MESSAGE_LIFETIME)
        if deleted:
            logger.warning(
                "%d messages could not be learned from within a week, and were deleted", deleted
            )


def _export_message(encoding: str, data: bytes) -> object:
    if encoding == UNENCRYPTED:
        return json_from_stored(data)
    return {"encoding": encoding, "base64": b64encode(data).decode()}


def _is_abandoned(claim: str, claimed_at: int) -> bool:
    """Return whether a claim has expired, or belongs to a job on this host that has ended."""
    host, pid, process_start, _ = claim.rsplit(" ", 3)
    has_ended = host == socket.gethostname() and (
        _process_start(int(pid)) != process_start
        or (int(pid) == os.getpid() and claim not in _active_claims)
    )
    return has_ended or claimed_at + _CLAIM_LIFETIME < now()


def _process_start(pid: int) -> str:
    """Return when a process started, or "" if it has ended.

    A pid alone does not identify a process, because a restarted container reuses its pids.
    """
    import psutil  # type: ignore[import-untyped]

    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return str(round(process.create_time()))
    return ""
