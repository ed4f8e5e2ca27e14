"""The memory tools, such as `memory_read`, as LangChain tools.

`actions.py` does each tool's work. This module adds what they all share: it checks access to the
handle, seals or diverts the answer, and turns errors into messages for the model.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, ToolException
from pydantic import PrivateAttr

from langchain_hivemem.compat.runs import quiet_config, quiet_context
from langchain_hivemem.core.lifecycle import UserErased
from langchain_hivemem.errors import ArgumentError, HiveMemError
from langchain_hivemem.messages.tokens import fits_in_tokens
from langchain_hivemem.tables.formats import FILE_TYPES
from langchain_hivemem.tables.schema import TableError
from langchain_hivemem.task_memory.actions import TOOLS, Actions, TextResult
from langchain_hivemem.task_memory.artifact import ArtifactRow, NotText
from langchain_hivemem.task_memory.options import OffPrompt, Policy, ToolRun, run_of, strictest
from langchain_hivemem.task_memory.outputs import Diverter
from langchain_hivemem.task_memory.parsed import ParsedArtifact
from langchain_hivemem.task_memory.sealing import is_control_flow, seal_error
from langchain_hivemem.utils.concurrency import run_in_thread
from langchain_hivemem.utils.text import printable


class MemoryToolError(ToolException, HiveMemError):
    """An error that is shown to the model, so that it can correct its call."""


class MemoryTool(BaseTool):
    """One of the memory tools. It limits the size of its own answer, so it is never wrapped."""

    _toolbox: "Toolbox" = PrivateAttr()

    def with_off_prompt(self, off_prompt: OffPrompt) -> "MemoryTool":
        """Return the same tool with another `off_prompt` setting."""
        return replace(self._toolbox, off_prompt=off_prompt).tool(self.name)

    def _run(self, handle: str, config: RunnableConfig, **arguments: Any) -> Any:
        return self._toolbox.run_tool(self.name, config, handle, arguments)

    async def _arun(self, handle: str, config: RunnableConfig, **arguments: Any) -> Any:
        return await run_in_thread(self._toolbox.run_tool, self.name, config, handle, arguments)


@dataclass(frozen=True)
class Toolbox:
    """Creates and runs the memory tools of one memory."""

    policy: Policy
    actions: Actions
    off_prompt: OffPrompt = "auto"

    def tool(self, name: str) -> MemoryTool:
        spec = TOOLS[name]
        tool = MemoryTool(
            name=name,
            description=spec.description,
            args_schema=spec.args_schema,
            handle_tool_error=True,
        )
        tool._toolbox = self
        return tool

    def run_tool(
        self, name: str, config: RunnableConfig, handle: str, arguments: dict[str, Any]
    ) -> Any:
        """Run a memory tool on an artifact, and return its answer for the model."""
        run = run_of(config, name, require_user=self.policy.require_user)
        level = strictest(self.off_prompt, run.off_prompt)
        as_handle = bool(arguments.pop("as_handle", False))
        archive = self.policy.archive
        # A SQL query can open more handles as it runs, and any of them may be sealed.
        opened: list[ArtifactRow] = []

        def open_handle(handle: str) -> ParsedArtifact:
            row = archive.open(handle, run.scope)
            opened.append(row)
            return archive.parsed(row)

        def opened_sealed() -> bool:
            return any(row.sealed for row in opened)

        def has_sealed_content() -> bool:
            return opened_sealed() or level is True

        if name == "memory_sql":
            arguments["open_handle"] = open_handle
        try:
            artifact = open_handle(handle)
            if has_sealed_content() and name == "memory_read":
                return self._refuse_sealed_read(artifact.row)
            call = (
                quiet_context(quiet_config(config)).run if has_sealed_content() else operator.call
            )
            result = call(TOOLS[name].action, self.actions, artifact, **arguments)
            if not isinstance(result, TextResult):
                return result
            diverter = Diverter(
                archive=archive,
                run=run,
                threshold=self.actions.answer_tokens,
                sealed=has_sealed_content() and level is not False,
                from_sealed=opened_sealed(),
            )
            return _format_answer(result, diverter, as_handle=as_handle)
        except Exception as error:
            replacement = self._replace_error(error, run, level, sealed=has_sealed_content())
        # Inside the `except` block, Python would attach the original error as the context.
        raise replacement

    def _replace_error(
        self, error: Exception, run: ToolRun, level: OffPrompt, *, sealed: bool
    ) -> Exception:
        """Return the error to raise. One that the model can correct becomes a message for it."""
        if isinstance(error, TableError) and sealed and level is not False:
            return MemoryToolError(f"Error: {error.safe_message}")
        if isinstance(error, NotText):
            return MemoryToolError(f"Error: {error}; {self._advice_for_binary(error, sealed)}")
        if isinstance(error, ArgumentError | UserErased):
            return MemoryToolError(printable(f"Error: {error}"))
        if sealed and not is_control_flow(error):
            return seal_error(error, self.policy.archive, run)
        return error

    def _advice_for_binary(self, error: NotText, sealed: bool) -> str:
        """Tell the model what its tools can do with an artifact that has no text."""
        offered = self.actions.offered
        if error.is_table and "memory_sql" in offered:
            return "query it with memory_sql"
        if error.row.media_type.startswith("image/") and "memory_read" in offered and not sealed:
            return "see it with memory_read"
        fallback = "use memory_save" if "memory_save" in offered else "give the user its handle"
        return f"pass it to a tool that takes a handle, if there is one, or {fallback}"

    def _refuse_sealed_read(self, row: ArtifactRow) -> str:
        """Tell the model that it cannot read a sealed artifact, and which tools can use it."""
        is_readable = row.characters is not None or row.media_type in FILE_TYPES
        usable = [
            name
            for name in self.actions.offered
            if name == "memory_save" or (name != "memory_read" and is_readable)
        ]
        alternatives = f"{', '.join(usable)}, or " if usable else ""
        return (
            "That artifact is sealed, so it cannot be read. "
            f"Pass its handle to {alternatives}a tool that takes one."
        )


def _format_answer(result: TextResult, diverter: Diverter, *, as_handle: bool) -> str:
    """Return a result's text, or store it and return a preview if the text should not be shown."""
    text = printable(result.text)
    if diverter.sealed or as_handle or not fits_in_tokens(text + result.footer, diverter.threshold):
        text = diverter.store(result.content())
    if diverter.sealed or not result.footer:
        return text
    return f"{text.rstrip()}\n{printable(result.footer)}"
