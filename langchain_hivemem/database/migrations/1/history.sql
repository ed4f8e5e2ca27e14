-- A session's messages have the positions 0 to length - 1, with no gap.
CREATE TABLE history_sessions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    session_id TEXT NOT NULL UNIQUE,
    length INTEGER NOT NULL
);

-- `message` is JSON, as history/encoding.py describes it.
CREATE TABLE history_messages (
    session INTEGER NOT NULL,
    position INTEGER NOT NULL,
    added_at INTEGER NOT NULL,
    message BLOB NOT NULL,
    PRIMARY KEY (session, position)
);

CREATE INDEX history_messages_by_time ON history_messages (session, added_at, position);
