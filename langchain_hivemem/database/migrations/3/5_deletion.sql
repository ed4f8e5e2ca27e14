-- The users other than its owner who wrote to a thread, as a JSON array.
ALTER TABLE threads ADD COLUMN other_users TEXT;
CREATE INDEX threads_with_other_users ON threads (id) WHERE other_users IS NOT NULL;

-- The history key in the config of the run that stored an artifact.
ALTER TABLE artifacts ADD COLUMN history_key TEXT;

-- Which of a thread's items copy another thread or a note: replayed messages, and the results of
-- the memory tools. It is never encrypted.
CREATE TABLE copy_sources (
    thread INTEGER NOT NULL,
    link INTEGER NOT NULL, -- From 1 in each thread.
    source TEXT,           -- A thread_id, or 'note ID'. Empty once deleted, and NULL if unknown.
    body BLOB NOT NULL,    -- For each item: its number, a digest, and whether it is a tool's result.
    PRIMARY KEY (thread, link)
);
CREATE INDEX copy_sources_by_source ON copy_sources (source);

-- A turn is forgotten if one of its messages is listed. The ids of its replayed copies are too.
CREATE TABLE forgotten_messages (
    thread_id TEXT NOT NULL,
    digest BLOB NOT NULL,
    PRIMARY KEY (thread_id, digest)
) WITHOUT ROWID;
ALTER TABLE learning_queue ADD COLUMN turn_digest BLOB;

-- What was erased and when, so that no run in progress and no import brings it back.
CREATE TABLE erasures (
    digest BLOB PRIMARY KEY,
    erased_at INTEGER NOT NULL
) WITHOUT ROWID;
INSERT INTO erasures SELECT digest, erased_at FROM users WHERE erased_at IS NOT NULL;

-- The users whose data has been in the SQLite file since it was last vacuumed.
CREATE TABLE users_in_file (
    digest BLOB PRIMARY KEY
) WITHOUT ROWID;
INSERT INTO users_in_file SELECT digest FROM users WHERE has_traces = 1;
DROP TABLE users;

-- Each record that was imported, so that a repeated import does not restore a deleted one.
CREATE TABLE imported_records (
    digest BLOB PRIMARY KEY,
    changed_at INTEGER NOT NULL -- When the source had last changed it.
) WITHOUT ROWID;
