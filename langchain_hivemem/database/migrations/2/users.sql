-- What erasing a user needs to know. It holds a digest of the id, which may be personal.
CREATE TABLE users (
    digest BLOB PRIMARY KEY,
    has_traces INTEGER NOT NULL, -- 1: their data has been in the file since its last rewrite.
    erased_at INTEGER            -- A run that began before this stores nothing.
) WITHOUT ROWID;
