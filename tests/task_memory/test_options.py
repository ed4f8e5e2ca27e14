from datetime import timedelta
from functools import reduce

import pytest

from langchain_hivemem import HiveMemError, TaskMemory
from tests.task_memory.samples import call_memory_tool, returning


def undocumented(text: str):
    return text


INVALID_CALLS = {
    "retention must be longer than zero": lambda _: TaskMemory(retention=timedelta(0)),
    "allowlist must be a list of names": lambda _: TaskMemory(allowlist=5),
    "cannot use llm='nonsense'": lambda _: TaskMemory(llm="nonsense"),
    "accepts must be a list of names, not 5": lambda memory: memory.wrap(returning(1), accepts=5),
    "accepts must be a list": lambda memory: memory.middleware(accepts={"fetch": [["text"]]}),
    "must have a docstring": lambda memory: memory.wrap(undocumented),
    "unknown charset 'utf-9'": lambda memory: memory.put(
        b"a", media_type="text/csv; charset=utf-9"
    ),
    "recursion": lambda memory: memory.put(reduce(lambda inner, _: [inner], range(100_000), [])),
}


@pytest.mark.parametrize("cause", INVALID_CALLS)
def test_an_invalid_argument_raises_a_hivemem_value_error_that_names_the_cause(memory, cause):
    with pytest.raises(HiveMemError, match=cause) as raised:
        INVALID_CALLS[cause](memory)
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize("charset", ["latin-1", "ISO-8859-1", "windows-1252", "utf-8", "utf-16"])
def test_a_charset_may_be_named_in_any_of_its_spellings(memory, charset):
    text = "Ort;Betrag\nKöln;12\nUlm;7\n"

    handle = memory.put(text.encode(charset), media_type=f"text/csv; charset={charset}")

    assert memory.load(handle).text == text


def test_a_sealed_answer_shows_its_size_only_if_its_source_is_not_sealed(memory):
    def search(handle):
        return call_memory_tool(
            memory, "memory_search", off_prompt=True, handle=handle, query="boats"
        ).content

    assert "bytes)" in search(memory.put("The boats."))
    assert "bytes" not in search(memory.put("The boats.", off_prompt=True))
