"""`TaskMemory`."""

import os
import secrets
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from langchain_core.embeddings import Embeddings
from langchain_core.runnables import Runnable, ensure_config
from langchain_core.tools import BaseTool

from langchain_hivemem.compat.runs import is_run
from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.arguments import identifier, lifetime, optional, whole_number
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.display import Listing
from langchain_hivemem.core.part import Part
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Location
from langchain_hivemem.errors import AccessError
from langchain_hivemem.messages.llm import chat_model
from langchain_hivemem.search.passages import Finder
from langchain_hivemem.tables.client import TableSource, answer_query
from langchain_hivemem.task_memory import content, options
from langchain_hivemem.task_memory.actions import Actions, Passage, to_passages
from langchain_hivemem.task_memory.archive import Archive
from langchain_hivemem.task_memory.artifact import Artifact, ArtifactRow
from langchain_hivemem.task_memory.options import (
    OffPrompt,
    Policy,
    parse_off_prompt,
    run_of,
    strictest,
)
from langchain_hivemem.task_memory.tools import Toolbox
from langchain_hivemem.task_memory.wrapping import wrap_tool

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware

_MIN_ANSWER_TOKENS = 500
_SHOWN_CHARACTERS = 120
_SHOWN_ARTIFACTS = 100


class TaskMemory(Part):
    """Keeps large or private tool outputs off the prompt, behind handles that the model can use.

    ```python
    memory = TaskMemory()
    agent = create_agent(model, tools=[fetch_page], middleware=[memory.middleware()])
    ```

    Args:
        location: A folder, a `postgresql://` URL or `":memory:"`. Default: the setting.
        name: The name in this memory's handles.
        off_prompt: `"auto"` diverts bytes, and text past `threshold`. `True` diverts and seals
            every output. `False` diverts none.
        threshold: The most tokens of text that go to the model as they are.
        llm: A chat model or its name, for `memory_query`, `memory_summarize` and `memory_extract`.
        embeddings: For searching by meaning. Default: what the settings choose. `False`: none.
        save_dir: The folder in which `memory_save` may write.
        allowlist: The names of the memory tools to offer. Default: all that can work.
        require_user: Refuse a run with no `user_id` in its config or its context.
        retention: Delete what this object stores once it has been idle for this long.
        clock: A callable that returns an aware `datetime`.
    """

    def __init__(
        self,
        location: Location | Storage | None = None,
        *,
        name: str = "TaskMemory",
        off_prompt: OffPrompt = "auto",
        threshold: int = 2000,
        llm: Runnable[Any, Any] | str | None = None,
        embeddings: Embeddings | bool | None = None,
        save_dir: str | os.PathLike[str] | None = None,
        allowlist: Iterable[str] | None = None,
        require_user: bool = False,
        retention: timedelta | None = None,
        clock: Callable[[], datetime] | None = None,
    ) -> None:
        # Every argument is checked before the location is opened, which may create it.
        name, off_prompt = options.validate_name(name), parse_off_prompt(off_prompt, default="auto")
        threshold = whole_number(threshold, "threshold")
        kept_for = optional(lifetime, retention, "retention")
        model, folder, time = chat_model(llm), options.resolve_save_dir(save_dir), Clock(clock)
        names = options.offered_tools(allowlist, llm=model, save_dir=folder)
        embedder = options.resolve_embeddings(embeddings)
        storage = self._open_storage(location, time)
        self._finder = Finder(embedder, storage)
        self._archive = Archive(storage, name, kept_for, self._finder.clear_cache)
        self._datasets = [self._archive.all_artifacts]
        self._policy = Policy(self._archive, off_prompt, threshold, bool(require_user))
        answer_tokens = max(threshold, _MIN_ANSWER_TOKENS)
        actions = Actions(self._archive, self._finder, answer_tokens, model, folder, names)
        self._toolbox = Toolbox(self._policy, actions)

    def wrap(
        self,
        tool: BaseTool | Callable[..., Any],
        *,
        off_prompt: OffPrompt | None = None,
        accepts: Iterable[str] = (),
        media_type: str | None = None,
    ) -> BaseTool:
        """Return a copy of a tool whose output is diverted here.

        The arguments named in `accepts` may be given a handle, and then receive its content.
        `media_type` declares what the tool returns, such as `"text/csv; charset=shift_jis"`.

        ```python
        ToolNode([memory.wrap(fetch, off_prompt=True), memory.wrap(send, accepts=["body"])])
        ```
        """
        arguments = options.name_list(accepts, "accepts")
        return wrap_tool(tool, self._policy, off_prompt, arguments, media_type)

    def tools(self, *, off_prompt: OffPrompt | None = None) -> list[BaseTool]:
        """Return the tools with which a model works on handles.

        With `off_prompt=False`, the model sees what they make from sealed content.

        ```python
        ToolNode([memory.wrap(fetch), *memory.tools()])
        ```
        """
        toolbox = replace(self._toolbox, off_prompt=parse_off_prompt(off_prompt, default="auto"))
        return [toolbox.tool(name) for name in toolbox.actions.offered]

    def middleware(
        self,
        *,
        off_prompt: Mapping[str, OffPrompt] | None = None,
        accepts: Mapping[str, Iterable[str]] | None = None,
    ) -> "AgentMiddleware[Any, Any, Any]":
        """Return middleware that wraps all of an agent's tools, and adds `tools()`.

        ```python
        memory.middleware(off_prompt={"read_payroll": True}, accepts={"send_email": ["body"]})
        ```
        """
        from langchain_hivemem.task_memory.middleware import TaskMemoryMiddleware

        return TaskMemoryMiddleware(self._policy, self.tools(), off_prompt, accepts)

    def put(
        self,
        data: object,
        *,
        media_type: str | None = None,
        off_prompt: OffPrompt | None = None,
        user_id: str | None = None,
    ) -> str:
        """Store text, bytes, a `Path`'s file, a data frame or a JSON value, and return its handle.

        It belongs to `user_id`. Inside a run, the default is the run's user.

        ```python
        handle = memory.put(Path("sales.csv"))
        ```
        """
        config = ensure_config()
        needs_user = self._policy.require_user and user_id is None and is_run(config)
        run = run_of(config, None, require_user=needs_user)
        if user_id is not None:
            owner = replace(run.scope, user_id=identifier(user_id, "user_id"))
            if not Scope.current().allows(owner):
                raise AccessError("a run can store only for its own user; leave user_id out")
            run = replace(run, scope=owner)
        own = parse_off_prompt(off_prompt, default=self._policy.off_prompt)
        sealed = strictest(own, run.off_prompt) is True

        def keep(given: content.Content) -> str:
            try:
                return self._archive.add(given, run.scope, tool=None, sealed=sealed).handle
            except lifecycle.UserErased:  # The run goes on, as if this were erased with the rest.
                return f"hive://{self._archive.name}/{secrets.token_hex(16)}"

        given = content.from_argument(data, media_type, keep)
        content.warn_about_encoding(given, None)
        return keep(given)

    def load(self, handle: str) -> Artifact:
        """Return an artifact with its content, even a sealed one: `memory.load(handle).text`."""
        entry = self._open(handle)
        loaded = self._archive.content(entry)
        return self._artifact(entry, lambda: loaded, shown=True)

    def search(self, handle: str, query: str, *, limit: int = 5) -> list[Passage]:
        """Return the best passages, by words and meaning. Each has `text`, `offset` and `score`.

        ```python
        best = memory.search(handle, "refund policy")[0]
        ```
        """
        limit, entry = whole_number(limit, "limit", minimum=1), self._open(handle)
        artifact = self._archive.parsed(entry)
        text = artifact.text()
        found = self._finder.find(entry.namespace, text, query, limit)
        return Listing(to_passages(artifact, text, found))

    def sql(self, handle: str, query: str) -> list[dict[str, Any]]:
        """Run one SELECT over an artifact's table, `data`, or its text, `lines`.

        A query names its other tables as `data_2` or `"Sheet"`, and another's as `'hive://…'`.
        It warns where the table can be read in another way, as when a row may be a total.

        ```python
        memory.sql(handle, "SELECT region, sum(amount) AS total FROM data GROUP BY region")
        ```
        """

        def source(handle: str) -> TableSource:
            return self._archive.parsed(self._open(handle)).table_source()

        answer = answer_query(query, source(handle), source)
        if answer.doubts:
            warnings.warn(" ".join(answer.doubts), stacklevel=2)
        return [dict(zip(answer.columns, row, strict=True)) for row in answer.rows]

    def artifacts(
        self, *, thread_id: str | None = None, user_id: str | None = None
    ) -> list[Artifact]:
        """List this memory's artifacts, newest first. Content loads when it is asked for."""
        selection = Selection(
            Scope.current(),
            user_id=optional(identifier, user_id, "user_id"),
            thread_id=optional(identifier, thread_id, "thread_id"),
        )
        entries = self._archive.entries(selection)
        return Listing(
            self._artifact(
                entry, cache(partial(self._archive.content, entry)), shown=row < _SHOWN_ARTIFACTS
            )
            for row, entry in enumerate(entries)
        )

    def delete(self, handle: str) -> bool:
        """Delete an artifact, and say whether there was one."""
        return bool(self._delete(Selection(Scope.current(), key=self._archive.namespace(handle))))

    def delete_thread(self, thread_id: str) -> int:
        """Delete the artifacts that were made in a thread, and return how many."""
        thread = identifier(thread_id, "thread_id")
        return self._delete(Selection(Scope.current(), thread_id=thread))

    def delete_user(self, user_id: str) -> int:
        """Erase a user's artifacts, in every memory at the location, and return how many."""
        return lifecycle.erase_user(self._datasets, user_id)["artifacts"]

    def expire(self, older_than: timedelta) -> int:
        """Delete the artifacts that nothing has opened for this long, and return how many."""
        return self._delete(lifecycle.idle_for(older_than, self._storage.clock))

    def _open(self, handle: str) -> ArtifactRow:
        return self._archive.open(handle, Scope.current())

    def _delete(self, selection: Selection) -> int:
        return lifecycle.delete([self._archive.own_artifacts], selection)["artifacts"]

    def _artifact(
        self, entry: ArtifactRow, load: Callable[[], content.Content], *, shown: bool
    ) -> Artifact:
        start = None
        if shown and entry.characters and not entry.sealed:
            start = self._archive.text(entry, _SHOWN_CHARACTERS)
            start += "…" * (entry.characters > _SHOWN_CHARACTERS)
        created_at = self._archive.clock.moment(entry.created_at)
        readable = cache(lambda: self._archive.parsed(entry).text())
        return Artifact(
            entry.handle, entry.media_type, entry.size, entry, created_at, start, load, readable
        )
