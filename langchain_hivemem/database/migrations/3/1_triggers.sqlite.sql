-- Deleting a thread deletes its search index and its queued messages in code, not in triggers.
DROP TRIGGER conversation_thread_deleted;
DROP TRIGGER conversation_checkpoint_deleted;
DROP TRIGGER conversation_index_deleted;
DROP TRIGGER learning_queue_thread_deleted;
DROP TRIGGER learning_queue_thread_renamed;
