"""`MessageWindow`, the public class, and `PromptWindow`, which applies it to an agent's prompt.

The rules of trimming are in the `trimming` module.
"""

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
from langchain_hivemem.history.additions import REPEATED_QUESTION, RecentAdditions
from langchain_hivemem.history.cuts import MAX_RECENT_CUTS, Cut, RecentCuts
from langchain_hivemem.history.options import BudgetError, WindowOptions
from langchain_hivemem.history.trimming import trim
from langchain_hivemem.messages.counting import TokenCounter, as_json
from langchain_hivemem.messages.llm import ChatModel, chat_model
from langchain_hivemem.messages.turns import as_messages
from langchain_hivemem.prompt.pipeline import Memory, PreparedPrompt, Prompt
from langchain_hivemem.utils.concurrency import run_in_thread

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.tools import BaseTool

WindowInput = PromptValue | str | Sequence[MessageLikeRepresentation]

_CACHED_SCHEMAS = 256


class MessageWindow(Runnable[WindowInput, list[BaseMessage]]):
    """Trims a conversation to a request that providers accept, and always keeps the question.

    A tool call and its results are kept or dropped together. To fit `max_tokens`, the window
    replaces old tool results with stubs, then drops the oldest turns, and then shortens the newest
    results.

    Args:
        capacity: The maximum number of messages, including the preserved ones. The newest human
            message, the newest tool exchange after it and the answer to that exchange are kept
            even if they exceed it.
        max_tokens: The token budget. An error is raised if the required messages do not fit.
        preserve: Messages that begin every window.
        keep_images: If False, every image is replaced with a placeholder.
        max_images: Keep only this many of the newest images.
        max_image_side: Scale inline images down to this many pixels.
        start_on: With "human", a window begins with a human message. With None, it may begin
            with a plain AI message too.
        step: Drop old messages this many at a time, so that providers' prompt caches hit.
        token_counter: A model's name, or a function from a list of messages to a count. The
            middleware's default is the model in the request.
        summarizer: A chat model or its name. It summarizes the dropped messages, and the summary
            follows the system messages. The window then drops many turns at a time, and ignores
            `step`.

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
        self._additions: RecentAdditions | None = None

    def invoke(
        self, input: WindowInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[BaseMessage]:
        """Trim a list of messages or a prompt value. The input is not modified.

        Example:
            model.invoke(MessageWindow(capacity=20).invoke(messages))
        """
        traced: Runnable[Any, list[BaseMessage]] = RunnableLambda(
            lambda messages: trim(messages, self._options, recent=self._recent).messages,
            name=self.get_name(),
        )
        return traced.invoke(input, config)

    async def ainvoke(
        self, input: WindowInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[BaseMessage]:
        """Run `invoke` in a thread."""
        return await run_in_thread(self.invoke, input, config, **kwargs)

    def middleware(self) -> "AgentMiddleware[Any, Any, Any]":
        """Return middleware that trims what the model sees. The graph's state is not changed.

        `max_tokens` covers the system prompt and the tool schemas too, and is lowered to fit the
        model's context. List the middleware after any from other packages that adds to them.

        Example:
            create_agent(model, tools, middleware=[MessageWindow(max_tokens=8000).middleware()])
        """
        from langchain_hivemem.prompt.middleware import middleware_for

        return middleware_for(Memory(window=self._prompt_window()), "MessageWindowMiddleware")

    def __repr__(self) -> str:
        arguments = [
            f"{option.name}={value!r}"
            for option in fields(WindowOptions)
            if option.repr and (value := getattr(self._options, option.name)) != option.default
        ]
        return f"MessageWindow({', '.join(arguments)})"

    def _prompt_window(self) -> "PromptWindow":
        return PromptWindow(self._options, self._recent, self._additions)

    def _for_hive(
        self, storage: Storage, llm: ChatModel | None, max_tokens: int | None
    ) -> "MessageWindow":
        """Return a copy that drops many turns at a time, and reports what each prompt contains.

        The copy summarizes with `llm`, unless this window has a summarizer.
        """
        options = replace(self._options, max_tokens=self._options.max_tokens or max_tokens)
        copy = MessageWindow()
        summarizer = llm if options.summarizer is None else options.summarizer
        copy._options = replace(options, summarizer=summarizer, in_hive=True, clock=storage.clock)
        copy._recent = RecentCuts(storage.cache(MAX_RECENT_CUTS))
        copy._additions = RecentAdditions(storage)
        return copy


class PromptWindow:
    """Fits a whole prompt to a window, including its tools, system message and additions."""

    def __init__(
        self, options: WindowOptions, recent: RecentCuts, additions: RecentAdditions | None = None
    ) -> None:
        self._options, self._recent, self._additions = options, recent, additions
        self.saves_state = options.uses_cuts
        self._schemas: Cache[tuple[int, str, str], tuple[BaseTool, dict[str, Any]]] = Cache(
            _CACHED_SCHEMAS
        )

    def fit(self, prompt: Prompt) -> PreparedPrompt:
        preamble = self._preamble(prompt)
        cut = None if prompt.window_state is None else Cut.from_dict(prompt.window_state)
        # A checkpointer stores the summary, so it is not cached: erasing the user in another
        # process would miss that copy. A subgraph's state starts empty, so it does need the cache.
        config = current_config()
        recent = None if run_checkpointer(config) and not in_subgraph(config) else self._recent
        options = self._options.for_model(prompt.model)
        additions = prompt.additions
        recent_additions = self._additions if prompt.model.has_cheap_cache else None
        carryover = recent_additions.get(prompt.messages) if recent_additions else None
        if additions and prompt.model.may_be_small and not prompt.model.has_cheap_cache:
            additions = (*additions, REPEATED_QUESTION)
        try:
            window = trim(prompt.messages, options, preamble, cut, recent, additions, carryover)
        except BudgetError as error:
            if options.max_tokens == self._options.max_tokens:
                raise
            raise BudgetError(
                f"{error}. The model's context limits max_tokens to {options.max_tokens:,}, so "
                "raise its num_ctx, correct its profile or use a larger model"
            ) from None
        if recent_additions:
            recent_additions.put(prompt.messages, window.additions.carryover)
        request, report = preamble + window.messages, None
        if self._options.in_hive:
            report = {
                "tokens": (window.meter or options.create_meter()).total(request),
                "kept": len(window.positions),
                "dropped": len(prompt.messages) - len(window.positions),
                "notes": [],
                "recalled": [],
                **window.additions.ids,
            }
        state = window.cut.to_dict() if self.saves_state and window.cut != (cut or Cut()) else None
        # If this prompt is fitted again, that must not start from the cut that was just cached.
        prompt = replace(prompt, window_state=window.previous_cut.to_dict())
        added = [text for each in window.additions.added for text in each.texts]
        mark_reply = partial(_mark_reply, request)
        return PreparedPrompt(prompt, window.messages, report, state, mark_reply, added)

    def _preamble(self, prompt: Prompt) -> list[BaseMessage]:
        """Return the schemas and the system message, as messages that a token counter can read."""
        schemas = [tool if isinstance(tool, dict) else self._schema(tool) for tool in prompt.tools]
        schemas += prompt.output_schemas
        tools: list[BaseMessage] = [SystemMessage(as_json(schemas))] if schemas else []
        return [*tools, prompt.system_message] if prompt.system_message else tools

    def _schema(self, tool: "BaseTool") -> dict[str, Any]:
        """Return a tool's schema. The cache keeps the tool alive, so that its id is not reused."""
        from langchain_core.utils.function_calling import convert_to_openai_tool

        key = (id(tool), tool.name, tool.description)
        if (entry := self._schemas.get(key)) is None:
            self._schemas.put(key, entry := (tool, convert_to_openai_tool(tool)))
        return entry[1]


def _mark_reply(prompt: list[BaseMessage], reply: BaseMessage) -> BaseMessage:
    """Record the prompt's fingerprint on a reply that has thinking blocks."""
    return trimming.add_prompt_fingerprint(reply, prompt) if trimming.has_thinking(reply) else reply
