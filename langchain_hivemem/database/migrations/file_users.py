"""A step of the upgrade to format 2, which records the users whose data a SQLite file holds."""

from langchain_hivemem.database import users
from langchain_hivemem.database.backend import Transaction


def record_users(tx: Transaction) -> None:
    if tx.dialect == "sqlite":
        rows = [(users.digest(user_id),) for user_id in users.users_with_rows(tx, "''")]
        tx.run_many("INSERT INTO users VALUES (?, 1, NULL)", rows)
