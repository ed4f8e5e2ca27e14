-- A deleted thread takes along those of its messages that would stay in the learning queue: the
-- ones that failed, and the questions of runs that did not end. The rest are about to be learned.
CREATE TRIGGER learning_queue_thread_deleted AFTER DELETE ON threads
BEGIN
    DELETE FROM learning_queue WHERE position IS NOT NULL AND claim IS NULL
        AND (failures > 0 OR held = 1) AND session = OLD.thread_id
        -- As an expression, so that it reads the index of the few waiting rows and not the key.
        AND user_id || '' = OLD.user_id;
END;

-- A large thread first loses its id, and is then deleted in parts.
CREATE TRIGGER learning_queue_thread_renamed AFTER UPDATE OF thread_id ON threads
BEGIN
    DELETE FROM learning_queue WHERE position IS NOT NULL AND claim IS NULL
        AND (failures > 0 OR held = 1) AND session = OLD.thread_id
        AND user_id || '' = OLD.user_id;
END;
