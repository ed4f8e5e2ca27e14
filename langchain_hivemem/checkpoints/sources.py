"""Reading another checkpointer's threads, one checkpoint at a time and without changing them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cached_property
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from langchain_hivemem.compat.checkpoints import TranscriptRef
from langchain_hivemem.database import Database


class SourceSaver:
    """Any checkpointer, through its public methods."""

    def __init__(self, saver: BaseCheckpointSaver[Any], database: Database | None = None) -> None:
        self.saver = saver
        self._database = database

    def origin(self, thread_id: str) -> dict[str, Any]:
        """Return what a `HiveSaver` keeps of a thread beside its checkpoints, such as its user."""
        if self._database is None:
            return {}
        with self._database.read() as tx:
            columns = ("user_id", "history_key", "is_temporary", "user_source")
            row = tx.one(f"SELECT {', '.join(columns)} FROM threads WHERE thread_id = ?", thread_id)
        return dict(zip(columns, row or (), strict=False))

    def thread_ids(self) -> list[str]:
        return sorted(self._configs)

    def configs(self, thread_id: str) -> list[RunnableConfig]:
        """Return the config of each checkpoint in a thread and its subgraphs, oldest first."""
        found = self._configs[thread_id]
        return sorted(found, key=lambda config: config["configurable"]["checkpoint_id"])

    def checkpoints(self, configs: list[RunnableConfig]) -> Iterator[CheckpointTuple]:
        """Yield checkpoints, with the messages of a transcript in place of the pointer to it."""
        for saved in filter(None, map(self.saver.get_tuple, configs)):
            values = saved.checkpoint["channel_values"]
            for name, value in values.items():
                if isinstance(value, TranscriptRef):
                    transcript = self.saver.get_transcript(config=saved.config, ref=value)
                    values[name] = [entry.value for entry in transcript.entries]
            yield saved

    @cached_property
    def _configs(self) -> dict[str, list[RunnableConfig]]:
        found = defaultdict(list)
        for saved in self.saver.list(None):
            found[str(saved.config["configurable"]["thread_id"])].append(saved.config)
        return found


class _SqlSource(SourceSaver):
    """LangGraph's own savers, whose `list` would load or sort every state at once."""

    def thread_ids(self) -> list[str]:
        return [row[0] for row in self._rows("SELECT DISTINCT thread_id FROM checkpoints")]

    def configs(self, thread_id: str) -> list[RunnableConfig]:
        sql = "SELECT checkpoint_id, checkpoint_ns FROM checkpoints WHERE thread_id = ?"
        return [
            {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": id_}}
            for id_, ns in sorted(self._rows(sql, thread_id))
        ]

    def _rows(self, sql: str, *parameters: str) -> list[tuple[Any, ...]]:
        saver: Any = self.saver
        if hasattr(saver, "cursor"):
            with saver.cursor(transaction=False) as cursor:
                return list(map(tuple, cursor.execute(sql, parameters)))
        from psycopg.rows import tuple_row

        is_pool = not hasattr(saver.conn, "cursor")
        with (
            saver.conn.connection() if is_pool else nullcontext(saver.conn) as connection,
            connection.cursor(row_factory=tuple_row) as cursor,
        ):
            return list(cursor.execute(sql.replace("?", "%s"), parameters).fetchall())


def source_for(saver: BaseCheckpointSaver[Any]) -> SourceSaver:
    is_official = any(
        kind.__module__ in ("langgraph.checkpoint.sqlite", "langgraph.checkpoint.postgres")
        for kind in type(saver).__mro__
    )
    return _SqlSource(saver) if is_official else SourceSaver(saver)
