-- Deleting a thread deletes its search index and its queued messages in code, not in triggers.
-- CASCADE drops the triggers that call these functions.
DROP FUNCTION conversation_rows_deleted, conversation_index_deleted, learning_queue_thread_deleted
    CASCADE;
