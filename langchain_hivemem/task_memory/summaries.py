"""Asking the developer's model about text of any length, a part at a time."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.llm import PART_CHARACTERS, ChatModel, ask, parts
from langchain_hivemem.task_memory.passages import Passage
from langchain_hivemem.utils.batches import batched

PageAt = Callable[[int], int | None]

_EXTRACTION_PART = 8000  # Small, because the reply can be as long as the part.
_SUMMARIZE = "Summarize the text in at most 300 words. Keep the key facts, names and figures."
_MERGE = "These summarize consecutive parts of one text. Merge them in at most 300 words."
_ANSWER = "Answer the question from the passages alone. If they do not answer it, say so."
_CITE = " Give the page of each fact; a line such as [Page 3] starts one."
_EXTRACT = (
    "List every record in the text as a JSON array of objects with exactly these keys: {}. "
    "Use null for a value that the text does not give, and [] if it has no record. "
    "Reply with the array alone."
)


def answer(llm: ChatModel, question: str, passages: Sequence[Passage]) -> str:
    ordered = sorted(passages, key=lambda passage: passage.offset)
    material = "\n\n".join(f"<passage>\n{_on_page(p.text, p.page)}\n</passage>" for p in ordered)
    cite = _CITE if ordered[0].page else ""
    return ask(llm, _ANSWER + cite, [f"{material}\n\nQuestion: {question}"])[0]


def summarize(llm: ChatModel, text: str, page_at: PageAt) -> str:
    cite, keep = (_CITE, " Keep the page numbers.") if page_at(0) else ("", "")
    summaries = ask(llm, _SUMMARIZE + cite, _parts(text, PART_CHARACTERS, page_at))
    while len(summaries) > 1:
        # At least two go into each merge, so this ends however long the model's replies are.
        size = max(2, PART_CHARACTERS // (max(map(len, summaries)) + 2))
        groups = batched(summaries, size)
        summaries = ask(llm, _MERGE + keep, ["\n\n".join(group) for group in groups])
    return "".join(summaries)


def extract(
    llm: ChatModel, text: str, fields: Sequence[str], page_at: PageAt
) -> list[dict[str, Any]]:
    instruction = _EXTRACT.format(json.dumps(list(fields), ensure_ascii=False))
    pieces = _parts(text, _EXTRACTION_PART, page_at)
    records: list[dict[str, Any]] = []
    for number, reply in enumerate(ask(llm, instruction, pieces)):
        found = _records(reply, fields)
        if found is None:
            found = _records(ask(llm, instruction, [pieces[number]])[0], fields)
        if found is None:
            raise ArgumentError(
                "the model that extracts did not reply with a JSON array of those fields, twice; "
                "try fewer or plainer fields"
            )
        records += found
    return records


def _parts(text: str, size: int, page_at: PageAt) -> list[str]:
    labelled, offset = [], 0
    for part in parts(text, size):
        offset = text.index(part, offset)
        labelled.append(_on_page(part, page_at(offset)))
        offset += len(part)
    return labelled


def _on_page(text: str, page: int | None) -> str:
    """Return text that names its page, even if it starts in the middle of one."""
    mark = f"[Page {page}]"
    return text if page is None or text.startswith(mark) else f"{mark}\n{text}"


def _records(reply: str, fields: Sequence[str]) -> list[dict[str, Any]] | None:
    """Return the records in a reply, or None if it is cut short or holds something else."""
    try:
        found = json.loads(reply[reply.index("[") : reply.rindex("]") + 1], strict=False)
    except ValueError:
        return None
    if not all(isinstance(record, dict) for record in found):
        return None
    folded = [{key.casefold(): value for key, value in record.items()} for record in found]
    if any(record and record.keys().isdisjoint(map(str.casefold, fields)) for record in folded):
        return None
    return [{name: record.get(name.casefold()) for name in fields} for record in folded if record]
