CREATE TABLE threads (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    thread_id TEXT NOT NULL UNIQUE,
    history_key TEXT,
    user_id TEXT NOT NULL,          -- Empty for no user.
    created_at INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    retention INTEGER,
    started INTEGER NOT NULL,       -- 1 once the root graph has a checkpoint.
    secret BLOB NOT NULL,           -- Keys the digests of its items. Encrypted with the rest.
    revision INTEGER NOT NULL       -- Random, and new whenever its blocks change.
);

CREATE INDEX threads_by_history ON threads (history_key, user_id, updated_at)
    WHERE history_key IS NOT NULL;

CREATE INDEX threads_by_expiry ON threads ((updated_at + retention)) WHERE retention IS NOT NULL;

-- No foreign keys: a task's writes can arrive before their checkpoint.
CREATE TABLE checkpoints (
    thread INTEGER NOT NULL,
    namespace TEXT NOT NULL,
    checkpoint_id TEXT NOT NULL,
    parent_id TEXT,
    run_id TEXT,
    hidden INTEGER NOT NULL,        -- 1: deleted, but a delta channel is rebuilt through it.
    body BLOB NOT NULL,
    PRIMARY KEY (thread, namespace, checkpoint_id)
) WITHOUT ROWID;

CREATE INDEX checkpoints_by_run ON checkpoints (run_id) WHERE run_id IS NOT NULL;

CREATE TABLE checkpoint_writes (
    thread INTEGER NOT NULL,
    namespace TEXT NOT NULL,
    checkpoint_id TEXT NOT NULL,
    task_id TEXT NOT NULL,
    attempt INTEGER NOT NULL,       -- From 0. A task that is resumed or retried writes again.
    body BLOB NOT NULL,
    PRIMARY KEY (thread, namespace, checkpoint_id, task_id, attempt)
) WITHOUT ROWID;

-- A thread's messages and larger values, numbered from 1. A block holds consecutive ones.
CREATE TABLE checkpoint_blocks (
    thread INTEGER NOT NULL,
    first_item INTEGER NOT NULL,
    labels BLOB NOT NULL,
    body BLOB NOT NULL,
    PRIMARY KEY (thread, first_item)
);

CREATE TABLE checkpoint_transcripts (
    thread INTEGER NOT NULL,
    namespace TEXT NOT NULL,
    transcript_id TEXT NOT NULL,
    body BLOB NOT NULL,
    PRIMARY KEY (thread, namespace, transcript_id)
) WITHOUT ROWID;

-- Keeps a run that was still going from writing a deleted thread back.
CREATE TABLE deleted_threads (
    thread_digest BLOB PRIMARY KEY,
    last_checkpoint_id TEXT NOT NULL,
    deleted_at INTEGER NOT NULL
) WITHOUT ROWID;
