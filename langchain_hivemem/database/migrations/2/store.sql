-- Postings that are too many to add or remove in one transaction, listed in parts. They are those
-- of a very large item while it is being indexed, or those that a deletion has left to be removed.
CREATE TABLE store_parts (
    item_id INTEGER NOT NULL,
    part INTEGER NOT NULL, -- Negative if the postings are to be removed, even from an item that stays.
    namespace_id INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    terms BLOB NOT NULL,
    PRIMARY KEY (item_id, part)
);
