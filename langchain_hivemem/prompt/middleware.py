"""The agent middleware that calls `prepare_prompt` and `observe_reply` around each model call."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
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
from langchain_core.outputs import ChatGeneration, LLMResult
from langgraph.runtime import Runtime
from langgraph.types import Command

from langchain_hivemem.compat.runs import current_config, use_config
from langchain_hivemem.prompt.pipeline import (
    REPORT_KEY,
    Memory,
    PreparedPrompt,
    Prompt,
    finish_turn,
    observe_reply,
    prepare_prompt,
)

Request = ModelRequest[Any]
Response = ModelResponse[Any]
Result = ModelResponse[Any] | ExtendedModelResponse[Any]

_WINDOW_KEY = "hivemem_window"


class WindowState(AgentState[Any]):
    # In the state, a summary is stored, encrypted, forked and deleted with its thread.
    hivemem_window: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]


@dataclass
class _ModelCall:
    memory: Memory
    prepared: PreparedPrompt
    request: Request
    """As it is passed on to the model."""

    def finish(self, response: Response) -> Result:
        replies = [observe_reply(self.prepared, reply) for reply in response.result]
        response = replace(response, result=replies)
        if self.prepared.window_state is None:
            return response
        update: Command[Any] = Command(update={_WINDOW_KEY: self.prepared.window_state})
        return ExtendedModelResponse(response, update)


_outer_call: ContextVar[_ModelCall | None] = ContextVar("hivemem_model_call", default=None)


def middleware_for(memory: Memory, name: str) -> AgentMiddleware[Any, Any, Any]:
    """Return the middleware for some memory. An agent needs each of its middleware's names once."""
    observes_turns = any(source.observes_turns for source in memory.sources)
    return (TurnObservingMiddleware if observes_turns else MemoryMiddleware)(memory, name)


class MemoryMiddleware(AgentMiddleware[Any, Any, Any]):
    def __init__(self, memory: Memory, name: str) -> None:
        self._memory, self._name = memory, name
        self.tools = [tool for source in memory.sources for tool in source.tools]
        if memory.window and memory.window.saves_state:
            self.state_schema = WindowState

    @property
    def name(self) -> str:
        return self._name

    def wrap_model_call(self, request: Request, handler: Callable[[Request], Response]) -> Result:
        call = self._prepare(request)
        with _calling(call):
            return call.finish(handler(call.request))

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> Result:
        # Searching, scaling an image or summarizing would block the event loop.
        call = await asyncio.to_thread(self._prepare, request)
        with _calling(call):
            return call.finish(await handler(call.request))

    def _prepare(self, request: Request) -> _ModelCall:
        memory, prompt, outer = self._memory, _prompt_of(request), _outer_call.get()
        if not (memory.window is None and outer and request.messages is outer.request.messages):
            prepared = prepare_prompt(memory, prompt)
            return _ModelCall(memory, prepared, _with_prompt(request, prepared))
        # A window's middleware is listed before this one, and has not counted this one's text.
        # Have it fit the prompt again, so that the order of the two makes no difference.
        first = outer.prepared
        prompt = replace(
            prompt,
            messages=first.prompt.messages,
            additions=first.prompt.additions,
            window_state=first.window_state or prompt.window_state,
        )
        second = prepare_prompt(replace(memory, window=outer.memory.window), prompt)
        outer.prepared = replace(second, window_state=second.window_state or first.window_state)
        unobserved = PreparedPrompt(second.prompt, second.messages)  # The outer one observes it.
        return _ModelCall(memory, unobserved, _with_prompt(request, second))


class TurnObservingMiddleware(MemoryMiddleware):
    """This is a separate class because defining `after_agent` adds a step to every run."""

    def after_agent(self, state: Any, runtime: Runtime[Any]) -> None:
        finish_turn(self._memory, state["messages"])

    async def aafter_agent(self, state: Any, runtime: Runtime[Any]) -> None:
        await asyncio.to_thread(self.after_agent, state, runtime)


def _prompt_of(request: Request) -> Prompt:
    output_format, state = request.response_format, dict[str, Any](request.state)
    specs = [] if output_format is None else ToolStrategy(output_format.schema).schema_specs
    return Prompt(
        messages=request.messages,
        conversation=state.get("messages", request.messages),
        system_message=request.system_message,
        tools=request.tools,
        output_schemas=[spec.json_schema for spec in specs],
        cache_control=request.model_settings.get("cache_control"),
        window_state=state.get(_WINDOW_KEY),
    )


def _with_prompt(request: Request, prepared: PreparedPrompt) -> Request:
    messages: list[Any] = list(prepared.messages)
    return request.override(messages=messages, system_message=prepared.prompt.system_message)


@contextmanager
def _calling(call: _ModelCall) -> Iterator[None]:
    token = _outer_call.set(call if call.memory.window else None)
    try:
        with _reporting_to_stream(call.prepared.report):
            yield
    finally:
        _outer_call.reset(token)


def _reporting_to_stream(report: dict[str, Any] | None) -> AbstractContextManager[None]:
    """Put the report on streamed messages too, which are sent before the middleware sees them."""
    config = current_config() or {}
    callbacks = config.get("callbacks")
    if report is None or not isinstance(callbacks, BaseCallbackManager) or not callbacks.handlers:
        return nullcontext()
    callbacks, reporter = callbacks.copy(), _Reporter(report)
    callbacks.handlers.insert(0, reporter)
    callbacks.inheritable_handlers.insert(0, reporter)
    return use_config({**config, "callbacks": callbacks})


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
        # Only once, because adding up the chunks would concatenate the lists of two reports.
        if isinstance(generation, ChatGeneration) and run_id not in self._marked:
            self._marked.add(run_id)
            message = generation.message
            message.response_metadata = {**message.response_metadata, REPORT_KEY: self._report}
