-- A passage's words are in its own row, and are searched in memory. The next search fills them in.
ALTER TABLE conversation_items ADD COLUMN terms BLOB;
DROP TABLE conversation_postings;
DROP TABLE conversation_terms;

-- How many passages each thread has. The table is made again, as SQLite 3.34 cannot drop a column.
DROP TABLE conversation_namespaces;
CREATE TABLE conversation_namespaces (
    id INTEGER PRIMARY KEY,
    item_count INTEGER NOT NULL
);
INSERT INTO conversation_namespaces
SELECT namespace_id, COUNT(*) FROM conversation_items GROUP BY namespace_id;

-- New at each write to the thread. It tells a search which threads to look at again.
ALTER TABLE threads ADD COLUMN stamp INTEGER NOT NULL DEFAULT 0;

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
