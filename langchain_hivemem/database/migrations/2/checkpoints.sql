-- 1: never replayed, searched or learned from.
ALTER TABLE threads ADD COLUMN is_temporary INTEGER NOT NULL DEFAULT 0;

-- How the thread came by its user: a `UserSource`.
ALTER TABLE threads ADD COLUMN user_source INTEGER NOT NULL DEFAULT 0;

CREATE INDEX threads_by_user ON threads (user_id);

-- The items from the first number to before the second are the replay that the thread began with.
ALTER TABLE threads ADD COLUMN replay_start INTEGER NOT NULL DEFAULT 0;
ALTER TABLE threads ADD COLUMN replay_stop INTEGER NOT NULL DEFAULT 0;
