-- Passages get the columns of store items, so that one indexer serves both. Their vectors are kept.
-- Their postings are rebuilt by the next search, which also fills in `terms`.
ALTER TABLE conversation_items ADD COLUMN terms BLOB;
ALTER TABLE conversation_items ADD COLUMN pending INTEGER NOT NULL DEFAULT 1;
ALTER TABLE conversation_items ADD COLUMN deleted_at INTEGER;
DELETE FROM conversation_postings;
DELETE FROM conversation_terms;

-- Chroma does not index conversations. 1: it may still hold a collection for this model, which
-- the next erase drops.
DROP TABLE conversation_changes;
ALTER TABLE conversation_models ADD COLUMN has_collection INTEGER NOT NULL DEFAULT 0;
UPDATE conversation_models SET has_collection = 1;

-- One table of id counters, each named after its table.
ALTER TABLE store_counters RENAME TO counters;
UPDATE counters SET name = 'store_' || name;
INSERT INTO counters
SELECT 'conversation_' || name, last_id FROM conversation_counters WHERE name <> 'deletions';
DROP TABLE conversation_counters;

-- How far each thread has been copied into conversation_items.
CREATE TABLE conversation_versions (
    id INTEGER PRIMARY KEY,     -- The thread's.
    version TEXT NOT NULL,      -- The version that is fully copied, or empty.
    messages_key TEXT NOT NULL,
    stamp INTEGER NOT NULL,     -- Random, and new at each change.
    numbers BLOB                -- The messages that have been copied or skipped, in order.
);
-- With no `numbers`, the next search reads each thread again. That adds its tool results and the
-- user's statements, and keeps the passages that it has, with their vectors.
INSERT INTO conversation_versions (id, version, messages_key, stamp)
SELECT id, '', messages_key, stamp FROM conversation_threads;
DROP TABLE conversation_threads;

CREATE INDEX conversation_items_pending ON conversation_items (deleted_at, namespace_id, id)
    WHERE pending = 1;
