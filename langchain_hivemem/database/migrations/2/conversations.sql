-- The search index of conversations. It is derived from the threads, behind their writes, and has
-- the store's tables: a namespace is a thread, and an item is a passage of a message.

-- Every write to the index first updates 'deletions', whose row is then its lock. The triggers
-- count in it how often checkpoints were deleted.
CREATE TABLE conversation_counters (
    name TEXT PRIMARY KEY,
    last_id INTEGER NOT NULL
);
INSERT INTO conversation_counters VALUES ('items', 0), ('vectors', 0), ('deletions', 0);

-- Deleting a row deletes all that the index holds of its thread.
CREATE TABLE conversation_threads (
    id INTEGER PRIMARY KEY,
    version TEXT NOT NULL,      -- Of the thread that was read, and of the way it was indexed.
    complete INTEGER NOT NULL,  -- 0: some messages of that version are still to be indexed.
    messages_key TEXT NOT NULL,
    stamp INTEGER NOT NULL,     -- Random, and new at each change.
    pruning INTEGER NOT NULL,   -- 1 inside a transaction that deletes checkpoints and their items.
    numbers BLOB NOT NULL       -- The messages that have been dealt with, in the thread's order.
);

CREATE TABLE conversation_namespaces (
    id INTEGER PRIMARY KEY,
    items INTEGER NOT NULL,
    length INTEGER NOT NULL
);

CREATE TABLE conversation_items (
    id INTEGER PRIMARY KEY,
    namespace_id INTEGER NOT NULL,
    number INTEGER NOT NULL,    -- The message's number in its thread.
    start INTEGER NOT NULL,     -- The passage's characters in the message's text.
    stop INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    length INTEGER NOT NULL,
    traits INTEGER NOT NULL,    -- Flags, as checkpoints/search/passages.py gives them.
    speaker BLOB NOT NULL,      -- The message's name, if it has one.
    id_digest INTEGER NOT NULL, -- Of the message's id, or 0.
    text_digest INTEGER NOT NULL,
    texts BLOB NOT NULL         -- A JSON array of the one text to embed.
);
CREATE INDEX conversation_items_by_thread ON conversation_items (namespace_id, number);

CREATE TABLE conversation_postings (
    namespace_id INTEGER NOT NULL,
    term TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    item_id INTEGER NOT NULL,
    repeats INTEGER NOT NULL,
    length INTEGER NOT NULL,
    PRIMARY KEY (namespace_id, term, created_at, item_id, repeats, length)
) WITHOUT ROWID;

CREATE TABLE conversation_terms (
    namespace_id INTEGER NOT NULL,
    term TEXT NOT NULL,
    items INTEGER NOT NULL,
    PRIMARY KEY (namespace_id, term)
) WITHOUT ROWID;

CREATE TABLE conversation_models (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    dimensions INTEGER NOT NULL,
    probe BLOB NOT NULL,
    embedded_through INTEGER NOT NULL
);

CREATE TABLE conversation_vectors (
    id INTEGER PRIMARY KEY,
    model_id INTEGER NOT NULL,
    item_id INTEGER NOT NULL,
    vector BLOB NOT NULL
);
CREATE INDEX conversation_vectors_by_item ON conversation_vectors (item_id, model_id, id);

CREATE TABLE conversation_changes (
    model_id INTEGER NOT NULL,
    id INTEGER NOT NULL,
    vector_id INTEGER NOT NULL,
    stamp INTEGER NOT NULL,
    PRIMARY KEY (model_id, id)
) WITHOUT ROWID;
