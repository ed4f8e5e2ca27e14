-- The store. Notes are items in it. Every write holds one lock, so ids are in commit order.

CREATE TABLE store_counters (
    name TEXT PRIMARY KEY,
    last_id INTEGER NOT NULL
);
INSERT INTO store_counters VALUES ('namespaces', 0), ('items', 0), ('vectors', 0);

-- A namespace lasts as long as it holds an item.
CREATE TABLE store_namespaces (
    id INTEGER PRIMARY KEY,
    path BLOB NOT NULL UNIQUE, -- Each label, followed by a period.
    items INTEGER NOT NULL,
    length INTEGER NOT NULL -- The sum of its items' lengths.
);

-- An overwritten item gets a new id, so nothing made from an id is ever out of date.
CREATE TABLE store_items (
    id INTEGER PRIMARY KEY,
    namespace_id INTEGER NOT NULL,
    key BLOB NOT NULL,
    created_at INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    ttl INTEGER,
    expires_at INTEGER,
    length INTEGER NOT NULL, -- How many words it is found under, repeats included.
    value BLOB NOT NULL, -- A JSON object.
    texts BLOB, -- A JSON array of the texts to embed, if there are any.
    terms BLOB NOT NULL, -- The terms of its postings, with spaces between them.
    UNIQUE (namespace_id, key)
);
CREATE INDEX store_items_by_update ON store_items (namespace_id, id);
CREATE INDEX store_items_by_creation ON store_items (namespace_id, created_at, id);
CREATE INDEX store_items_by_expiry ON store_items (expires_at) WHERE expires_at IS NOT NULL;

-- The keyword index. It is plain tables so that BM25 is the same on both databases, and counts
-- only the namespaces that are searched. A term is a word, or the tag of a field's value.
CREATE TABLE store_postings (
    namespace_id INTEGER NOT NULL,
    term TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    item_id INTEGER NOT NULL,
    repeats INTEGER NOT NULL,
    length INTEGER NOT NULL,
    -- The last two are in the key so that PostgreSQL can score from the index alone.
    PRIMARY KEY (namespace_id, term, created_at, item_id, repeats, length)
) WITHOUT ROWID;

CREATE TABLE store_terms (
    namespace_id INTEGER NOT NULL,
    term TEXT NOT NULL,
    items INTEGER NOT NULL,
    PRIMARY KEY (namespace_id, term)
) WITHOUT ROWID;

CREATE TABLE store_models (
    id INTEGER PRIMARY KEY, -- Random. It names the model's Chroma collection, among any others.
    name TEXT NOT NULL,
    dimensions INTEGER NOT NULL,
    probe BLOB NOT NULL, -- Its vector for a fixed text, or nothing if the name tells it apart.
    embedded_through INTEGER NOT NULL -- No item up to this id lacks its vectors.
);

CREATE TABLE store_vectors (
    id INTEGER PRIMARY KEY,
    model_id INTEGER NOT NULL,
    item_id INTEGER NOT NULL,
    vector BLOB NOT NULL -- Little-endian float32, of unit length.
);
CREATE INDEX store_vectors_by_item ON store_vectors (item_id, model_id, id);

-- A row for each vector that was added or removed. Each Chroma index follows this log.
CREATE TABLE store_changes (
    model_id INTEGER NOT NULL,
    id INTEGER NOT NULL,
    vector_id INTEGER NOT NULL,
    stamp INTEGER NOT NULL, -- Random. An index whose last change has another one starts again.
    PRIMARY KEY (model_id, id)
) WITHOUT ROWID;
