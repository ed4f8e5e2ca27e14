"""The model's tools: checking access to a handle, and sealing or bounding each answer."""

import operator
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, ToolException
from pydantic import PrivateAttr

from langchain_hivemem.compat.runs import quiet_config, quiet_context
from langchain_hivemem.database.erasures import UserErased
from langchain_hivemem.errors import ArgumentError, HiveMemError
from langchain_hivemem.messages.tokens import fits
from langchain_hivemem.tables.schema import TableError
from langchain_hivemem.task_memory.actions import TOOLS, Actions, Product
from langchain_hivemem.task_memory.artifact import ArtifactRow, NotText
from langchain_hivemem.task_memory.content import PARSEABLE_FILE_TYPES
from langchain_hivemem.task_memory.options import Policy
from langchain_hivemem.task_memory.outputs import Diverter
from langchain_hivemem.task_memory.parsed import ParsedArtifact
from langchain_hivemem.task_memory.runs import Level, ToolRun, run_of, tightest
from langchain_hivemem.task_memory.sealing import is_control_flow, sealed_error
from langchain_hivemem.utils.concurrency import in_own_thread
from langchain_hivemem.utils.text import printable


class ToolRefusal(ToolException, HiveMemError):
    """An error that the model is shown, and can act on."""


@dataclass(frozen=True)
class Toolbox:
    policy: Policy
    actions: Actions
    off_prompt: Level = "auto"

    def tool(self, name: str) -> "MemoryTool":
        spec = TOOLS[name]
        tool = MemoryTool(
            name=name,
            description=spec.description,
            args_schema=spec.arguments,
            handle_tool_error=True,
        )
        tool._toolbox = self
        return tool

    def use(self, name: str, config: RunnableConfig, handle: str, arguments: dict[str, Any]) -> Any:
        run = run_of(config, name, require_user=self.policy.require_user)
        level = tightest(self.off_prompt, run.off_prompt)
        as_handle = bool(arguments.pop("as_handle", False))
        archive, opened = self.policy.archive, list[ArtifactRow]()

        def open_handle(handle: str) -> ParsedArtifact:
            opened.append(archive.open(handle, run))
            return archive.parsed(opened[-1])

        def has_sealed() -> bool:
            return any(entry.sealed for entry in opened)

        def is_quiet() -> bool:
            return has_sealed() or level is True

        if name == "memory_sql":
            arguments["open_handle"] = open_handle
        try:
            artifact = open_handle(handle)
            if is_quiet() and name == "memory_read":
                return self._alternatives(artifact.entry)
            call = quiet_context(quiet_config(config)).run if is_quiet() else operator.call
            made = call(TOOLS[name].action, self.actions, artifact, **arguments)
            if not isinstance(made, Product):
                return made
            sealed = is_quiet() and level is not False
            diverter = Diverter(archive, run, self.actions.answer_tokens, sealed, has_sealed())
            return _shown(made, diverter, as_handle=as_handle)
        except Exception as error:
            failure = self._failure(error, run, is_quiet(), released=level is False)
        raise failure

    def _failure(
        self, error: Exception, run: ToolRun, sealed: bool, *, released: bool
    ) -> Exception:
        if isinstance(error, TableError) and sealed and not released:
            return ToolRefusal(f"Error: {error.safe_message}")
        if isinstance(error, NotText):
            return ToolRefusal(f"Error: {error}; {self._advice(error, sealed)}")
        if isinstance(error, ArgumentError | UserErased):
            return ToolRefusal(printable(f"Error: {error}"))
        if sealed and not is_control_flow(error):
            return sealed_error(error, self.policy.archive, run)
        return error

    def _advice(self, error: NotText, sealed: bool) -> str:
        """Say what the model can do with bytes, with the tools that it has."""
        offered = self.actions.offered
        if error.is_table and "memory_sql" in offered:
            return "query it with memory_sql"
        if error.entry.media_type.startswith("image/") and "memory_read" in offered and not sealed:
            return "see it with memory_read"
        last = "use memory_save" if "memory_save" in offered else "give the user its handle"
        return f"pass it to a tool that takes a handle, if there is one, or {last}"

    def _alternatives(self, entry: ArtifactRow) -> str:
        readable = entry.characters is not None or entry.media_type in PARSEABLE_FILE_TYPES
        usable = [
            name
            for name in self.actions.offered
            if name == "memory_save" or (name != "memory_read" and readable)
        ]
        others = "".join(f"{name}, " for name in usable) + "or " * bool(usable)
        return (
            "That artifact is sealed, so it cannot be read. "
            f"Pass its handle to {others}a tool that takes one."
        )


def _shown(made: Product, diverter: Diverter, *, as_handle: bool) -> str:
    text = printable(made.text)
    if diverter.sealed or as_handle or not fits(text + made.remark, diverter.threshold):
        text = diverter.keep(made.content())
    if diverter.sealed or not made.remark:
        return text
    return f"{text.rstrip()}\n{printable(made.remark)}"


class MemoryTool(BaseTool):
    """One of a memory's own tools. It bounds its own answer, which is never diverted again."""

    _toolbox: Toolbox = PrivateAttr()

    def _run(self, handle: str, config: RunnableConfig, **arguments: Any) -> Any:
        return self._toolbox.use(self.name, config, handle, arguments)

    async def _arun(self, handle: str, config: RunnableConfig, **arguments: Any) -> Any:
        return await in_own_thread(self._toolbox.use, self.name, config, handle, arguments)


def with_level(tool: MemoryTool, off_prompt: Level) -> MemoryTool:
    return replace(tool._toolbox, off_prompt=off_prompt).tool(tool.name)
