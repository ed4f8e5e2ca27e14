"""The window as `Hive` uses it: with additions, a report on each prompt, and rare cuts."""

import random
from itertools import pairwise
from os.path import commonprefix
from statistics import mean

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, wrap_model_call
from langchain_core.messages import AIMessage, HumanMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

from langchain_hivemem import MessageWindow
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.history.window import for_hive
from langchain_hivemem.messages.additions import Addition, Supplied, with_addition
from tests.history.samples import chat, count_message_tokens, exchange, image, texts, words
from tests.support.models import ScriptedModel
from tests.support.openai_server import OpenAIServer

THREAD = {"configurable": {"thread_id": "1"}}


class Adding(AgentMiddleware):
    def __init__(self, max_tokens=100, text=lambda tokens: words(tokens)):
        self.asked = []

        def supply(kept, tokens):
            self.asked.append((kept, tokens))
            return Supplied(text(tokens), ["n1"])

        self.addition = Addition("notes", max_tokens, supply)

    def wrap_model_call(self, request, handler):
        return handler(request.override(state=with_addition(request.state, self.addition)))

    async def awrap_model_call(self, request, handler):
        return await self.wrap_model_call(request, handler)


def prompt_and_state(messages, adding, **options):
    model = ScriptedModel(script=["ok"])
    agent = create_agent(model, middleware=[adding, MessageWindow(**options).middleware()])
    state = agent.invoke({"messages": messages})
    return model.prompts[0], state["messages"]


def test_an_addition_follows_the_question_in_the_request_only():
    adding = Adding()

    prompt, state = prompt_and_state([*chat(50), "q", *exchange("a")], adding, max_tokens=400)

    assert prompt[-3].text == f"q\n\n{words(100)}"
    assert state[-4].text == "q"
    [(kept, _)] = adding.asked
    assert kept == state[-1 - len(prompt) : -1]
    assert 380 < count_message_tokens(prompt) <= 400
    assert state[-1].response_metadata["hivemem"] == {
        "tokens": count_message_tokens(prompt),
        "kept": len(prompt),
        "dropped": 103 - len(prompt),
        "notes": ["n1"],
        "recalled": [],
    }


def test_an_addition_is_a_block_of_a_question_that_has_blocks():
    prompt, _ = prompt_and_state([HumanMessage([image()])], Adding(3))

    assert prompt[0].content == [image(), {"type": "text", "text": "\n\nword word word"}]


@pytest.mark.parametrize("size", [330, 385, 393])
def test_additions_give_way_to_a_question_that_needs_the_room(size):
    prompt, _ = prompt_and_state([*chat(5), words(size)], Adding(), max_tokens=400)

    assert prompt[-1].text.startswith(words(size))
    assert count_message_tokens(prompt) <= 400


def test_a_result_is_not_shortened_for_additions_unless_it_must_be_anyway():
    whole, _ = prompt_and_state(["q", *exchange("a", words(350))], Adding(), max_tokens=400)
    cut, _ = prompt_and_state(["q", *exchange("a", words(3500))], Adding(), max_tokens=400)

    assert whole[-1].text == words(350)
    assert "word" in cut[0].text
    assert count_message_tokens(cut) <= 400


def test_an_addition_that_takes_more_than_it_may_is_left_out():
    prompt, state = prompt_and_state(["q"], Adding(text=lambda _: words(500)), max_tokens=400)

    assert texts(prompt) == ["q"]
    assert state[-1].response_metadata["hivemem"]["notes"] == []


def test_the_reserve_is_in_the_units_of_a_users_counter():
    def characters(messages):
        return sum(len(message.text) for message in messages)

    prompt, _ = prompt_and_state(chat(300), Adding(), max_tokens=1200, token_counter=characters)

    assert prompt[-2].text.endswith(words(100))
    assert characters(prompt) <= 1200


@pytest.mark.parametrize("disable_streaming", [False, True])
async def test_a_streamed_reply_has_the_report_once(disable_streaming):
    with OpenAIServer() as server:
        model = ChatOpenAI(base_url=server.url, api_key="none", disable_streaming=disable_streaming)
        agent = create_agent(model, middleware=[Adding(), MessageWindow().middleware()])
        given = {"messages": ["q"]}
        streams = [
            list(agent.stream(given, stream_mode=["messages", "values"])),
            [each async for each in agent.astream(given, stream_mode=["messages", "values"])],
        ]

    for stream in streams:
        first, *rest = (data[0] for mode, data in stream if mode == "messages")
        report = sum(rest, first).response_metadata["hivemem"]
        assert (report["kept"], report["notes"]) == (1, ["n1"])
        assert stream[-1][1]["messages"][-1].response_metadata["hivemem"] == report


@pytest.mark.parametrize(("marked", "expected"), [(0, True), (2, False)])
def test_claudes_cache_gets_a_mark_before_the_additions_if_one_is_free(marked, expected):
    from langchain_anthropic import ChatAnthropic
    from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware

    claude, payloads = ChatAnthropic(model="claude-opus-5-5", api_key="none"), []

    @wrap_model_call
    def record(request, handler):
        payloads.append(claude._get_request_payload(request.messages))
        return AIMessage("a")

    own = {"type": "text", "text": "q", "cache_control": {"type": "ephemeral"}}
    caching, window = AnthropicPromptCachingMiddleware(), MessageWindow().middleware()
    agent = create_agent(claude, system_prompt="s", middleware=[caching, Adding(), window, record])
    agent.invoke({"messages": [HumanMessage(["Hello", *[own] * marked]), AIMessage("a"), "q"]})

    assert ("cache_control" in str(payloads[0]["messages"][1])) == expected


def test_a_plain_window_adds_nothing_to_a_reply_or_to_the_state():
    agent = create_agent(ScriptedModel(script=["a"]), middleware=[MessageWindow().middleware()])

    assert agent.invoke({"messages": ["q"]})["messages"][-1].response_metadata == {}
    assert "hivemem_window" not in agent.channels


def repeated(prompts):
    sent = ["\n".join(texts(prompt)) for prompt in prompts]
    return mean(len(commonprefix(pair)) / len(pair[1]) for pair in pairwise(sent))  # noqa: RUF071


@pytest.mark.parametrize("llm", [None, ScriptedModel(script=lambda _: words(20))])
@pytest.mark.parametrize("longest", [5, 25])
def test_each_prompt_repeats_the_one_before_and_uses_most_of_the_budget(longest, llm):
    chance = random.Random(0)

    def text(_=None):
        return f"{chance.random():.3} {words(chance.randint(1, longest))}"

    window = for_hive(MessageWindow(max_tokens=1500), llm, Clock())
    messages, prompts = [], []
    for _ in range(120):
        messages.append(HumanMessage(text()))
        prompts.append(window.invoke(messages))
        messages.append(AIMessage(text()))

    sizes = [count_message_tokens(prompt) for prompt in prompts[60:]]
    assert repeated(prompts[60:]) > 0.9
    assert 0.6 * 1500 < mean(sizes) < max(sizes) <= 1500


def test_a_threads_cut_holds_for_another_worker():
    saver, model = InMemorySaver(), ScriptedModel(script=lambda _: "a")
    for messages in ([*chat(100), "q"], ["next"], ["last"]):
        window = for_hive(MessageWindow(max_tokens=500), None, Clock())
        agent = create_agent(model, middleware=[window.middleware()], checkpointer=saver)
        state = agent.invoke({"messages": messages}, THREAD)

    first, _, last = model.prompts
    assert last[:-4] == first
    assert list(state) == ["messages"]


def test_turns_that_a_huge_result_pushed_out_come_back_after_it():
    window = for_hive(MessageWindow(max_tokens=500), None, Clock())
    messages = [*chat(3), "q", *exchange("a", words(5000))]

    assert window.invoke(messages)[0].text == "q"
    assert window.invoke([*messages, AIMessage("a"), "next"])[0].text == "q0"


def test_a_deep_cut_leaves_the_answer_that_the_question_may_be_about():
    turn = [HumanMessage("q"), AIMessage(words(300))]

    window = for_hive(MessageWindow(max_tokens=500), None, Clock()).invoke([*turn * 3, "Shorter."])

    assert window[:-1] == turn


def test_a_deep_cut_leaves_the_running_turn_whole():
    turn = [HumanMessage("q"), *exchange("a", words(150)), *exchange("b", words(150))]

    window = for_hive(MessageWindow(max_tokens=500), None, Clock()).invoke([*chat(50), *turn])

    assert window[-5:] == turn
