-- Every kind of record is marked as deleted in the same way, and has '' for no user.
ALTER TABLE threads ADD COLUMN deleted_at INTEGER;
UPDATE threads SET deleted_at = 0 WHERE started = 0 AND updated_at = 0 AND retention = 1;
UPDATE threads SET user_source = 1 WHERE user_source = 0;
CREATE INDEX threads_deleted ON threads (deleted_at) WHERE deleted_at IS NOT NULL;

ALTER TABLE history_sessions ADD COLUMN deleted_at INTEGER;
ALTER TABLE history_sessions ADD COLUMN used_at INTEGER NOT NULL DEFAULT 0;
UPDATE history_sessions SET deleted_at = 0 WHERE expires_at = 0;
UPDATE history_sessions SET user_id = COALESCE(user_id, ''), used_at = COALESCE(
    (SELECT MAX(added_at) FROM history_messages WHERE session = history_sessions.id), 0
);
UPDATE history_sessions SET expires_at = used_at + retention;
CREATE INDEX history_sessions_deleted ON history_sessions (deleted_at) WHERE deleted_at IS NOT NULL;

ALTER TABLE artifacts ADD COLUMN deleted_at INTEGER;
UPDATE artifacts SET deleted_at = 0 WHERE memory = '' AND expires_at = 0;
UPDATE artifacts SET user_id = '' WHERE user_id IS NULL;
CREATE INDEX artifacts_deleted ON artifacts (deleted_at) WHERE deleted_at IS NOT NULL;

CREATE INDEX learning_queue_learned ON learning_queue (due_at) WHERE position IS NULL;

-- A running worker of format 1 does not check the format again. Its writes and deletions use
-- these names, so after this they fail instead of changing anything.
ALTER TABLE threads RENAME COLUMN secret TO digest_key;
ALTER TABLE history_sessions RENAME COLUMN length TO message_count;
ALTER TABLE artifacts RENAME COLUMN has_original TO has_original_bytes;
ALTER TABLE artifact_chunks RENAME TO artifact_content;
ALTER TABLE store_terms RENAME COLUMN items TO item_count;
ALTER TABLE store_namespaces RENAME COLUMN items TO item_count;
