"""`MessageWindow`."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, Literal

from langchain_core.messages import BaseMessage, MessageLikeRepresentation
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda

from langchain_hivemem.core.clock import Clock
from langchain_hivemem.history.cuts import RecentCuts
from langchain_hivemem.history.options import WindowOptions
from langchain_hivemem.history.trimming import trim
from langchain_hivemem.messages.counting import TokenCounter
from langchain_hivemem.messages.llm import ChatModel, chat_model
from langchain_hivemem.messages.turns import as_messages

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware

WindowInput = PromptValue | str | Sequence[MessageLikeRepresentation]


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
        from langchain_hivemem.history.middleware import MessageWindowMiddleware

        return MessageWindowMiddleware(self._options, self._recent)

    def __repr__(self) -> str:
        options = (option for option in fields(WindowOptions) if option.repr)
        values = ((option, getattr(self._options, option.name)) for option in options)
        given = (f"{option.name}={value!r}" for option, value in values if value != option.default)
        return f"MessageWindow({', '.join(given)})"


def for_hive(window: MessageWindow, llm: ChatModel | None, clock: Clock) -> MessageWindow:
    """Return a copy of a window that cuts rarely and deeply, and reports on each prompt.

    It summarizes with `llm` unless it has a summarizer. A `step` of the user's is left to work.
    """
    options, steady = window._options, MessageWindow()
    summarizer = llm if options.summarizer is None else options.summarizer
    steady._options = replace(options, summarizer=summarizer, is_under_hive=True, clock=clock)
    return steady
