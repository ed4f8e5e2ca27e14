-- A session's user, and whether the history was given it (1) or took it from a run (0).
ALTER TABLE history_sessions ADD COLUMN user_id TEXT;
ALTER TABLE history_sessions ADD COLUMN is_user_given INTEGER NOT NULL DEFAULT 0;

-- A session expires `retention` after its newest message. `expires_at` only finds candidates,
-- because a worker of format 1 adds messages without moving it. It is 0 while a session is deleted.
ALTER TABLE history_sessions ADD COLUMN retention INTEGER;
ALTER TABLE history_sessions ADD COLUMN expires_at INTEGER;

-- Where the window was last cut, and the summary of what came before, as JSON.
ALTER TABLE history_sessions ADD COLUMN summary BLOB;

CREATE INDEX history_sessions_by_user ON history_sessions (user_id) WHERE user_id IS NOT NULL;
CREATE INDEX history_sessions_by_expiry ON history_sessions (expires_at)
    WHERE expires_at IS NOT NULL;
