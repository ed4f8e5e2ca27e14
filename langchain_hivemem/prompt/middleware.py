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
    Window,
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
    """A model call that one of this package's middleware has prepared."""

    window: Window | None
    prepared: PreparedPrompt
    """The latest version, which later middleware replaces if it adds to the prompt."""

    def finish(self, response: Response) -> Result:
        replies = [observe_reply(self.prepared, reply) for reply in response.result]
        response = replace(response, result=replies)
        if self.prepared.window_state is None:
            return response
        update: Command[Any] = Command(update={_WINDOW_KEY: self.prepared.window_state})
        return ExtendedModelResponse(response, update)


@dataclass(frozen=True)
class _Step:
    """What one middleware passes on to the next."""

    call: _ModelCall
    prompt: Prompt
    """The prompt before the window trimmed it."""
    request: Request
    starts_call: bool
    """This middleware created the call, so it is the one that observes the reply."""


_previous_step: ContextVar[_Step | None] = ContextVar("hivemem_previous_step", default=None)


def call_model(memory: Memory, request: Request, handler: Callable[[Request], Response]) -> Result:
    """Prepare a request, pass it to the next handler, and observe the reply.

    With an empty `Memory`, this only lets a window that is listed earlier count what the calling
    middleware has changed.
    """
    with _running(step := _prepare(memory, request)):
        response = handler(step.request)
    return step.call.finish(response) if step.starts_call else response


async def acall_model(
    memory: Memory, request: Request, handler: Callable[[Request], Awaitable[Response]]
) -> Result:
    # Searching, scaling an image or summarizing would block the event loop.
    with _running(step := await asyncio.to_thread(_prepare, memory, request)):
        response = await handler(step.request)
    return step.call.finish(response) if step.starts_call else response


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
        return call_model(self._memory, request, handler)

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> Result:
        return await acall_model(self._memory, request, handler)


class TurnObservingMiddleware(MemoryMiddleware):
    """This is a separate class because defining `after_agent` adds a step to every run."""

    def after_agent(self, state: Any, runtime: Runtime[Any]) -> None:
        finish_turn(self._memory, state["messages"])

    async def aafter_agent(self, state: Any, runtime: Runtime[Any]) -> None:
        await asyncio.to_thread(self.after_agent, state, runtime)


def _prepare(memory: Memory, request: Request) -> _Step:
    prompt, previous = _prompt_of(request), _previous_step.get()
    if memory.window or not previous or request.messages is not previous.request.messages:
        call = _ModelCall(memory.window, prepare_prompt(memory, prompt))
        starts_call = True
    else:
        # A window is listed before this middleware, and has not counted what this one adds. It
        # fits the untrimmed prompt again, so that the order of the two makes no difference.
        call, starts_call = previous.call, False
        prompt = replace(
            previous.prompt,
            system_message=prompt.system_message,
            tools=prompt.tools,
            output_schemas=prompt.output_schemas,
            cache_control=prompt.cache_control,
        )
        call.prepared = prepare_prompt(replace(memory, window=call.window), prompt)
    return _Step(call, call.prepared.prompt, _with_prompt(request, call.prepared), starts_call)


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
def _running(step: _Step) -> Iterator[None]:
    token = _previous_step.set(step if step.call.window else None)
    try:
        with _reporting_to_stream(step.call) if step.starts_call else nullcontext():
            yield
    finally:
        _previous_step.reset(token)


def _reporting_to_stream(call: _ModelCall) -> AbstractContextManager[None]:
    """Put the report on streamed messages too, which are sent before the middleware sees them."""
    config = current_config() or {}
    callbacks = config.get("callbacks")
    if not (
        call.prepared.report and isinstance(callbacks, BaseCallbackManager) and callbacks.handlers
    ):
        return nullcontext()
    callbacks, reporter = callbacks.copy(), _Reporter(call)
    callbacks.handlers.insert(0, reporter)
    callbacks.inheritable_handlers.insert(0, reporter)
    return use_config({**config, "callbacks": callbacks})


class _Reporter(BaseCallbackHandler):
    """Puts the report on a reply's first chunk, or on a whole reply, before it is streamed."""

    run_inline = True

    def __init__(self, call: _ModelCall) -> None:
        self._call = call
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
            message, report = generation.message, self._call.prepared.report
            message.response_metadata = {**message.response_metadata, REPORT_KEY: report}
