-- Whoever deletes a thread or a checkpoint, with any version and no key, deletes its index too.

CREATE FUNCTION conversation_rows_deleted() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    UPDATE conversation_counters SET last_id = last_id + 1
    WHERE name = 'deletions' AND EXISTS (SELECT 1 FROM gone);
    IF TG_TABLE_NAME = 'threads' THEN
        DELETE FROM conversation_threads WHERE id = ANY (ARRAY(SELECT id FROM gone));
    ELSE
        DELETE FROM conversation_threads
        WHERE id = ANY (ARRAY(SELECT DISTINCT thread FROM gone)) AND pruning = 0;
    END IF;
    RETURN NULL;
END
$$;

CREATE TRIGGER conversation_thread_deleted AFTER DELETE ON threads
REFERENCING OLD TABLE AS gone FOR EACH STATEMENT EXECUTE FUNCTION conversation_rows_deleted();

CREATE TRIGGER conversation_checkpoint_deleted AFTER DELETE ON checkpoints
REFERENCING OLD TABLE AS gone FOR EACH STATEMENT EXECUTE FUNCTION conversation_rows_deleted();

CREATE FUNCTION conversation_index_deleted() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    logged BIGINT;
BEGIN
    WITH gone AS (
        DELETE FROM conversation_vectors
        WHERE item_id = ANY (ARRAY(SELECT id FROM conversation_items WHERE namespace_id = OLD.id))
        RETURNING model_id, id
    )
    INSERT INTO conversation_changes
    SELECT model_id,
           (SELECT last_id FROM conversation_counters WHERE name = 'vectors')
               + row_number() OVER (ORDER BY id),
           id, floor(random() * 4e18)
    FROM gone;
    GET DIAGNOSTICS logged = ROW_COUNT;
    UPDATE conversation_counters SET last_id = last_id + logged WHERE name = 'vectors';
    DELETE FROM conversation_postings WHERE namespace_id = OLD.id;
    DELETE FROM conversation_terms WHERE namespace_id = OLD.id;
    DELETE FROM conversation_items WHERE namespace_id = OLD.id;
    DELETE FROM conversation_namespaces WHERE id = OLD.id;
    RETURN NULL;
END
$$;

CREATE TRIGGER conversation_index_deleted AFTER DELETE ON conversation_threads
FOR EACH ROW EXECUTE FUNCTION conversation_index_deleted();
