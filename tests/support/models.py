"""A chat model that follows a script, and keeps what it was sent."""

import uuid
from collections.abc import Callable

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from pydantic import Field


def call(tool, /, **args):
    """Return an AI message that calls one tool."""
    return AIMessage("", tool_calls=[{"name": tool, "args": args, "id": uuid.uuid4().hex}])


class ScriptedModel(BaseChatModel):
    """`script` is a function from the prompt to a reply, or a list of replies and such functions.

    A reply is text or an AI message.
    """

    script: Callable | list
    prompts: list = Field(default_factory=list)

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        self.prompts.append(messages)
        step = self.script if callable(self.script) else self.script[len(self.prompts) - 1]
        reply = step(messages) if callable(step) else step
        message = AIMessage(reply) if isinstance(reply, str) else reply.model_copy()
        return ChatResult(generations=[ChatGeneration(message=message)])


class CachingModel(ScriptedModel):
    """A model with a cheap prompt cache that needs no breakpoints."""

    model_name: str = "gpt-5.5"
