-- Items are indexed after they are written. `pending` is 1 while the keyword index has work to do
-- for a row: adding its postings or, if `deleted_at` is set, removing them along with the row.
ALTER TABLE store_items ADD COLUMN pending INTEGER NOT NULL DEFAULT 0;
ALTER TABLE store_items ADD COLUMN deleted_at INTEGER;

-- Index an item again if it has format 1's terms, was only partly indexed, or is far past the limit
-- on an item's terms. The term '=v2' marks the items that format 2 indexed completely.
UPDATE store_items SET pending = 1, terms = CAST('' AS BLOB)
WHERE LENGTH(terms) > 1000000
    OR id IN (SELECT item_id FROM store_parts)
    OR NOT EXISTS (
        SELECT 1 FROM store_postings posting
        WHERE posting.namespace_id = store_items.namespace_id AND posting.term = '=v2'
            AND posting.created_at = store_items.created_at AND posting.item_id = store_items.id
    );

-- Remove those items' postings, and finish the deletions that were listed in store_parts.
DELETE FROM store_postings WHERE NOT EXISTS (
    SELECT 1 FROM store_items item WHERE item.id = store_postings.item_id AND item.pending = 0
);
DELETE FROM store_terms;
INSERT INTO store_terms
SELECT namespace_id, term, COUNT(*) FROM store_postings GROUP BY namespace_id, term;

INSERT INTO store_changes
SELECT model_id,
       (SELECT last_id FROM store_counters WHERE name = 'vectors') + row_number() OVER (ORDER BY id),
       id, id
FROM store_vectors WHERE NOT EXISTS (SELECT 1 FROM store_items item WHERE item.id = item_id);
UPDATE store_counters SET last_id = last_id + (
    SELECT COUNT(*) FROM store_vectors
    WHERE NOT EXISTS (SELECT 1 FROM store_items item WHERE item.id = item_id)
) WHERE name = 'vectors';
DELETE FROM store_vectors WHERE NOT EXISTS (SELECT 1 FROM store_items item WHERE item.id = item_id);
DROP TABLE store_parts;

CREATE INDEX store_items_pending ON store_items (deleted_at, namespace_id, id) WHERE pending = 1;
