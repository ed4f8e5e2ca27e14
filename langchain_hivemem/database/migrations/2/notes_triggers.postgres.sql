-- As in notes_triggers.sqlite.sql.
CREATE FUNCTION learning_queue_thread_deleted() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    DELETE FROM learning_queue WHERE position IS NOT NULL AND claim IS NULL
        AND (failures > 0 OR held = 1) AND session = OLD.thread_id AND user_id = OLD.user_id;
    RETURN NULL;
END
$$;
CREATE TRIGGER learning_queue_thread_deleted AFTER DELETE OR UPDATE OF thread_id ON threads
    FOR EACH ROW EXECUTE FUNCTION learning_queue_thread_deleted();
