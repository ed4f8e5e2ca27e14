"""The models that can drive the demo."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self
from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from langchain_hivemem import settings
from langchain_hivemem.cli.demo.report import TOOL_NAME
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.handles import HANDLE
from langchain_hivemem.messages.turns import split_turns


class ScriptedModel(BaseChatModel):
    """Fetches the report, searches it and takes a note, as far as its tools allow."""

    tools: Sequence[str] = ()

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Self:
        return self.model_copy(update={"tools": [tool.name for tool in tools]})

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        question, *work = split_turns(messages)[-1]
        results = {step.name: step.text for step in work if isinstance(step, ToolMessage)}
        reply = self._next_step(question.text.split('"')[1], results)
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def _next_step(self, topic: str, results: Mapping[str | None, str]) -> AIMessage:
        if TOOL_NAME not in results:
            return _call(TOOL_NAME)
        handle = HANDLE.search(results[TOOL_NAME])
        if handle and "memory_search" in self.tools and "memory_search" not in results:
            return _call("memory_search", handle=handle[0], query=topic)
        passages = results.get("memory_search", results[TOOL_NAME])
        quote = re.search(rf"{re.escape(topic)}.{{0,100}}", passages, re.IGNORECASE | re.DOTALL)
        finding = " ".join(quote[0].split()) if quote else f"{topic} is not in the report"
        if "remember_note" in self.tools and "remember_note" not in results:
            return _call("remember_note", text=finding)
        return AIMessage(f"The report says: {finding}")


def openai_model(name: str, base_url: str | None) -> BaseChatModel:
    from langchain_openai import ChatOpenAI
    from pydantic import SecretStr

    key = settings.get("openai.api_key") or os.environ.get("OPENAI_API_KEY")
    if not key and not base_url:
        raise ArgumentError(
            "--model needs a key; set OPENAI_API_KEY, or run: "
            "hivemem config set openai.api_key --secret"
        )
    return ChatOpenAI(model=name, base_url=base_url, api_key=SecretStr(key or "none"), timeout=120)


def _call(name: str, **arguments: str) -> AIMessage:
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": uuid4().hex}])
