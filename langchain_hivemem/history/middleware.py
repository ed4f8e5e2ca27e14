"""A window around each model call of an agent."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import BaseMessage, SystemMessage
from langchain_core.runnables.config import run_in_executor
from langchain_core.utils.function_calling import convert_to_openai_tool

from langchain_hivemem.history import fingerprints
from langchain_hivemem.history.fitting import trim
from langchain_hivemem.history.options import WindowOptions
from langchain_hivemem.messages.counting import as_json

Request = ModelRequest[Any]
Response = ModelResponse[Any]


class MessageWindowMiddleware(AgentMiddleware[Any, Any, Any]):
    def __init__(self, options: WindowOptions) -> None:
        self._options = options

    def wrap_model_call(self, request: Request, handler: Callable[[Request], Response]) -> Response:
        trimmed, prompt = self._trim(request)
        return _marked(handler(trimmed), prompt)

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        # Scaling an image, or loading a vocabulary, would hold up the event loop.
        trimmed, prompt = await run_in_executor(None, self._trim, request)
        return _marked(await handler(trimmed), prompt)

    def _trim(self, request: Request) -> tuple[Request, list[BaseMessage]]:
        """Return the request to send, and all of its prompt as messages."""
        preamble = _preamble(request)
        window: list[Any] = trim(request.messages, self._options, preamble)
        return request.override(messages=window), preamble + window


def _preamble(request: Request) -> list[BaseMessage]:
    """Return the schemas and the system prompt, as messages that a token counter can read."""
    schemas = [
        tool if isinstance(tool, dict) else convert_to_openai_tool(tool) for tool in request.tools
    ]
    if request.response_format is not None:
        specs = ToolStrategy(request.response_format.schema).schema_specs
        schemas += [spec.json_schema for spec in specs]
    tools: list[BaseMessage] = [SystemMessage(as_json(schemas))] if schemas else []
    return [*tools, request.system_message] if request.system_message else tools


def _marked(response: Response, prompt: list[BaseMessage]) -> Response:
    result = [
        fingerprints.marked(reply, prompt) if fingerprints.has_thinking(reply) else reply
        for reply in response.result
    ]
    return replace(response, result=result)
