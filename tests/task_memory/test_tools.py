import base64
import csv
import io
import json
import re

import pytest
from langchain.agents import create_agent
from PIL import Image

from langchain_hivemem import TaskMemory
from langchain_hivemem.messages.tokens import count_tokens
from tests.support.models import ScriptedModel, call
from tests.support.openai_server import OpenAIServer
from tests.task_memory.samples import LONG, call_memory_tool, handle_in, png

BASIC = ["memory_read", "memory_search", "memory_sql"]
WITH_LLM = ["memory_query", "memory_summarize", "memory_extract"]


def memory_with_llm(script):
    llm = ScriptedModel(script=script)
    return TaskMemory(":memory:", llm=llm, embeddings=False), llm


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, BASIC),
        ({"llm": ScriptedModel(script=[])}, BASIC + WITH_LLM),
        ({"save_dir": "out"}, [*BASIC, "memory_save"]),
        ({"allowlist": ["memory_sql", "memory_save"]}, ["memory_sql"]),
        ({"allowlist": []}, []),
    ],
)
def test_only_allowed_tools_whose_required_option_is_set_are_offered(options, names):
    assert [tool.name for tool in TaskMemory(":memory:", **options).tools()] == names


@pytest.mark.parametrize("text", [LONG[:30_000], "缓存会话" * 2000], ids=["english", "chinese"])
def test_following_the_next_offset_reads_the_whole_text_in_bounded_slices(memory, text):
    handle, offset, slices = memory.put(text), 0, []
    while offset is not None:
        answer = call_memory_tool(
            memory, "memory_read", handle=handle, offset=offset, limit=10**9
        ).content
        assert count_tokens(answer) <= 2000
        content, _, footer = answer.rpartition("\n[")
        slices.append(content)
        next_offset = re.search(r"next offset: (\d+)", footer)
        offset = int(next_offset[1]) if next_offset else None

    assert "".join(slices) == text
    assert len(slices) > 1


def test_an_offset_can_count_from_the_end_but_not_pass_it(memory):
    handle = memory.put("abcdef")

    assert call_memory_tool(memory, "memory_read", handle=handle, offset=-2).content.startswith(
        "ef\n"
    )
    assert (
        "6 characters" in call_memory_tool(memory, "memory_read", handle=handle, offset=9).content
    )


def test_an_image_is_read_scaled_down(memory):
    [block] = call_memory_tool(memory, "memory_read", handle=memory.put(png((3000, 1500)))).content
    assert Image.open(io.BytesIO(base64.b64decode(block["base64"]))).size == (1024, 512)


@pytest.mark.parametrize(("data", "cause"), [(png()[:60], "damaged"), (b"%PDF-1.4", "not text")])
def test_bytes_that_cannot_be_shown_get_an_error(memory, data, cause):
    assert cause in call_memory_tool(memory, "memory_read", handle=memory.put(data)).content


@pytest.mark.parametrize("off_prompt", [None, False])
def test_reading_a_sealed_artifact_says_what_can_be_done_instead(memory, off_prompt):
    handle = memory.put("private", off_prompt=True)

    answer = call_memory_tool(memory, "memory_read", handle=handle, off_prompt=off_prompt).content

    assert "memory_search, memory_sql, or a tool" in answer
    assert "private" not in answer


def test_a_run_that_seals_everything_overrides_off_prompt_false_on_the_tools(memory):
    arguments = {"handle": memory.put("open text"), "query": "text", "off_prompt": False}

    for name in ("memory_read", "memory_search"):
        assert (
            "open text"
            not in call_memory_tool(memory, name, {"off_prompt": True}, **arguments).content
        )


def test_a_question_is_answered_from_the_best_passages():
    memory, llm = memory_with_llm(["7741"])
    handle = memory.put(f"{LONG}The vault code is 7741.\n{LONG}")

    assert (
        call_memory_tool(memory, "memory_query", handle=handle, question="What vault code?").content
        == "7741"
    )
    assert "The vault code is 7741." in llm.prompts[0][-1].text
    assert len(llm.prompts[0][-1].text) < 15_000


@pytest.mark.parametrize("padding", [0, 30_000], ids=["brief model", "model that never shortens"])
def test_a_summary_covers_all_of_a_long_text_in_parts(padding):
    memory, llm = memory_with_llm(
        lambda prompt: " ".join(re.findall(r"FACT\d+", prompt[-1].text)) + "." * padding
    )
    handle = memory.put("".join(f"FACT{n} {LONG[:10_000]}" for n in range(20)))

    summary = call_memory_tool(memory, "memory_summarize", handle=handle, as_handle=True)

    facts = memory.load(handle_in(summary)).text.rstrip(".").split()
    assert facts == [f"FACT{n}" for n in range(20)]
    assert max(len(prompt[-1].text) for prompt in llm.prompts) <= 24_000 + 2 * padding


def find_people(prompt):
    people = re.findall(r"(\S+) owes (\S+)\.\n", prompt[-1].text)
    return "```json\n" + json.dumps([{"Name": name, "sum": int(n)} for name, n in people]) + "\n```"


def test_records_are_extracted_once_each_from_all_parts():
    memory, llm = memory_with_llm(find_people)
    handle = memory.put("".join(f"P{n} owes {n}.\n{LONG[:900]}\n" for n in range(40)))

    extracted = call_memory_tool(
        memory, "memory_extract", handle=handle, format="JSON", fields=["name", "sum"]
    )

    assert json.loads(extracted.content) == [{"name": f"P{n}", "sum": n} for n in range(40)]
    assert len(llm.prompts) > 3


def test_formulas_in_extracted_csv_are_escaped():
    cells = ["=cmd|' /C calc'!A0", "+1+1", "@SUM(A1)", "-2+3", " =1", "a\r=1", "-5", -5, 'b,"c"']
    memory, _ = memory_with_llm([json.dumps([{"=x": cell} for cell in cells])])

    extracted = call_memory_tool(
        memory, "memory_extract", handle=memory.put("text"), format="csv", fields=["=x"]
    )

    assert [cell for [cell] in csv.reader(io.StringIO(extracted.content, newline=""))] == [
        *(f"'{cell}" for cell in ["=x", *cells[:5]]),
        *map(str, cells[5:]),
    ]


@pytest.mark.parametrize(("second", "status"), [('[{"a": 1}]', "success"), ("Sorry.", "error")])
def test_a_truncated_extraction_reply_is_discarded_and_retried_once(second, status):
    memory, _ = memory_with_llm(['[{"a": [1]}, {"a": 2', second])
    extracted = call_memory_tool(
        memory, "memory_extract", handle=memory.put("text"), format="csv", fields=["a"]
    )
    assert extracted.status == status


def test_the_inner_llm_is_not_streamed_to_the_user():
    memory, _ = memory_with_llm(["inner reply"])
    model = ScriptedModel(script=[call("memory_summarize", handle=memory.put("text")), "Done."])

    stream = create_agent(model, memory.tools()).stream(
        {"messages": ["Go."]}, stream_mode="messages"
    )

    assert [message.type for message, _ in stream if message.text == "inner reply"] == ["tool"]


def test_the_llm_can_be_given_by_name(monkeypatch):
    with OpenAIServer(lambda _: "A summary.") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        memory = TaskMemory(":memory:", llm="openai:gpt-4o-mini")

        assert (
            call_memory_tool(memory, "memory_summarize", handle=memory.put("text")).content
            == "A summary."
        )
