"""Putting a prompt's report on streamed messages, which are sent before the reply is observed."""

from collections.abc import Callable
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import RunnableConfig

from langchain_hivemem.prompt.pipeline import REPORT_KEY

GetReport = Callable[[], dict[str, Any] | None]


def with_reporter(config: RunnableConfig, get_report: GetReport) -> RunnableConfig:
    """Return a config whose models put the report on their replies, before other callbacks run."""
    callbacks = config.get("callbacks")
    if not (get_report() and isinstance(callbacks, BaseCallbackManager)):
        return config
    callbacks, reporter = callbacks.copy(), _Reporter(get_report)
    callbacks.handlers.insert(0, reporter)
    callbacks.inheritable_handlers.insert(0, reporter)
    return {**config, "callbacks": callbacks}


class _Reporter(BaseCallbackHandler):
    """Puts the report on a reply's first chunk, or on a whole reply, before it is streamed."""

    run_inline = True

    def __init__(self, get_report: GetReport) -> None:
        self._get_report = get_report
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
            message.response_metadata = {
                **message.response_metadata,
                REPORT_KEY: self._get_report(),
            }
