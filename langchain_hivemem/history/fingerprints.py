"""Prompt fingerprints, which say whether Claude's thinking blocks are still valid in a window.

A block is valid after exactly the prompt that produced it. The middleware sees whole requests, so
it marks each reply with a fingerprint of its prompt. For a reply without one, all that is known
is whether the window itself changed something earlier.
"""

import hashlib
import json
from collections.abc import Container, Iterable, Sequence

from langchain_core.messages import BaseMessage

from langchain_hivemem.history.conversation import Conversation
from langchain_hivemem.messages.images import was_pruned
from langchain_hivemem.messages.repair import unbound

_KEY = "hivemem_prompt"
_SENT_FIELDS = ("type", "content", "tool_calls", "invalid_tool_calls", "tool_call_id", "status")


class _Fingerprint:
    def __init__(self, messages: Iterable[BaseMessage]) -> None:
        self._hash = hashlib.blake2b(digest_size=12)
        for message in messages:
            self.add(message)

    def add(self, message: BaseMessage) -> None:
        sent = [message.__dict__.get(name) for name in _SENT_FIELDS]
        self._hash.update(json.dumps(sent, default=str, skipkeys=True).encode())

    def __str__(self) -> str:
        return self._hash.hexdigest()


def has_thinking(message: BaseMessage) -> bool:
    return unbound(message) is not message


def marked(reply: BaseMessage, prompt: Iterable[BaseMessage]) -> BaseMessage:
    """Return a reply with a record of the prompt that its thinking is bound to."""
    metadata = {**reply.response_metadata, _KEY: str(_Fingerprint(prompt))}
    return reply.model_copy(update={"response_metadata": metadata})


def unchanged(body: Sequence[BaseMessage], conversation: Conversation) -> int:
    """Return how many of the first messages of `body` are as the model saw them before."""
    if conversation.is_cut:
        return 0
    positions = range(conversation.start, len(conversation.messages))
    for count, (message, position) in enumerate(zip(body, positions, strict=False)):
        if message != conversation.messages[position] or was_pruned(message):
            return count
    return min(len(body), len(positions))


def with_valid_thinking(
    body: Sequence[BaseMessage],
    intact: int,
    before: Sequence[BaseMessage] | None,
    loop: Container[str | None],
) -> list[BaseMessage]:
    """Remove the thinking that Claude would refuse.

    The first `intact` messages are unchanged. `before` is the rest of the request, if known. The
    thinking of the tool calls in `loop` is bound to no prompt.
    """
    fingerprint = None if before is None else _Fingerprint(before)
    valid = []
    for at, message in enumerate(body):
        if unbound(message, loop) is not message:
            mark = fingerprint and message.response_metadata.get(_KEY)
            if not (mark == str(fingerprint) if mark else at < intact):
                message, intact = unbound(message), 0
        if fingerprint:
            fingerprint.add(message)
        valid.append(message)
    return valid
