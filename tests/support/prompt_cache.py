"""Scoring captured requests by each provider's documented rule for prompt caching.

Every provider writes a prefix to its cache only at a breakpoint, and only from 1,024 tokens.

- OpenAI, from GPT-5.6, writes at the last user message or tool result, and at the latest three
  explicit breakpoints. It reads at those, and at the ends of earlier such messages, up to the
  latest 50 in all.
- Claude writes at up to four breakpoints, and reads at each and up to 20 blocks before it. A
  `cache_control` on the request is a breakpoint at its end. Bedrock has the same rule.

Nothing expires, so this is the score of a chat without long pauses. Tokens are GPT-4o's.
"""

import json
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b
from itertools import accumulate

from langchain_hivemem.messages.tokens import text_counter

MIN_TOKENS = 1024
MARKS = ("prompt_cache_breakpoint", "cache_control", "cachePoint")


@dataclass
class Block:
    role: str
    text: str
    mark: dict | None = None
    ends_message: bool = False


@dataclass
class Usage:
    """The tokens of some prompts, and how many of them were read from and written to the cache."""

    total: int = 0
    read: int = 0
    written: int = 0

    def __add__(self, other):
        return Usage(self.total + other.total, self.read + other.read, self.written + other.written)

    @property
    def share(self):
        return self.read / self.total

    @property
    def cost(self):
        """The price in uncached tokens. A read costs 0.1 of one, and a write 1.25."""
        return self.total - 0.9 * self.read + 0.25 * self.written


def score(requests):
    """Return the `Usage` of request bodies that were sent in this order."""
    usage, cached, count = Usage(), set(), cache(text_counter())
    for body in requests:
        blocks = blocks_of(body)
        tokens = list(accumulate(count(block.text) for block in blocks))
        keys = list(accumulate(blocks, extend_key, initial=b""))[1:]
        reads, writes = (openai_rule if is_openai(body) else claude_rule)(body, blocks)
        writes = [at for at in writes if tokens[at] >= MIN_TOKENS]
        read = max((tokens[at] for at in reads if keys[at] in cached), default=0)
        usage.total += tokens[-1]
        usage.read += read
        usage.written += max([read, *(tokens[at] for at in writes)]) - read
        cached.update(keys[at] for at in writes)
    return usage


def refusal(body):
    """Return why the provider would reject a request's breakpoints, or None."""
    text, marks = json.dumps(body), [block.mark for block in blocks_of(body) if block.mark]
    own = MARKS[0] if is_openai(body) else MARKS[2] if "inferenceConfig" in body else MARKS[1]
    if foreign := [key for key in MARKS if key != own and f'"{key}"' in text]:
        return f"unknown field {foreign[0]}"
    if is_openai(body):
        is_supported = body["model"] >= "gpt-5.6"
        return None if is_supported or not marks else f"{own} is not supported on this model"
    if any(block.text.startswith('{"') and f'"{own}"' in block.text for block in blocks_of(body)):
        return "a breakpoint is nested in a tool's result"
    marks += filter(None, [body.get("cache_control")])
    lifetimes = [mark.get("ttl", "5m") for mark in marks]
    if lifetimes != sorted(lifetimes):
        return "a 1h breakpoint follows a 5m one"
    return f"{len(marks)} breakpoints" if len(marks) > 4 else None


def is_openai(body):
    return body.get("model", "").startswith("gpt")


def openai_rule(body, blocks):
    explicit = [at for at, block in enumerate(blocks) if block.mark]
    ends = [at for at, b in enumerate(blocks) if b.ends_message and b.role in ("user", "tool")]
    return sorted({*explicit, *ends})[-50:], [*explicit[-3:], *ends[-1:]]


def claude_rule(body, blocks):
    marked = [at for at, block in enumerate(blocks) if block.mark]
    marked += [len(blocks) - 1] if body.get("cache_control") else []
    return [at for end in marked for at in range(max(0, end - 19), end + 1)], marked


def extend_key(key, block):
    return blake2b(key + f"{block.role}:{block.text}".encode()).digest()


def with_blocks(part):
    """Return a part whose content is a list. Text is a short form of that."""
    if isinstance(part.get("content"), str):
        return part | {"content": [{"type": "text", "text": part["content"]}]}
    return part


def blocks_of(body):
    """Return a request's tools, system prompt and messages, in the order that a model reads."""
    tools = body.get("tools") or body.get("toolConfig", {}).get("tools", [])
    sections = [("tools", tools), ("system", body.get("system") or [])]
    for message in body.get("messages") or body["input"]:
        content = message.get("content") if "role" in message else [message]
        role = message.get("role") or ("tool" if "output" in message else "assistant")
        sections += [(role, content or []), (role, message.get("tool_calls", []))]
    blocks = []
    for role, content in sections:
        for part in [{"text": content}] if isinstance(content, str) else content:
            if "cachePoint" not in part:
                rest = {key: value for key, value in part.items() if key not in MARKS}
                blocks.append(Block(role, part.get("text") or json.dumps(with_blocks(rest))))
            blocks[-1].mark = next((part[key] for key in MARKS if key in part), None)
        if content:
            blocks[-1].ends_message = True
    return blocks
