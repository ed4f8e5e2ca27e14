"""The window as `Hive` uses it: with additions, a report on each prompt, and infrequent cuts."""

import pickle
import random
from copy import deepcopy
from itertools import pairwise
from os.path import commonprefix
from statistics import mean
from uuid import uuid4

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableLambda
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

from langchain_hivemem import Hive, MessageWindow
from langchain_hivemem.prompt.middleware import middleware_for
from langchain_hivemem.prompt.pipeline import Addition, AdditionText, Memory, PromptSource
from tests.history.samples import chat, count_message_tokens, exchange, image, texts, words
from tests.support.models import ScriptedModel
from tests.support.openai_server import OpenAIServer

THREAD = {"configurable": {"thread_id": "1"}}


class FakeNotes(PromptSource):
    """A source of one addition. `render` takes the tokens that it may use, and returns its text."""

    tools = ()

    def __init__(self, max_tokens=100, render=words):
        self.max_tokens, self.render = max_tokens, render
        self.kept_messages = []

    def extend(self, scope, prompt):
        def render(kept_messages, tokens):
            self.kept_messages.append(kept_messages)
            return AdditionText(self.render(tokens), ["n1"])

        return prompt.with_addition(Addition("notes", self.max_tokens, render))


def hive_window(**options):
    with Hive(":memory:", **options) as hive:
        return hive.window


def hive_middleware(source, **options):
    """Return the middleware of a hive's window, with `source` instead of notes and recall."""
    # A step of 2 drops one turn at a time, so that the window is filled and makes no large cuts.
    with Hive(":memory:", window=MessageWindow(step=2, **options)) as hive:
        return middleware_for(Memory([source], hive._hive_window._prompt_window()), "Hive")


def prompt_and_state(messages, source, **options):
    model = ScriptedModel(script=["ok"])
    agent = create_agent(model, middleware=[hive_middleware(source, **options)])
    state = agent.invoke({"messages": messages})
    return model.prompts[0], state["messages"]


def test_an_addition_follows_the_question_in_the_request_only():
    notes = FakeNotes()

    prompt, state = prompt_and_state([*chat(50), "q", *exchange("a")], notes, max_tokens=400)

    assert prompt[-3].text == f"q\n\n{words(100)}"
    assert state[-4].text == "q"
    [kept] = notes.kept_messages
    assert kept == state[-1 - len(prompt) : -1]
    assert 380 < count_message_tokens(prompt) <= 400
    assert state[-1].response_metadata["hivemem"] == {
        "tokens": count_message_tokens(prompt),
        "kept": len(prompt),
        "dropped": 103 - len(prompt),
        "notes": ["n1"],
        "recalled": [],
    }


def test_an_addition_is_a_text_block_if_the_question_has_blocks():
    prompt, _ = prompt_and_state([HumanMessage([image()])], FakeNotes(3))

    assert prompt[0].content == [image(), {"type": "text", "text": "\n\nword word word"}]


@pytest.mark.parametrize("size", [330, 385, 393])
def test_additions_shrink_to_fit_a_long_question(size):
    prompt, _ = prompt_and_state([*chat(5), words(size)], FakeNotes(), max_tokens=400)

    assert prompt[-1].text.startswith(words(size))
    assert count_message_tokens(prompt) <= 400


def test_a_tool_result_is_shortened_for_additions_only_if_it_is_too_long_anyway():
    whole, _ = prompt_and_state(["q", *exchange("a", words(350))], FakeNotes(), max_tokens=400)
    shortened, _ = prompt_and_state(["q", *exchange("a", words(3500))], FakeNotes(), max_tokens=400)

    assert whole[-1].text == words(350)
    assert "word" in shortened[0].text
    assert count_message_tokens(shortened) <= 400


def test_an_addition_that_exceeds_the_budget_is_left_out():
    prompt, state = prompt_and_state(["q"], FakeNotes(render=lambda _: words(500)), max_tokens=400)

    assert texts(prompt) == ["q"]
    assert state[-1].response_metadata["hivemem"]["notes"] == []


def test_space_for_additions_is_reserved_in_the_units_of_a_custom_counter():
    def characters(messages):
        return sum(len(message.text) for message in messages)

    prompt, _ = prompt_and_state(chat(300), FakeNotes(), max_tokens=1200, token_counter=characters)

    assert prompt[-2].text.endswith(words(100))
    assert characters(prompt) <= 1200


@pytest.mark.parametrize("disable_streaming", [False, True])
async def test_a_streamed_reply_has_the_report_once(disable_streaming):
    with OpenAIServer() as server:
        model = ChatOpenAI(base_url=server.url, api_key="none", disable_streaming=disable_streaming)
        agent = create_agent(model, middleware=[hive_middleware(FakeNotes())])
        inputs = {"messages": ["q"]}
        streams = [
            list(agent.stream(inputs, stream_mode=["messages", "values"])),
            [event async for event in agent.astream(inputs, stream_mode=["messages", "values"])],
        ]

    for stream in streams:
        first, *rest = (data[0] for mode, data in stream if mode == "messages")
        report = sum(rest, first).response_metadata["hivemem"]
        assert (report["kept"], report["notes"]) == (1, ["n1"])
        assert stream[-1][1]["messages"][-1].response_metadata["hivemem"] == report


def test_a_plain_window_adds_nothing_to_a_reply_or_to_the_state():
    agent = create_agent(ScriptedModel(script=["a"]), middleware=[MessageWindow().middleware()])

    assert agent.invoke({"messages": ["q"]})["messages"][-1].response_metadata == {}
    assert "hivemem_window" not in agent.channels


def repeated_share(prompts):
    """Return the mean share of a prompt that is a common prefix with the previous prompt."""
    sent = ["\n".join(texts(prompt)) for prompt in prompts]
    return mean(
        len(commonprefix([previous, current])) / len(current)  # noqa: RUF071
        for previous, current in pairwise(sent)
    )


@pytest.mark.parametrize("llm", [None, ScriptedModel(script=lambda _: words(20))])
@pytest.mark.parametrize("longest", [5, 25])
def test_each_prompt_repeats_the_one_before_and_uses_most_of_the_budget(longest, llm):
    rng = random.Random(0)

    def text():
        return f"{rng.random():.3} {words(rng.randint(1, longest))}"

    window = hive_window(max_tokens=1500, llm=llm)
    messages, prompts = [], []
    for _ in range(120):
        messages.append(HumanMessage(text()))
        prompts.append(window.invoke(messages))
        messages.append(AIMessage(text()))

    sizes = [count_message_tokens(prompt) for prompt in prompts[60:]]
    assert repeated_share(prompts[60:]) > 0.9
    assert 0.6 * 1500 < mean(sizes) < max(sizes) <= 1500


def test_another_worker_continues_from_the_cut_saved_in_the_thread():
    saver, model = InMemorySaver(), ScriptedModel(script=lambda _: "a")
    for messages in ([*chat(100), "q"], ["next"], ["last"]):
        window = hive_window(max_tokens=500)
        agent = create_agent(model, middleware=[window.middleware()], checkpointer=saver)
        state = agent.invoke({"messages": messages}, THREAD)

    first, _, last = model.prompts
    assert last[:-4] == first
    assert list(state) == ["messages"]


def test_turns_dropped_for_a_huge_result_return_in_the_next_turn():
    window = hive_window(max_tokens=500)
    messages = [*chat(3), "q", *exchange("a", words(5000))]

    assert window.invoke(messages)[0].text == "q"
    assert window.invoke([*messages, AIMessage("a"), "next"])[0].text == "q0"


def test_a_cut_keeps_the_turn_before_the_question():
    turn = [HumanMessage("q"), AIMessage(words(300))]

    window = hive_window(max_tokens=500).invoke([*turn * 3, "Shorter."])

    assert window[:-1] == turn


def test_a_cut_keeps_all_of_the_current_turn():
    turn = [HumanMessage("q"), *exchange("a", words(150)), *exchange("b", words(150))]

    window = hive_window(max_tokens=500).invoke([*chat(50), *turn])

    assert window[-5:] == turn


def summarize_uniquely(prompt):
    return uuid4().hex


@pytest.mark.parametrize(
    "copy",
    [lambda window: window, deepcopy, lambda window: pickle.loads(pickle.dumps(window))],
    ids=["original", "deepcopy", "pickle"],
)
def test_erasing_a_user_clears_the_summaries_that_a_window_has_cached(copy):
    messages = [*chat(100), "q"]
    with Hive(":memory:", max_tokens=500, llm=RunnableLambda(summarize_uniquely)) as hive:
        window = copy(hive.window)
        summary = window.invoke(messages)[0].text
        assert window.invoke(messages)[0].text == summary

        hive.delete_user("ann")

        assert window.invoke(messages)[0].text != summary
