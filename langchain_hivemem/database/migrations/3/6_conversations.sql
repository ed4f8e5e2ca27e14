-- For a list of chats. The title is encoded as the thread's content is. `title_source` is a
-- `TitleSource`. `paused_at` is the checkpoint at which the thread waits at an interrupt, or empty.
-- It and the title are NULL until an older thread is first listed or written.
ALTER TABLE threads ADD COLUMN title BLOB;
ALTER TABLE threads ADD COLUMN title_source INTEGER NOT NULL DEFAULT 0;
ALTER TABLE threads ADD COLUMN paused_at TEXT;

-- Sessions are searched and recalled as threads are. `revision` changes when stored messages do.
-- `run_thread_id` is the thread of the run that created a session with no owner under a hive.
ALTER TABLE history_sessions ADD COLUMN history_key TEXT;
ALTER TABLE history_sessions ADD COLUMN is_temporary INTEGER NOT NULL DEFAULT 0;
ALTER TABLE history_sessions ADD COLUMN run_thread_id TEXT;
ALTER TABLE history_sessions ADD COLUMN revision INTEGER NOT NULL DEFAULT 0;

-- What copy_sources is for threads: the tool results in sessions that quote a message or a note.
CREATE TABLE history_quotes (
    session INTEGER NOT NULL,
    position INTEGER NOT NULL,
    source TEXT NOT NULL,
    digest BLOB NOT NULL
);
CREATE INDEX history_quotes_by_session ON history_quotes (session, position);
CREATE INDEX history_quotes_by_source ON history_quotes (source);

-- The window of each node that calls a wrapped model, with its summary.
CREATE TABLE window_summaries (
    conversation INTEGER NOT NULL, -- A thread's id, or the negative of a session's.
    node TEXT NOT NULL,
    body BLOB NOT NULL,
    PRIMARY KEY (conversation, node)
);
