"""The agent middleware that calls `prepare_prompt` and `observe_reply` around each model call."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, NotRequired, cast

from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
)
from langchain.agents.middleware.types import PrivateStateAttr
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import SystemMessage
from langgraph.runtime import Runtime
from langgraph.types import Command

from langchain_hivemem.compat.runs import current_config, use_config
from langchain_hivemem.messages import caching
from langchain_hivemem.messages.models import BoundModel, ModelInfo
from langchain_hivemem.prompt.pipeline import (
    WINDOW_KEY,
    Memory,
    PreparedPrompt,
    Prompt,
    Window,
    memory_in_use,
    observe_reply,
    observe_turn,
    prepare_prompt,
)
from langchain_hivemem.prompt.streaming import with_reporter
from langchain_hivemem.utils.concurrency import run_in_thread

Request = ModelRequest[Any]
Response = ModelResponse[Any]
Result = ModelResponse[Any] | ExtendedModelResponse[Any]


class WindowState(AgentState[Any]):
    # In the state, a summary is stored, encrypted, forked and deleted with its thread.
    hivemem_window: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]


class _MarkedRequest(ModelRequest[Any]):
    """A request with cache breakpoints, which it places again whenever later middleware changes it.

    That middleware may choose another model, which would reject them, or add Claude's own
    breakpoints, which are limited in number and must be in order of their lifetimes.
    """

    added: Sequence[str] = ()
    origin: object = None
    """The list of messages that was marked. Only `override(messages=...)` replaces it."""

    @classmethod
    def of(cls, request: Request, added: Sequence[str], origin: object) -> Request:
        model = _model_of(request)
        head = [request.system_message] if request.system_message else []
        messages = [caching.remove_breakpoints(message) for message in (*head, *request.messages)]
        tools = caching.release_tool_breakpoints(messages, model, added, request.tools)
        messages = caching.add_breakpoints(messages, model, added, tools)
        values = {field.name: getattr(request, field.name) for field in fields(ModelRequest)}
        values.update(messages=messages[len(head) :], tools=tools)
        values["system_message"] = messages[0] if head else None
        marked = cls(**values)
        vars(marked).update(added=added, origin=origin)  # Assigning is deprecated.
        return marked

    def override(self, **overrides: Any) -> Request:
        origin = overrides.get("messages", self.origin)
        return self.of(super().override(**overrides), self.added, origin)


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
        update: Command[Any] = Command(update={WINDOW_KEY: self.prepared.window_state})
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
    with _running(memory, step := _prepare(memory, request)):
        response = handler(step.request)
    return step.call.finish(response) if step.starts_call else response


async def acall_model(
    memory: Memory, request: Request, handler: Callable[[Request], Awaitable[Response]]
) -> Result:
    # Searching, scaling an image or summarizing would block the event loop.
    with _running(memory, step := await run_in_thread(_prepare, memory, request)):
        response = await handler(step.request)
    return step.call.finish(response) if step.starts_call else response


def middleware_for(memory: Memory, name: str) -> AgentMiddleware[Any, Any, Any]:
    """Return the middleware for some memory. An agent needs each of its middleware's names once."""
    return (TurnObservingMiddleware if memory.observes_turns else MemoryMiddleware)(memory, name)


class MemoryMiddleware(AgentMiddleware[Any, Any, Any]):
    def __init__(self, memory: Memory, name: str) -> None:
        self._memory, self._name = memory, name
        self.tools = memory.tools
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
        observe_turn(self._memory, self._memory.scope(), state["messages"])

    async def aafter_agent(self, state: Any, runtime: Runtime[Any]) -> None:
        await run_in_thread(self.after_agent, state, runtime)


def _prepare(memory: Memory, request: Request) -> _Step:
    prompt, previous = _prompt_of(request), _previous_step.get()
    if memory.window or not previous or _origin(request) is not _origin(previous.request):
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
            model=prompt.model,
        )
        call.prepared = prepare_prompt(replace(memory, window=call.window), prompt)
    return _Step(call, call.prepared.prompt, _with_prompt(request, call.prepared), starts_call)


def _origin(request: Request) -> object:
    return request.origin if isinstance(request, _MarkedRequest) else request.messages


def _model_of(request: Request) -> ModelInfo:
    return ModelInfo.of(BoundModel.of(request.model, request.model_settings))


def _prompt_of(request: Request) -> Prompt:
    output_format, state = request.response_format, dict[str, Any](request.state)
    specs = [] if output_format is None else ToolStrategy(output_format.schema).schema_specs
    system = request.system_message and caching.remove_breakpoints(request.system_message)
    return Prompt(
        messages=request.messages,
        conversation=state.get("messages", request.messages),
        system_message=cast(SystemMessage | None, system),
        tools=request.tools,
        output_schemas=[spec.json_schema for spec in specs],
        model=_model_of(request),
        window_state=state.get(WINDOW_KEY),
    )


def _with_prompt(request: Request, prepared: PreparedPrompt) -> Request:
    messages: list[Any] = list(prepared.messages)
    request = request.override(messages=messages, system_message=prepared.prompt.system_message)
    if not prepared.prompt.additions:
        return request
    return _MarkedRequest.of(request, prepared.added, messages)


@contextmanager
def _running(memory: Memory, step: _Step) -> Iterator[None]:
    token = _previous_step.set(step if step.call.window else None)
    memory_token = memory_in_use.set(memory_in_use.get() if memory.window is None else memory)
    try:
        with _reporting_to_stream(step.call) if step.starts_call else nullcontext():
            yield
    finally:
        memory_in_use.reset(memory_token)
        _previous_step.reset(token)


def _reporting_to_stream(call: _ModelCall) -> AbstractContextManager[None]:
    config = current_config() or {}
    if not getattr(config.get("callbacks"), "handlers", None):  # Nothing is streamed.
        return nullcontext()
    return use_config(with_reporter(config, lambda: call.prepared.report))
