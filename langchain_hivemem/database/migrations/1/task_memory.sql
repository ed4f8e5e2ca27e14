CREATE TABLE artifacts (
    namespace TEXT PRIMARY KEY,
    memory TEXT NOT NULL,
    user_id TEXT,
    thread_id TEXT,
    tool TEXT,
    sealed INTEGER NOT NULL,
    media_type TEXT NOT NULL,
    size INTEGER NOT NULL,
    characters INTEGER,          -- NULL if it is not text.
    has_original INTEGER NOT NULL, -- Its bytes are not simply its text in UTF-8.
    created_at INTEGER NOT NULL,
    used_at INTEGER NOT NULL,
    retention INTEGER,
    expires_at INTEGER
);
CREATE INDEX artifacts_by_thread ON artifacts (thread_id) WHERE thread_id IS NOT NULL;
CREATE INDEX artifacts_by_user ON artifacts (user_id) WHERE user_id IS NOT NULL;
CREATE INDEX artifacts_by_expiry ON artifacts (expires_at) WHERE expires_at IS NOT NULL;

-- Each chunk is one zstd frame. A 'text' chunk holds 65,536 characters as UTF-8, so an offset
-- names its chunk. An 'original' chunk holds 65,536 bytes. The last of either may be shorter.
CREATE TABLE artifact_chunks (
    namespace TEXT NOT NULL,
    form TEXT NOT NULL,
    number INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (namespace, form, number)
);
