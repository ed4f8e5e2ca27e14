"""A fake of OpenAI's, Anthropic's and Bedrock's APIs on loopback, for their real clients."""

import json
import uuid

from langchain.agents import create_agent

from tests.support import openai_server, prompt_cache
from tests.support.chats import SYSTEM, build_graph
from tests.support.loopback import LoopbackServer

APIS = ("openai", "openai responses", "claude", "bedrock converse", "bedrock invoke")
SETUPS = ("agent", "wrap", "caching middleware first", "caching middleware last", "deepagents")
_USAGE = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}


class ProviderServer(LoopbackServer):
    """`reply(request_body)` returns text, or a tool's name and arguments. None is an error.

    `requests` holds every request's body. One whose cache breakpoints are invalid is refused.
    """

    def __init__(self, reply=lambda body: "OK."):
        super().__init__(Handler)
        self.reply, self.requests = reply, []

    def model(self, api, **options):
        """Return LangChain's client for one of `APIS`."""
        if api.startswith("openai"):
            from langchain_openai import ChatOpenAI

            options = {"model": "gpt-5.6-luna", "use_responses_api": "responses" in api} | options
            return ChatOpenAI(base_url=self.url, api_key="none", **options)
        if api == "claude":
            from langchain_anthropic import ChatAnthropic

            options = {"model": "claude-sonnet-5", "max_tokens": 1000} | options
            return ChatAnthropic(base_url=self.url, api_key="none", **options)
        from langchain_aws import ChatBedrock, ChatBedrockConverse

        options = {"model": "us.anthropic.claude-sonnet-5", "max_tokens": 1000} | options
        login = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
        client = ChatBedrockConverse if "converse" in api else ChatBedrock
        return client(endpoint_url=self.url, region_name="us-east-1", **login, **options)


def build(setup, hive, model, tools=(), **caching_options):
    """Return a graph with a hive's memory, in one of the `SETUPS`."""
    if setup == "wrap":
        return build_graph(hive, model, tools)
    create, middleware = create_agent, hive.middleware()
    if setup == "deepagents":
        from deepagents import create_deep_agent as create
    elif setup != "agent":
        caching = caching_middleware(model, **caching_options)
        middleware.insert(0 if setup.endswith("first") else len(middleware), caching)
    return create(
        model, list(tools), system_prompt=SYSTEM, middleware=middleware, checkpointer=hive.saver
    )


def caching_middleware(model, **options):
    if "Bedrock" in type(model).__name__:
        from langchain_aws.middleware.prompt_caching import BedrockPromptCachingMiddleware

        return BedrockPromptCachingMiddleware(**options)
    from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware

    return AnthropicPromptCachingMiddleware(**options)


def combinations():
    """Yield each API with each setup that applies to it."""
    for api in APIS:
        for setup in SETUPS:
            if not (api.startswith("openai") and setup.startswith("caching")):
                yield api, setup


class Handler(openai_server.Handler):
    def do_POST(self):
        service = self.server.service
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        service.requests.append(body)
        reason = prompt_cache.refusal(body)
        if reason or (reply := service.reply(body)) is None:
            error = {"message": reason or "the model is down"}
            return self.send(400, "application/json", json.dumps({"error": error, **error}))
        endpoint = self.path.partition("?")[0].rpartition("/")[2]
        answer = {"completions": completion, "responses": response, "converse": converse}
        result = answer.get(endpoint, claude_message)(reply, uuid.uuid4().hex)
        return self.send(
            200, "application/json", json.dumps({"model": body.get("model"), **result})
        )


def completion(reply, key):
    message = {"role": "assistant", "content": reply}
    if not isinstance(reply, str):
        message = openai_server.tool_call(reply[0], **reply[1])
    return {"id": key, "choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}


def response(reply, key):
    if isinstance(reply, str):
        content = [{"type": "output_text", "text": reply, "annotations": []}]
        item = {"type": "message", "id": f"msg_{key}", "role": "assistant", "content": content}
    else:
        item = {"type": "function_call", "id": f"fc_{key}", "call_id": key, "name": reply[0]}
        item["arguments"] = json.dumps(reply[1])
    return {"id": f"resp_{key}", "object": "response", "status": "completed", "output": [item]}


def claude_message(reply, key):
    block = {"type": "text", "text": reply}
    if not isinstance(reply, str):
        block = {"type": "tool_use", "id": key, "name": reply[0], "input": reply[1]}
    message = {"id": key, "type": "message", "role": "assistant", "content": [block]}
    return message | {"stop_reason": "end_turn", "usage": _USAGE}


def converse(reply, key):
    block = {"text": reply}
    if not isinstance(reply, str):
        block = {"toolUse": {"toolUseId": key, "name": reply[0], "input": reply[1]}}
    return {
        "output": {"message": {"role": "assistant", "content": [block]}},
        "stopReason": "end_turn",
        "usage": {"inputTokens": 1, "outputTokens": 1, "totalTokens": 2},
        "metrics": {"latencyMs": 1},
    }
