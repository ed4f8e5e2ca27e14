"""A window around each model call of an agent."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Annotated, Any, NotRequired
from uuid import UUID

from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
)
from langchain.agents.middleware.types import PrivateStateAttr
from langchain.agents.structured_output import ToolStrategy
from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, LLMResult
from langchain_core.runnables.config import run_in_executor
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.types import Command

from langchain_hivemem.compat.runs import current_config, in_subgraph, inherited, run_checkpointer
from langchain_hivemem.history import trimming
from langchain_hivemem.history.cuts import Cut, RecentCuts
from langchain_hivemem.history.options import WindowOptions
from langchain_hivemem.history.trimming import trim
from langchain_hivemem.messages.additions import additions_in
from langchain_hivemem.messages.counting import as_json

Request = ModelRequest[Any]
Response = ModelResponse[Any]
Result = ModelResponse[Any] | ExtendedModelResponse[Any]

_CUT = "hivemem_window"
_REPORT = "hivemem"
_MOST_CACHE_POINTS = 4
_MOST_SCHEMAS = 256


class WindowState(AgentState[Any]):
    # In the state, a summary is stored, encrypted, forked and deleted with its thread.
    hivemem_window: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]


@dataclass(frozen=True)
class _Trimmed:
    request: Request
    prompt: list[BaseMessage]
    """All of the request, as messages."""
    report: dict[str, Any] | None
    new_cut: Cut | None

    def finished(self, response: Response) -> Result:
        response = replace(response, result=[self._marked(reply) for reply in response.result])
        if self.new_cut is None:
            return response
        return ExtendedModelResponse(response, Command(update={_CUT: self.new_cut.plain()}))

    def _marked(self, reply: BaseMessage) -> BaseMessage:
        if self.report and isinstance(reply, AIMessage):
            metadata = {**reply.response_metadata, _REPORT: self.report}
            reply = reply.model_copy(update={"response_metadata": metadata})
        return trimming.marked(reply, self.prompt) if trimming.has_thinking(reply) else reply


class MessageWindowMiddleware(AgentMiddleware[Any, Any, Any]):
    def __init__(self, options: WindowOptions, recent: RecentCuts) -> None:
        self._options = options
        self._recent = recent
        self._schemas: dict[tuple[int, str, str], tuple[BaseTool, dict[str, Any]]] = {}
        if options.is_steady:
            self.state_schema = WindowState

    def wrap_model_call(self, request: Request, handler: Callable[[Request], Response]) -> Result:
        trimmed = self._trim(request)
        with _streaming(trimmed.report):
            return trimmed.finished(handler(trimmed.request))

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> Result:
        # Scaling an image, loading a vocabulary or summarizing would hold up the event loop.
        trimmed = await run_in_executor(None, self._trim, request)
        with _streaming(trimmed.report):
            return trimmed.finished(await handler(trimmed.request))

    def _trim(self, request: Request) -> _Trimmed:
        preamble, additions = self._preamble(request), additions_in(request.state)
        state: dict[str, Any] = dict(request.state)
        cut = Cut.read(state.get(_CUT))
        # A stored thread's summary needs no copy in this process, where an erase would miss it.
        # A subgraph's state begins empty on each call, so there the copy is all that lasts.
        config = current_config()
        recent = None if run_checkpointer(config) and not in_subgraph(config) else self._recent
        window = trim(request.messages, self._options, preamble, cut, recent, additions)
        prompt, report = preamble + window.messages, None
        if additions or self._options.is_under_hive:
            report = {
                "tokens": (window.meter or self._options.meter()).total(prompt),
                "kept": len(window.positions),
                "dropped": len(request.messages) - len(window.positions),
                "notes": [],
                "recalled": [],
                **window.ids,
            }
        messages: list[Any] = window.messages
        control = request.model_settings.get("cache_control")
        if additions and control and _cache_points(request, prompt) < _MOST_CACHE_POINTS:
            messages = trimming.with_cache_point(messages, control)
        new_cut = window.cut if self._options.is_steady and window.cut != cut else None
        return _Trimmed(request.override(messages=messages), prompt, report, new_cut)

    def _preamble(self, request: Request) -> list[BaseMessage]:
        """Return the schemas and the system prompt, as messages that a token counter can read."""
        schemas = [tool if isinstance(tool, dict) else self._schema(tool) for tool in request.tools]
        if request.response_format is not None:
            specs = ToolStrategy(request.response_format.schema).schema_specs
            schemas += [spec.json_schema for spec in specs]
        tools: list[BaseMessage] = [SystemMessage(as_json(schemas))] if schemas else []
        return [*tools, request.system_message] if request.system_message else tools

    def _schema(self, tool: BaseTool) -> dict[str, Any]:
        """Convert a tool once. The entry holds the tool, so that no other can get its id."""
        key = (id(tool), tool.name, tool.description)
        if (known := self._schemas.get(key)) is None:
            if len(self._schemas) >= _MOST_SCHEMAS:  # Middleware may make new tools for each call.
                self._schemas.clear()
            known = self._schemas[key] = tool, convert_to_openai_tool(tool)
        return known[1]


def _cache_points(request: Request, prompt: list[BaseMessage]) -> int:
    """Count the marks for Claude's cache in a request, with the one at its end."""
    tools = [tool if isinstance(tool, dict) else tool.extras for tool in request.tools]
    blocks = [block for each in prompt if isinstance(each.content, list) for block in each.content]
    return 1 + sum(isinstance(each, dict) and "cache_control" in each for each in (*tools, *blocks))


class _Reporter(BaseCallbackHandler):
    """Puts the report on a reply's first chunk, or on a whole reply, before it is streamed."""

    run_inline = True

    def __init__(self, report: dict[str, Any]) -> None:
        self._report = report
        self._marked: set[UUID] = set()

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **_: Any) -> None:
        self._mark(chunk, run_id)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        for generations in response.generations:
            self._mark(generations[0] if generations else None, run_id)

    def _mark(self, generation: object, run_id: UUID) -> None:
        # Only once, because adding chunks up would join the lists of two reports.
        if (
            isinstance(generation, ChatGeneration | ChatGenerationChunk)
            and run_id not in self._marked
        ):
            self._marked.add(run_id)
            message = generation.message
            message.response_metadata = {**message.response_metadata, _REPORT: self._report}


def _streaming(report: dict[str, Any] | None) -> AbstractContextManager[None]:
    """Let a stream of messages carry the report. It sends them before the middleware sees them."""
    config = current_config() or {}
    callbacks = config.get("callbacks")
    if report is None or not isinstance(callbacks, BaseCallbackManager) or not callbacks.handlers:
        return nullcontext()
    callbacks, reporter = callbacks.copy(), _Reporter(report)
    callbacks.handlers.insert(0, reporter)
    callbacks.inheritable_handlers.insert(0, reporter)
    return inherited({**config, "callbacks": callbacks})
