-- 1: never replayed, searched or learned from.
ALTER TABLE threads ADD COLUMN is_temporary INTEGER NOT NULL DEFAULT 0;

-- How the thread came by its user: a `UserSource`.
ALTER TABLE threads ADD COLUMN user_source INTEGER NOT NULL DEFAULT 0;

CREATE INDEX threads_by_user ON threads (user_id);
