-- Whoever deletes a thread or a checkpoint, with any version and no key, deletes its index too.

CREATE TRIGGER conversation_thread_deleted AFTER DELETE ON threads
BEGIN
    UPDATE conversation_counters SET last_id = last_id + 1 WHERE name = 'deletions';
    DELETE FROM conversation_threads WHERE id = OLD.id;
END;

CREATE TRIGGER conversation_checkpoint_deleted AFTER DELETE ON checkpoints
BEGIN
    UPDATE conversation_counters SET last_id = last_id + 1 WHERE name = 'deletions';
    DELETE FROM conversation_threads WHERE id = OLD.thread AND pruning = 0;
END;

CREATE TRIGGER conversation_index_deleted AFTER DELETE ON conversation_threads
BEGIN
    INSERT INTO conversation_changes
    SELECT model_id,
           (SELECT last_id FROM conversation_counters WHERE name = 'vectors')
               + row_number() OVER (ORDER BY id),
           id, random() & 9223372036854775807
    FROM conversation_vectors
    WHERE item_id IN (SELECT id FROM conversation_items WHERE namespace_id = OLD.id);
    DELETE FROM conversation_vectors
    WHERE item_id IN (SELECT id FROM conversation_items WHERE namespace_id = OLD.id);
    UPDATE conversation_counters SET last_id = last_id + changes() WHERE name = 'vectors';
    DELETE FROM conversation_postings WHERE namespace_id = OLD.id;
    DELETE FROM conversation_terms WHERE namespace_id = OLD.id;
    DELETE FROM conversation_items WHERE namespace_id = OLD.id;
    DELETE FROM conversation_namespaces WHERE id = OLD.id;
END;
