-- Messages to learn notes from. A row holds its message only until that is learned. Then it is
-- kept for a while without, so that the message is not queued again. Times are the machine's.
CREATE TABLE learning_queue (
    user_id TEXT NOT NULL, -- Empty for no user.
    digest BLOB NOT NULL, -- Of the project, and the message's id and text.
    project TEXT NOT NULL,
    session TEXT, -- NULL once learned, as are the next three.
    position INTEGER, -- The order of the waiting messages.
    encoding TEXT, -- What the run's serializer calls `message`: "bytes", unless it encrypts.
    message BLOB,
    queued_at INTEGER NOT NULL,
    due_at INTEGER NOT NULL, -- When it may be tried. Once learned, when the row may be deleted.
    held INTEGER NOT NULL, -- 1 until its run has ended.
    failures INTEGER NOT NULL,
    claim TEXT, -- The host, process and attempt that are learning it.
    claimed_at INTEGER,
    PRIMARY KEY (user_id, digest)
);
CREATE INDEX learning_queue_waiting ON learning_queue (project, position) WHERE position IS NOT NULL;
