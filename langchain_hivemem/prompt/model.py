"""The Runnable that `Hive.wrap` returns, which calls `prepare_prompt` around any model.

An agent's middleware is told the tools, the state and when a run ends. Here the tools are read from
the model's bindings, and the rest from the graph or chain that the call is made in.
"""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, Protocol

from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, SystemMessage, ensure_id
from langchain_core.runnables import (
    Runnable,
    RunnableConfig,
    RunnableWithFallbacks,
)
from langchain_core.utils.function_calling import convert_to_openai_tool

from langchain_hivemem.compat.runs import (
    chat_history_of,
    is_run,
    node_path,
    run_checkpointer,
    state_value,
    use_config,
    within_run,
)
from langchain_hivemem.core.cache import Cache
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.caching import add_breakpoints
from langchain_hivemem.messages.models import BoundModel, ModelInfo
from langchain_hivemem.messages.turns import as_messages, starts_turn
from langchain_hivemem.prompt.pipeline import (
    Memory,
    PreparedPrompt,
    Prompt,
    memory_in_use,
    observe_reply,
    observe_turn,
    prepare_prompt,
)
from langchain_hivemem.prompt.streaming import with_reporter
from langchain_hivemem.utils.concurrency import run_in_thread

_CACHED_TURNS = 1000


class WindowStore(Protocol):
    """Keeps what a window asks to have saved, in place of a key in the graph's state."""

    def load(self, scope: Scope, messages: Sequence[BaseMessage]) -> dict[str, Any] | None: ...

    def save(self, scope: Scope, node: str, cut: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class _Binding:
    """A model and what it has been bound to, which takes up tokens beside the messages."""

    model: BoundModel
    tools: Sequence[Any]

    @classmethod
    def of(cls, model: object, tools: Sequence[Any], settings: Mapping[str, Any]) -> "_Binding":
        """`tools` are those that were passed to `bind_tools`, in case the model hides them."""
        bound = BoundModel.of(model, settings)
        return cls(
            bound, [_in_common_format(tool) for tool in bound.settings.get("tools") or tools]
        )

    @property
    def output_schemas(self) -> list[dict[str, Any]]:
        """The schema of structured output, unless it is sent as one of the tools."""
        settings = self.model.settings
        described = settings.get("ls_structured_output_format") or {}
        schema = described.get("schema") or settings.get("response_format")
        is_tool = (
            described.get("kwargs", {}).get("method", "function_calling") == "function_calling"
        )
        if schema is None or (described and is_tool and self.tools):
            return []
        return [schema if isinstance(schema, dict) else convert_to_openai_tool(schema)]


def _in_common_format(tool: Any) -> Any:
    """Return a bound tool in the format in which the window counts an agent's tools."""
    if not isinstance(tool, dict):
        return convert_to_openai_tool(tool)
    with suppress(ValueError):  # A provider's built-in tool has no such format.
        marks = {key: tool[key] for key in ("cache_control",) if key in tool}
        return convert_to_openai_tool(tool) | marks
    return tool


@dataclass(frozen=True)
class _Call:
    """A model call whose prompt has been prepared."""

    prepared: PreparedPrompt
    config: RunnableConfig
    """The model's config, which puts the report on a reply before it is streamed."""
    finish: Callable[[object], None]
    """Takes the model's whole output. It may block."""

    @property
    def messages(self) -> list[BaseMessage]:
        prepared, prompt = self.prepared, self.prepared.prompt
        messages = [*filter(None, [prompt.system_message]), *prepared.messages]
        return add_breakpoints(messages, prompt.model, prepared.added, prompt.tools)

    def observe(self, output: Any) -> Any:
        """Return the model's output with the report and the window's marks."""
        if isinstance(output, dict) and isinstance(output.get("raw"), BaseMessage):
            return {**output, "raw": observe_reply(self.prepared, output["raw"])}
        return observe_reply(self.prepared, output) if isinstance(output, BaseMessage) else output

    def last_chunks(self, chunks: Sequence[Any]) -> list[AIMessageChunk]:
        """Finish a streamed call. Return a chunk with any marks that need the whole reply."""
        if not chunks or not all(isinstance(chunk, AIMessageChunk) for chunk in chunks):
            self.finish(chunks[-1] if chunks else None)
            return []
        whole = chunks[0] + chunks[1:]
        metadata = self.observe(whole).response_metadata
        self.finish(whole)
        marks = {key: metadata[key] for key in metadata.keys() - whole.response_metadata.keys()}
        return [AIMessageChunk(content="", response_metadata=marks, id=whole.id)] if marks else []


class ModelCalls:
    """Prepares the calls of all of one hive's wrapped models, and finds when their turns end."""

    def __init__(
        self, storage: Storage, memory: Memory, windows: WindowStore, messages_key: str
    ) -> None:
        self._memory, self._windows, self._messages_key = memory, windows, messages_key
        self._ended: Cache[object, bool] = storage.cache(_CACHED_TURNS)
        self._question_ids: Cache[object, str] = storage.cache(_CACHED_TURNS)

    def start(self, input: LanguageModelInput, binding: _Binding, config: RunnableConfig) -> _Call:
        """Prepare a call. This may block."""
        with use_config(config):
            scope, messages = self._memory.scope(), as_messages(input, "the model's input")
            system = messages[0] if messages and isinstance(messages[0], SystemMessage) else None
            messages = messages[1:] if system else messages
            if memory_in_use.get() is self._memory:  # An agent's middleware has prepared it.
                unchanged = PreparedPrompt(Prompt(messages, messages, system), messages)
                return _Call(unchanged, config, lambda _: None)
            chain_run = _chain_run(scope, config)
            if not is_run(config):
                messages = self._with_question_id(scope, messages, chain_run)
            # A prompt may have text that the user did not write, such as retrieved documents. So a
            # turn is learned from the chat history or the graph's state, if there is one.
            in_state = _messages_in(state_value(config, self._messages_key))
            conversation = [] if chain_run else in_state or messages
            prompt = Prompt(
                messages=messages,
                conversation=conversation,
                system_message=system,
                tools=binding.tools,
                output_schemas=binding.output_schemas,
                model=ModelInfo.of(binding.model),
                window_state=self._windows.load(scope, messages),
            )
            prepared = prepare_prompt(self._memory, prompt)
            if prepared.window_state is not None:
                self._windows.save(scope, node_path(config), prepared.window_state)

        def finish(output: object) -> None:
            if chain_run:
                chain_run.on_end = lambda stored: self._learn(scope, stored)
            elif self._memory.observes_turns:
                with use_config(config):
                    self._after_reply(scope, config, conversation, output)

        return _Call(prepared, with_reporter(config, lambda: prepared.report), finish)

    def _after_reply(
        self, scope: Scope, config: RunnableConfig, conversation: list[BaseMessage], output: object
    ) -> None:
        """End the turn with the graph's run or, if that cannot be seen, at its first answer."""
        memory, reply = self._memory, output.get("raw") if isinstance(output, dict) else output
        is_structured = not isinstance(output, AIMessage)
        turn = [*conversation, reply] if isinstance(reply, AIMessage) else conversation
        if at_run_end := getattr(run_checkpointer(config), "_at_run_end", None):
            at_run_end(
                scope, lambda state: observe_turn(memory, scope, _messages_in(state) or turn)
            )
        elif is_structured or not getattr(reply, "tool_calls", None):
            question = next(filter(starts_turn, reversed(turn)), None)
            run = (scope.user_id, scope.thread_id, scope.started_at)
            if not (is_run(config) and self._ended.get(run)):
                self._ended.put(run if is_run(config) else question and question.id, True)
                observe_turn(memory, scope, turn)

    def _learn(self, scope: Scope, turn: Sequence[BaseMessage]) -> None:
        observe_turn(self._memory, scope, turn, has_ended=False)
        observe_turn(self._memory, scope, turn)

    def _with_question_id(
        self, scope: Scope, messages: list[BaseMessage], chain_run: Any
    ) -> list[BaseMessage]:
        """Copy a question that has no id, and give it the same one in each call of its turn."""
        position = next((i for i in reversed(range(len(messages))) if starts_turn(messages[i])), -1)
        if position < 0:
            return messages
        question = messages[position]
        if chain_run:
            if question.id and chain_run.on_end is None:  # This is the chain's first model call.
                chain_run.question_id = question.id
            question_id = chain_run.question_id
        else:
            key = (scope.user_id, scope.tenant_id, scope.thread_id, position, hash(question.text))
            question_id = self._question_ids.get(key)
            if question_id is None or (question is messages[-1] and self._ended.get(question_id)):
                self._question_ids.put(key, question_id := ensure_id(None))
        identified = question.model_copy(update={"id": question.id or question_id})
        return [*messages[:position], identified, *messages[position + 1 :]]


def _messages_in(value: object) -> list[BaseMessage]:
    """Return a state's value as messages, or nothing if it is not a list of them."""
    with suppress(ArgumentError):
        return as_messages(value) if isinstance(value, list) else []
    return []


def _chain_run(scope: Scope, config: RunnableConfig) -> Any:
    """Return the `ChainRun` of the stored chat history that is this call's conversation, if any."""
    history = chat_history_of(config)
    is_own = (
        scope.thread_id is not None and getattr(history, "_session_id", None) == scope.thread_id
    )
    return getattr(history, "_chain_run", None) if is_own else None


def _for_each_model(model: Runnable[Any, Any], change: Callable[[Any], Any]) -> Any:
    """Change a model and its fallbacks. LangChain's own way fails for some models' type hints."""
    if not isinstance(model, RunnableWithFallbacks):
        return change(model)
    first, *others = (_for_each_model(inner, change) for inner in model.runnables)
    return model.model_copy(update={"runnable": first, "fallbacks": others})


class MemoryModel(Runnable[LanguageModelInput, Any]):
    """A chat model with a hive's notes, recall, window and learning. See `Hive.wrap`."""

    def __init__(
        self, model: Runnable[Any, Any], calls: ModelCalls, tools: Sequence[Any] = ()
    ) -> None:
        self.name = "HiveModel"
        self._model, self._calls = model, calls
        self._tools = [*map(_in_common_format, tools)]

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> "MemoryModel":
        """Bind tools to the model inside, and return it with the same memory."""
        model = _for_each_model(self._model, methodcaller("bind_tools", tools, **kwargs))
        return MemoryModel(model, self._calls, tools)

    def with_structured_output(self, schema: Any = None, **kwargs: Any) -> "MemoryModel":
        """Make the model inside return structured output, and return it with the same memory."""
        structure = methodcaller("with_structured_output", schema, **kwargs)
        return MemoryModel(_for_each_model(self._model, structure), self._calls)

    def bind(self, **kwargs: Any) -> "MemoryModel":
        return MemoryModel(self._model.bind(**kwargs), self._calls, self._tools)

    def with_retry(self, **kwargs: Any) -> "MemoryModel":
        return MemoryModel(self._model.with_retry(**kwargs), self._calls, self._tools)

    def with_fallbacks(self, fallbacks: Sequence[Runnable[Any, Any]], **kwargs: Any) -> Any:
        """Send the same prompt to other models if this one fails. They need not be wrapped."""
        inner = [
            other._model
            if isinstance(other, MemoryModel) and other._calls is self._calls
            else other
            for other in fallbacks
        ]
        if any(isinstance(BoundModel.of(other, {}).model, MemoryModel) for other in inner):
            return super().with_fallbacks(fallbacks, **kwargs)  # It prepares a prompt of its own.
        return MemoryModel(self._model.with_fallbacks(inner, **kwargs), self._calls, self._tools)

    def __repr__(self) -> str:
        return f"Hive.wrap({self._model!r})"

    def invoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        def run(input: Any, run_manager: object, config: RunnableConfig) -> Any:
            call = self._start(input, config, kwargs)
            output = call.observe(self._model.invoke(call.messages, call.config, **kwargs))
            call.finish(output)
            return output

        return self._call_with_config(run, input, within_run(config))

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        async def run(input: Any, run_manager: object, config: RunnableConfig) -> Any:
            call = await run_in_thread(self._start, input, config, kwargs)
            output = call.observe(await self._model.ainvoke(call.messages, call.config, **kwargs))
            await run_in_thread(call.finish, output)
            return output

        return await self._acall_with_config(run, input, within_run(config))

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        def run(
            inputs: Iterator[Any], run_manager: object, config: RunnableConfig
        ) -> Iterator[Any]:
            call, chunks = self._start(next(inputs), config, kwargs), []
            for chunk in self._model.stream(call.messages, call.config, **kwargs):
                chunks.append(chunk)
                yield chunk if isinstance(chunk, AIMessageChunk) else call.observe(chunk)
            yield from call.last_chunks(chunks)

        return self._transform_stream_with_config(iter([input]), run, within_run(config))

    async def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        async def only_input() -> AsyncIterator[LanguageModelInput]:
            yield input

        async def run(
            inputs: AsyncIterator[Any], run_manager: object, config: RunnableConfig
        ) -> AsyncIterator[Any]:
            call = await run_in_thread(self._start, await anext(inputs), config, kwargs)
            chunks = []
            async for chunk in self._model.astream(call.messages, call.config, **kwargs):
                chunks.append(chunk)
                yield chunk if isinstance(chunk, AIMessageChunk) else call.observe(chunk)
            for chunk in await run_in_thread(call.last_chunks, chunks):
                yield chunk

        config = within_run(config)
        async for chunk in self._atransform_stream_with_config(only_input(), run, config):
            yield chunk

    def _start(
        self, input: LanguageModelInput, config: RunnableConfig, settings: Mapping[str, Any]
    ) -> _Call:
        with use_config(config):  # The config can select the model.
            binding = _Binding.of(self._model, self._tools, settings)
        return self._calls.start(input, binding, config)
