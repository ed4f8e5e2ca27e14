"""The memory tools' names, descriptions and arguments. They are in every prompt, so are short.

Limits are checked by validators, because Claude's strict mode refuses them in a schema.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from langchain_hivemem.core.arguments import whole_number
from langchain_hivemem.task_memory.actions import Actions

_MAX_FIELDS = 100


class _Handle(BaseModel):
    handle: str


class _Making(_Handle):
    as_handle: bool | None = Field(None, description="Store the result, to save or pass on")


class _Read(_Handle):
    offset: int | None = Field(None, description="In characters; below 0 counts from the end")
    limit: int | None = Field(None, description="In characters")

    @field_validator("limit")
    @classmethod
    def _positive(cls, limit: int | None) -> int | None:
        return None if limit is None else whole_number(limit, "limit", minimum=1)


class _Search(_Handle):
    query: str


class _Sql(_Making):
    query: str


class _Query(_Handle):
    question: str


class _Extract(_Making):
    format: Literal["csv", "json"]
    fields: list[str] = Field(description=f"1 to {_MAX_FIELDS} names")

    @field_validator("fields")
    @classmethod
    def _few(cls, fields: list[str]) -> list[str]:
        if not 0 < len(fields) <= _MAX_FIELDS:
            raise ValueError(f"give 1 to {_MAX_FIELDS} fields")
        return fields

    @field_validator("format", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value


class _Save(_Handle):
    path: str = Field(description="A relative path that is not taken")


@dataclass(frozen=True)
class Spec:
    description: str
    arguments: type[BaseModel]
    action: Callable[..., Any]
    needs: Literal["llm", "save_dir"] | None = None


TOOLS = {
    "memory_read": Spec(
        "Read a slice of the text, or see the image, behind a hive:// handle.", _Read, Actions.read
    ),
    "memory_search": Spec(
        "Find the passages behind a hive:// handle that best match a query.",
        _Search,
        Actions.search,
    ),
    "memory_sql": Spec(
        "Run one DuckDB SELECT over what is behind a hive:// handle. Its table is `data`, and any "
        "text is `lines` (number, text). To join another handle's table, write 'hive://…' as one.",
        _Sql,
        Actions.sql,
    ),
    "memory_query": Spec(
        "Answer a question from the text behind a hive:// handle.", _Query, Actions.query, "llm"
    ),
    "memory_summarize": Spec(
        "Summarize all the text behind a hive:// handle.", _Making, Actions.summarize, "llm"
    ),
    "memory_extract": Spec(
        "Extract records with the given fields from all the prose behind a hive:// handle.",
        _Extract,
        Actions.extract,
        "llm",
    ),
    "memory_save": Spec(
        "Save the content behind a hive:// handle as a file.", _Save, Actions.save, "save_dir"
    ),
}
