"""`MessageWindow`."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from langchain_core.messages import BaseMessage, MessageLikeRepresentation, SystemMessage
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda

from langchain_hivemem.compat.runs import current_config, in_subgraph, run_checkpointer
from langchain_hivemem.core.cache import Cache
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.history import trimming
from langchain_hivemem.history.cuts import MAX_RECENT_CUTS, Cut, RecentCuts
from langchain_hivemem.history.options import WindowOptions
from langchain_hivemem.history.trimming import trim
from langchain_hivemem.messages.counting import TokenCounter, as_json
from langchain_hivemem.messages.llm import ChatModel, chat_model
from langchain_hivemem.messages.turns import as_messages
from langchain_hivemem.prompt.pipeline import Memory, PreparedPrompt, Prompt

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.tools import BaseTool

WindowInput = PromptValue | str | Sequence[MessageLikeRepresentation]

_MAX_CACHE_BREAKPOINTS = 4  # Claude accepts no more in a request.
_CACHED_SCHEMAS = 256


class MessageWindow(Runnable[WindowInput, list[BaseMessage]]):
    """Trims a conversation to a request that providers accept, and that keeps the question.

    A tool call and its results stay or go together. To fit `max_tokens`, old tool results shrink
    to stubs first, then the oldest turns go, and then the newest results are shortened.

    Args:
        capacity: The most messages, preserved ones included. The newest human message, the
            newest tool exchange after it and the answer to that exchange stay even past this.
        max_tokens: The most tokens. It is an error if what must stay does not fit.
        preserve: Messages that begin every window.
        keep_images: False leaves a placeholder for every image.
        max_images: Keep only this many of the newest images.
        max_image_side: Scale inline images down to this many pixels.
        start_on: With "human", a window begins with a human message. With None, it may begin
            with a plain AI message too.
        step: Drop old messages this many at a time, so that providers' prompt caches hit.
        token_counter: A model's name, or a function from a list of messages to a count.
        summarizer: A chat model or its name. What the window drops is summarized, and the summary
            follows the system messages. Cuts are then rare and deep, whatever `step` is.

    Example:
        chain = prompt | MessageWindow(max_tokens=8000) | model
    """

    def __init__(
        self,
        *,
        capacity: int | None = None,
        max_tokens: int | None = None,
        preserve: Sequence[MessageLikeRepresentation] = (),
        keep_images: bool = True,
        max_images: int | None = None,
        max_image_side: int | None = None,
        start_on: Literal["human"] | None = "human",
        step: int = 1,
        token_counter: str | TokenCounter | None = None,
        summarizer: ChatModel | str | None = None,
    ) -> None:
        self._options = WindowOptions(
            capacity=capacity,
            max_tokens=max_tokens,
            preserve=tuple(as_messages(preserve, "preserve")),
            keep_images=keep_images,
            max_images=max_images,
            max_image_side=max_image_side,
            start_on=start_on,
            step=step,
            token_counter=token_counter,
            summarizer=chat_model(summarizer, "summarizer"),
        )
        self._recent = RecentCuts()

    def invoke(
        self, input: WindowInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[BaseMessage]:
        """Return the window on a list of messages or a prompt value. The input is untouched.

        Example:
            model.invoke(MessageWindow(capacity=20).invoke(messages))
        """
        traced: Runnable[Any, list[BaseMessage]] = RunnableLambda(
            lambda given: trim(given, self._options, recent=self._recent).messages,
            name=self.get_name(),
        )
        return traced.invoke(input, config)

    def middleware(self) -> "AgentMiddleware[Any, Any, Any]":
        """Return middleware that trims what the model sees. The graph's state stays whole.

        `max_tokens` covers the system prompt and the tool schemas too, so list it last.

        Example:
            create_agent(model, tools, middleware=[MessageWindow(max_tokens=8000).middleware()])
        """
        from langchain_hivemem.prompt.middleware import middleware_for

        return middleware_for(Memory(window=self._prompt_window()), "MessageWindowMiddleware")

    def __repr__(self) -> str:
        options = (option for option in fields(WindowOptions) if option.repr)
        values = ((option, getattr(self._options, option.name)) for option in options)
        given = (f"{option.name}={value!r}" for option, value in values if value != option.default)
        return f"MessageWindow({', '.join(given)})"

    def _prompt_window(self) -> "PromptWindow":
        return PromptWindow(self._options, self._recent)

    def _for_hive(self, storage: Storage, llm: ChatModel | None) -> "MessageWindow":
        """Return a copy that drops many turns at a time, and reports on each prompt.

        It summarizes with `llm`, unless it has a summarizer of its own.
        """
        options, copy = self._options, MessageWindow()
        summarizer = llm if options.summarizer is None else options.summarizer
        copy._options = replace(
            options, summarizer=summarizer, is_under_hive=True, clock=storage.clock
        )
        copy._recent = RecentCuts(storage.cache(MAX_RECENT_CUTS))
        return copy


class PromptWindow:
    """Fits a whole prompt to a window: its tools, its system message and its additions too."""

    def __init__(self, options: WindowOptions, recent: RecentCuts) -> None:
        self._options, self._recent = options, recent
        self.saves_state = options.is_steady
        self._schemas: Cache[tuple[int, str, str], tuple[BaseTool, dict[str, Any]]] = Cache(
            _CACHED_SCHEMAS
        )

    def fit(self, prompt: Prompt) -> PreparedPrompt:
        preamble, cut = self._preamble(prompt), Cut.read(prompt.window_state)
        # A stored thread's summary needs no copy in this process, where another process's erase
        # would miss it. A subgraph's state starts empty on each call, so it does need one.
        config = current_config()
        recent = None if run_checkpointer(config) and not in_subgraph(config) else self._recent
        window = trim(prompt.messages, self._options, preamble, cut, recent, prompt.additions)
        everything, report = preamble + window.messages, None
        if self._options.is_under_hive:
            report = {
                "tokens": (window.meter or self._options.meter()).total(everything),
                "kept": len(window.positions),
                "dropped": len(prompt.messages) - len(window.positions),
                "notes": [],
                "recalled": [],
                **window.ids,
            }
        messages, control = window.messages, prompt.cache_control
        if prompt.additions and control and _has_free_breakpoint(prompt, everything):
            messages = trimming.add_cache_breakpoint(messages, control)
        state = window.cut.plain() if self.saves_state and window.cut != cut else None
        return PreparedPrompt(prompt, messages, report, state, partial(_mark_reply, everything))

    def _preamble(self, prompt: Prompt) -> list[BaseMessage]:
        """Return the schemas and the system message, as messages that a token counter can read."""
        schemas = [tool if isinstance(tool, dict) else self._schema(tool) for tool in prompt.tools]
        schemas += prompt.output_schemas
        tools: list[BaseMessage] = [SystemMessage(as_json(schemas))] if schemas else []
        return [*tools, prompt.system_message] if prompt.system_message else tools

    def _schema(self, tool: "BaseTool") -> dict[str, Any]:
        """Convert a tool once. The entry holds the tool, so that no other tool can get its id."""
        from langchain_core.utils.function_calling import convert_to_openai_tool

        key = (id(tool), tool.name, tool.description)
        if (entry := self._schemas.get(key)) is None:
            self._schemas.put(key, entry := (tool, convert_to_openai_tool(tool)))
        return entry[1]


def _mark_reply(prompt: list[BaseMessage], reply: BaseMessage) -> BaseMessage:
    return trimming.add_prompt_fingerprint(reply, prompt) if trimming.has_thinking(reply) else reply


def _has_free_breakpoint(prompt: Prompt, messages: list[BaseMessage]) -> bool:
    """Return whether Claude accepts one more cache breakpoint, besides the one at the end."""
    tools = [tool if isinstance(tool, dict) else tool.extras for tool in prompt.tools]
    blocks = [block for m in messages if isinstance(m.content, list) for block in m.content]
    used = sum(isinstance(part, dict) and "cache_control" in part for part in (*tools, *blocks))
    return used + 1 < _MAX_CACHE_BREAKPOINTS
