"""`TaskMemory`, the public class. It validates arguments, and delegates to the other modules.

`archive` stores artifacts, `wrapping` and `outputs` divert a tool's output, and `tools` and
`actions` let a model work on the result.
"""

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
from langchain_hivemem.core.part import Part, shortest
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Location
from langchain_hivemem.messages.llm import ChatModel, chat_model
from langchain_hivemem.search.passages import PassageFinder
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
# A listing displays the start of the text of its first artifacts.
_DISPLAYED_CHARACTERS = 120
_DISPLAYED_ARTIFACTS = 100


class TaskMemory(Part):
    """Keeps large or private tool outputs off the prompt, behind handles that the model can use.

    ```python
    memory = TaskMemory()
    agent = create_agent(model, tools=[fetch_page], middleware=[memory.middleware()])
    ```

    Args:
        location: A folder, a `postgresql://` URL or `":memory:"`. Default: from the settings.
        name: The name in this memory's handles.
        off_prompt: Which outputs are diverted, that is, stored and replaced with a preview.
            `"auto"` diverts bytes, and text longer than `threshold`. `True` diverts and seals every
            output. `False` diverts nothing.
        threshold: The length in tokens up to which text is sent to the model unchanged.
        llm: A chat model or its name, for `memory_query`, `memory_summarize` and `memory_extract`.
        embeddings: The model for semantic search, or `False` for keyword search only. Default:
            from the settings.
        save_dir: The folder in which `memory_save` may write.
        allowlist: The names of the memory tools to offer. Default: every tool that has the
            options it needs.
        require_user: Reject a run that has no `user_id` in its config or its context.
        retention: Delete each artifact that this object stores once it has been idle for this long.
        encryption_key: 32 bytes or their base64 text, for an encrypted location. Default: the
            setting.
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
        encryption_key: bytes | str | None = None,
        clock: Callable[[], datetime] | None = None,
    ) -> None:
        # Every argument is checked before the location is opened, which may create it.
        name = options.validate_name(name)
        off_prompt = parse_off_prompt(off_prompt, default="auto")
        threshold = whole_number(threshold, "threshold")
        kept_for = optional(lifetime, retention, "retention")
        model = chat_model(llm)
        folder = options.resolve_save_dir(save_dir)
        self._allowlist = None if allowlist is None else options.name_list(allowlist, "allowlist")
        tool_names = options.offered_tools(self._allowlist, llm=model, save_dir=folder)
        embedder = options.resolve_embeddings(embeddings)
        storage = self._open_storage(location, Clock(clock), encryption_key)
        self._finder = PassageFinder(embedder, storage)
        self._archive = Archive(storage, name, kept_for, self._finder.clear_cache)
        self._datasets = [self._archive.all_artifacts]
        self._policy = Policy(self._archive, off_prompt, threshold, bool(require_user))
        answer_tokens = max(threshold, _MIN_ANSWER_TOKENS)
        actions = Actions(self._archive, self._finder, answer_tokens, model, folder, tool_names)
        self._toolbox = Toolbox(self._policy, actions)

    def wrap(
        self,
        tool: BaseTool | Callable[..., Any],
        *,
        off_prompt: OffPrompt | None = None,
        accepts: Iterable[str] = (),
        media_type: str | None = None,
    ) -> BaseTool:
        """Return a copy of a tool whose output is diverted to this memory.

        The arguments named in `accepts` may be given a handle, and then receive its content.
        `media_type` declares what the tool returns, such as `"text/csv; charset=shift_jis"`.

        ```python
        ToolNode([memory.wrap(fetch, off_prompt=True), memory.wrap(send, accepts=["body"])])
        ```
        """
        arguments = options.name_list(accepts, "accepts")
        return wrap_tool(tool, self._policy, off_prompt, arguments, media_type)

    def tools(self, *, off_prompt: OffPrompt | None = None) -> list[BaseTool]:
        """Return the tools that let a model read, search, query and save artifacts.

        With `off_prompt=False`, the model sees the answers that they compute from sealed content.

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
        tenant_id: str | None = None,
    ) -> str:
        """Store text, bytes, a `Path`'s file, a data frame or a JSON value, and return its handle.

        The artifact belongs to `user_id` and `tenant_id`. Inside a run it belongs to the run's, and
        naming others raises an error.

        ```python
        handle = memory.put(Path("sales.csv"))
        ```
        """
        config = ensure_config()
        needs_user = self._policy.require_user and user_id is None and is_run(config)
        run = run_of(config, None, require_user=needs_user)
        scope = run.scope.as_owner(Scope.current().acting_for(user_id, tenant_id))
        level = parse_off_prompt(off_prompt, default=self._policy.off_prompt)
        sealed = strictest(level, run.off_prompt) is True

        def store(new_content: content.Content) -> str:
            try:
                return self._archive.add(new_content, scope, tool=None, sealed=sealed).handle
            except lifecycle.UserErased:
                # The run continues with an unknown handle, as if the artifact had been erased too.
                return f"hive://{self._archive.name}/{secrets.token_hex(16)}"

        converted = content.from_argument(data, media_type, store)
        content.warn_about_encoding(converted, None)
        return store(converted)

    def load(self, handle: str) -> Artifact:
        """Return an artifact with its content, even if it is sealed.

        ```python
        text = memory.load(handle).text
        ```
        """
        row = self._open(handle)
        loaded = self._archive.content(row)
        return self._artifact(row, lambda: loaded, is_displayed=True)

    def search(self, handle: str, query: str, *, limit: int = 5) -> list[Passage]:
        """Return the passages of an artifact that best match a query, by keyword and by meaning.

        Each passage has `text`, `offset`, `page` and `score`.

        ```python
        best = memory.search(handle, "refund policy")[0]
        ```
        """
        limit = whole_number(limit, "limit", minimum=1)
        row = self._open(handle)
        artifact = self._archive.parsed(row)
        text = artifact.text()
        found = self._finder.find(row.namespace, text, query, limit)
        return Listing(to_passages(artifact, text, found))

    def sql(self, handle: str, query: str) -> list[dict[str, Any]]:
        """Run one SELECT over an artifact's table, `data`, or its text, `lines`.

        The artifact's other tables have names such as `data_2` or `"Sheet"`, and another artifact's
        table is `'hive://…'`. This warns if a table is ambiguous, as when a row may be a total.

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
        self,
        *,
        thread_id: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
    ) -> list[Artifact]:
        """List this memory's artifacts, newest first. Their content is loaded on first use."""
        selection = Selection(
            self._archive.current_scope(),
            user_id=optional(identifier, user_id, "user_id"),
            tenant_id=optional(identifier, tenant_id, "tenant_id"),
            thread_id=optional(identifier, thread_id, "thread_id"),
        )
        return Listing(
            self._artifact(
                row,
                cache(partial(self._archive.content, row)),
                is_displayed=index < _DISPLAYED_ARTIFACTS,
            )
            for index, row in enumerate(self._archive.rows(selection))
        )

    def delete(self, handle: str) -> bool:
        """Delete an artifact, and return whether anything was deleted."""
        namespace = self._archive.namespace_of(handle)
        return bool(self._delete(Selection(self._archive.current_scope(), key=namespace)))

    def delete_thread(self, thread_id: str) -> int:
        """Delete the artifacts that were created in a thread, and return how many."""
        thread = identifier(thread_id, "thread_id")
        return self._delete(Selection(self._archive.current_scope(), thread_id=thread))

    def delete_user(self, user_id: str, *, tenant_id: str | None = None) -> int:
        """Erase a user's artifacts, in every memory at the location, and return how many."""
        return lifecycle.erase(self._datasets, lifecycle.of_user(user_id, tenant_id))["artifacts"]

    def expire(self, older_than: timedelta) -> int:
        """Delete the artifacts that have not been opened for this long, and return how many."""
        return self._delete(
            lifecycle.idle_for(older_than, self._storage.clock, self._archive.current_scope())
        )

    def _join_hive(
        self,
        *,
        require_user: bool,
        retention: int | None,
        separates_visitors: bool,
        llm: ChatModel | None,
    ) -> None:
        """Follow a hive's rules. A stricter setting of this memory stays."""
        self._policy.require_user |= require_user
        self._archive.retention = shortest(self._archive.retention, retention)
        self._archive.separates_visitors |= separates_visitors
        actions = self._toolbox.actions
        if actions.llm is None:
            offered = options.offered_tools(self._allowlist, llm=llm, save_dir=actions.save_dir)
            self._toolbox = replace(
                self._toolbox, actions=replace(actions, llm=llm, offered=offered)
            )

    def _open(self, handle: str) -> ArtifactRow:
        return self._archive.open(handle, Scope.current())

    def _delete(self, selection: Selection) -> int:
        return lifecycle.delete([self._archive.artifacts], selection)["artifacts"]

    def _artifact(
        self, row: ArtifactRow, load: Callable[[], content.Content], *, is_displayed: bool
    ) -> Artifact:
        text_start = None
        if is_displayed and row.characters and not row.sealed:
            text_start = self._archive.text(row, _DISPLAYED_CHARACTERS)
            if row.characters > _DISPLAYED_CHARACTERS:
                text_start += "…"
        return Artifact(
            handle=row.handle,
            media_type=row.media_type,
            size=row.size,
            _row=row,
            _created_at=self._archive.clock.moment(row.created_at),
            _text_start=text_start,
            _load_content=load,
            _load_readable=cache(lambda: self._archive.parsed(row).text()),
        )
