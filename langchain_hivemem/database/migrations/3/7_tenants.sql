-- Every record belongs to a tenant, which is empty for none. A user is a tenant and an id.
ALTER TABLE threads ADD COLUMN tenant_id TEXT NOT NULL DEFAULT '';
DROP INDEX threads_by_user;
CREATE INDEX threads_by_user ON threads (tenant_id, user_id, updated_at, id);
DROP INDEX threads_by_history;
CREATE INDEX threads_by_history ON threads (history_key, tenant_id, user_id, updated_at)
    WHERE history_key IS NOT NULL;

ALTER TABLE history_sessions ADD COLUMN tenant_id TEXT NOT NULL DEFAULT '';
DROP INDEX history_sessions_by_user;
CREATE INDEX history_sessions_by_user ON history_sessions (tenant_id, user_id);

ALTER TABLE artifacts ADD COLUMN tenant_id TEXT NOT NULL DEFAULT '';
DROP INDEX artifacts_by_user;
CREATE INDEX artifacts_by_user ON artifacts (tenant_id, user_id);

-- A message's digest includes its tenant, so the primary key needs no change.
ALTER TABLE learning_queue ADD COLUMN tenant_id TEXT NOT NULL DEFAULT '';
