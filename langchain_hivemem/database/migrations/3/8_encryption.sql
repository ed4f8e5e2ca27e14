-- An encrypted location has one row. `proof` is nothing, encrypted, which only its key decrypts.
CREATE TABLE encryption (
    salt BLOB NOT NULL,
    proof BLOB NOT NULL
);

-- An encrypted location's indexes are in memory. This saves a new process from embedding again.
CREATE TABLE encrypted_vectors (
    corpus TEXT NOT NULL,
    namespace_id INTEGER NOT NULL,
    source INTEGER NOT NULL, -- The id of a store item, or the number of a message.
    digest BLOB NOT NULL,    -- Keyed, of the model and the text.
    vectors BLOB NOT NULL,
    PRIMARY KEY (corpus, namespace_id, source, digest)
);
