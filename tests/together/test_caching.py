"""Prompt caching, scored by each provider's rule on the requests that its real client sends."""

import json
import random
import re
from itertools import cycle, product
from unittest import mock

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage

from langchain_hivemem import Hive, MessageWindow, Notes
from tests.history.samples import count_message_tokens, image, words
from tests.support import providers
from tests.support.chats import ask, ask_chain, build_agent, build_chain, config_for, last_prompt
from tests.support.models import CachingModel, ScriptedModel, call
from tests.support.prompt_cache import blocks_of, score
from tests.support.providers import ProviderServer, build

TOPICS = ["garden", "bicycle", "kitchen", "piano", "camera"]
ASPECTS = ["price", "repair", "color", "delivery"]
QUESTIONS = [f"What did I say about the {a} of my {t}?" for a, t in product(ASPECTS, TOPICS)]
SUBJECTS = [*TOPICS, "volcano", "harbor", "violin", "glacier", "orchard"]
ANSWER = words(80)


def look(page: int) -> str:
    """Look at a page."""
    return f"Page {page}: {words(100)}"


@pytest.fixture(autouse=True)
def no_embeddings(monkeypatch):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")


@pytest.fixture
def server():
    with ProviderServer(lambda _: ANSWER) as server:
        yield server


def notes_of(hive, user="ada"):
    return Notes(hive.store, project="p", user_id=user, author=user)


def filled_hive(clock, **options):
    """Return a hive whose notes and recall use up most of their budgets for the `QUESTIONS`."""
    hive = Hive(":memory:", project="p", clock=clock, **options)
    agent = build_agent(hive, ScriptedModel(script=[]))
    ids = random.Random(0)  # Notes' ids differ in their number of tokens.
    for topic in TOPICS:
        messages = []
        for number, aspect in enumerate(ASPECTS * 2):
            said = f"I think that the {aspect} of my {topic} was number {number}, {words(25)}."
            messages += [HumanMessage(said), AIMessage(f"I see, {number} for the {topic}.")]
        agent.update_state(config_for(topic), {"messages": messages})
        with mock.patch("secrets.token_hex", lambda size: ids.randbytes(size).hex()):
            notes_of(hive).remember_many({"text": f"The {topic} has a good {a}."} for a in ASPECTS)
    return hive


@pytest.fixture
def hive(clock):
    with filled_hive(clock) as hive:
        yield hive


def marks_in(body):
    return [block.mark for block in blocks_of(body) if block.mark]


@pytest.mark.parametrize(("api", "setup"), list(providers.combinations()))
def test_most_of_a_chat_with_notes_and_recall_is_cached(server, clock, api, setup):
    with filled_hive(clock) as hive:
        graph = build(setup, hive, server.model(api))
        reports = [ask(graph, text, "t").response_metadata["hivemem"] for text in QUESTIONS]
        stored = str(graph.get_state(config_for("t")).values["messages"])
    assert all(r["notes"] and len(r["recalled"]) > 5 and r["tokens"] <= 8000 for r in reports)
    assert score(server.requests).share >= 0.75
    assert not re.search("cache_control|cachePoint|breakpoint|earlier_messages", stored)


@pytest.mark.parametrize("api", providers.APIS)
def test_a_graph_sends_the_same_requests_as_an_agent(server, clock, api):
    def requests(setup):
        server.requests.clear()
        with filled_hive(clock) as hive:
            graph = build(setup, hive, server.model(api))
            for text in QUESTIONS[:3]:
                ask(graph, text, "t")
        return list(map(blocks_of, server.requests))

    assert requests("wrap") == requests("agent")


@pytest.mark.parametrize(
    ("api", "setup"),
    [
        *product(["openai", "claude", "bedrock converse", "bedrock invoke"], ["agent"]),
        *product(["claude", "bedrock converse", "bedrock invoke"], ["caching middleware last"]),
    ],
)
def test_the_turn_before_a_long_tool_loop_is_still_read_from_the_cache(server, clock, api, setup):
    steps = iter([ANSWER, *(("look", {"page": page}) for page in range(12)), ANSWER, ANSWER])
    server.reply = lambda _: next(steps)
    with filled_hive(clock) as hive:
        graph = build(setup, hive, server.model(api), [look])
        for text in QUESTIONS[:3]:
            ask(graph, text, "t")
    *earlier, last = server.requests
    assert score(server.requests).read - score(earlier).read >= score(earlier[:1]).total
    assert score(earlier).share > 0.7
    assert "Page 11" in json.dumps(last)


@pytest.mark.parametrize(
    ("api", "setup"), [pair for pair in providers.combinations() if "caching" in pair[1]]
)
def test_breakpoints_fit_beside_the_users_own_and_their_lifetime(server, hive, api, setup):
    mark = {"type": "ephemeral", "ttl": "1h"}
    content = [{"type": "text", "text": QUESTIONS[0], "cache_control": mark}]
    graph = build(setup, hive, server.model(api), ttl="1h")
    for question in [HumanMessage(content) if api == "claude" else QUESTIONS[0], *QUESTIONS[1:3]]:
        ask(graph, question, "t")  # The server refuses a fifth mark, or lifetimes out of order.
    assert api == "bedrock invoke" or score(server.requests).share > 0.4


@pytest.mark.parametrize(
    ("api", "options"),
    [
        ("openai", {"model": "gpt-5.5"}),
        ("openai", {"model": "llama3.2"}),
        ("openai", {"prompt_cache_options": {"mode": "explicit"}}),
        ("claude", {"profile": {"cache": False}}),
        ("bedrock converse", {"model": "us.meta.llama4-scout-17b-instruct-v1:0"}),
    ],
)
def test_a_model_that_takes_no_breakpoints_gets_none(server, hive, api, options):
    ask(build_agent(hive, server.model(api, **options)), QUESTIONS[0], "t")
    assert marks_in(server.requests[0]) == []


@pytest.mark.parametrize("way", ["middleware", "wrap"])
@pytest.mark.parametrize(("first", "second"), [("claude", "openai"), ("openai", "claude")])
def test_a_fallback_model_gets_no_marks_of_another_provider(server, hive, way, first, second):
    replies = iter([None, ANSWER])
    server.reply = lambda _: next(replies)
    model, fallback = server.model(first), server.model(second)
    if way == "wrap":
        graph = build("wrap", hive, model.with_fallbacks([fallback]))
    else:
        middleware = [*hive.middleware(), ModelFallbackMiddleware(fallback)]
        graph = create_agent(model, middleware=middleware, checkpointer=hive.saver)
    assert ask(graph, QUESTIONS[0], "t").text == ANSWER


@pytest.mark.parametrize("api", providers.APIS)
def test_a_question_with_only_an_image_is_accepted(server, hive, api):
    graph = build_agent(hive, server.model(api))
    for question in (QUESTIONS[0], HumanMessage([image()]), QUESTIONS[1]):
        assert ask(graph, question, "t").text == ANSWER


def prompts_and_reports(clock, model_type, **options):
    model = model_type(script=lambda _: ANSWER)
    with filled_hive(clock, **options) as hive:
        agent = build_agent(hive, model)
        reports = [ask(agent, text, "t").response_metadata["hivemem"] for text in QUESTIONS]
    return model.prompts, reports


@pytest.mark.parametrize("max_tokens", [4000, 8000])
def test_keeping_earlier_additions_loses_no_answer_and_stays_in_the_budget(clock, max_tokens):
    plain, plain_reports = prompts_and_reports(clock, ScriptedModel, max_tokens=max_tokens)
    kept, reports = prompts_and_reports(clock, CachingModel, max_tokens=max_tokens)

    assert not any("<earlier" in message.text for prompt in plain for message in prompt[:-1])
    assert "<earlier" in kept[1][1].text
    for (aspect, topic), prompt in zip(product(ASPECTS, TOPICS), kept, strict=True):
        text = "\n".join(message.text for message in prompt)
        assert f"the {aspect} of my {topic} was" in text
        assert f"The {topic} has a good {aspect}" in text
    assert [report["kept"] for report in reports] == [report["kept"] for report in plain_reports]
    assert max(map(count_message_tokens, kept)) < max(r["tokens"] for r in reports) <= max_tokens


def hive_of_unrelated_subjects(clock, **options):
    """Return a hive in which each of the `SUBJECTS` fills recall's budget with other messages."""
    hive = Hive(":memory:", project="p", clock=clock, **options)
    agent = build_agent(hive, ScriptedModel(script=[]))
    for subject in SUBJECTS:
        said = [AIMessage(f"Fact {n} on {subject}: {words(40)}.") for n in range(60)]
        agent.update_state(config_for(subject), {"messages": [HumanMessage("Go on"), *said]})
    return hive


def added_tokens(hive, model_type, questions):
    """Return the size of what was added to each question of one chat."""
    model = model_type(script=lambda _: words(400))
    agent = build_agent(hive, model)
    for text in questions:
        report = ask(agent, text, model_type.__name__, temporary=True).response_metadata["hivemem"]
        assert len(report["recalled"]) == last_prompt(model).count("] assistant: Fact")
    return [count_message_tokens(prompt[-1:]) for prompt in model.prompts]


def test_a_run_of_questions_that_fill_the_budget_gets_an_allowance_that_can_be_saved_up(clock):
    questions = [f"Facts on {subject}?" for subject in SUBJECTS[:4]]
    questions += ["Thanks", "OK", "Thanks", f"Facts on {SUBJECTS[4]}?"]
    with hive_of_unrelated_subjects(clock) as hive:
        plain = added_tokens(hive, ScriptedModel, questions)
        cached = added_tokens(hive, CachingModel, questions)
    assert min(*plain[:4], plain[-1], cached[0], cached[-1]) > 1200
    assert all(300 < tokens < 700 for tokens in cached[1:4])


@pytest.mark.parametrize("kind", ["long answers", "tool calls"])
def test_most_of_a_chat_that_keeps_changing_its_subject_is_cached(server, clock, kind):
    replies = cycle([words(300)] if kind == "long answers" else [("look", {"page": 1}), ANSWER])
    server.reply = lambda _: next(replies)
    with hive_of_unrelated_subjects(clock) as hive:
        agent = build("agent", hive, server.model("claude"), [look])
        for subject in SUBJECTS * 2:
            assert ask(agent, f"Facts on {subject}?", "t").response_metadata["hivemem"]["recalled"]
    assert score(server.requests).share >= 0.75


def test_a_window_with_no_token_budget_limits_nothing(clock):
    with hive_of_unrelated_subjects(clock, window=MessageWindow(capacity=20)) as hive:
        sizes = added_tokens(hive, CachingModel, [f"Facts on {each}?" for each in SUBJECTS[:3]])
    assert min(sizes) > 1200


def test_a_message_that_the_prompt_has_is_not_added_again_but_is_reported(hive):
    model = CachingModel(script=lambda _: ANSWER)
    agent = build_agent(hive, model)
    first, second = (ask(agent, QUESTIONS[0], "t").response_metadata["hivemem"] for _ in range(2))
    assert set(first["recalled"]) <= set(second["recalled"])
    assert last_prompt(model).count("price of my garden was number 0") == 1


def test_a_chain_keeps_earlier_additions_too(hive):
    model = CachingModel(script=lambda _: ANSWER)
    for text in QUESTIONS[:2]:
        ask_chain(build_chain(hive, model), text, "s")
    assert model.prompts[1][1].text == model.prompts[0][1].text


def test_an_answer_about_the_whole_memory_is_given_whole_and_for_one_turn(hive):
    model = CachingModel(script=lambda _: ANSWER)
    agent = build_agent(hive, model)
    for text in (QUESTIONS[0], "What did we talk about last time?", QUESTIONS[1]):
        ask(agent, text, "t")
    assert "(the previous conversation)" in model.prompts[1][-1].text
    assert "(the previous conversation)" not in last_prompt(model)


SECRET = "I keep my safe's code 4711 under the mat."


def remove_message(hive, note):
    agent = build_agent(hive, ScriptedModel(script=[]))
    agent.update_state(config_for("old"), {"messages": [RemoveMessage(id="secret")]})


def edit_message(hive, note):
    agent = build_agent(hive, ScriptedModel(script=[]))
    agent.update_state(config_for("old"), {"messages": [HumanMessage("Never mind", id="secret")]})


CHANGES = {
    "delete the thread": ("4711", lambda hive, _: hive.delete_thread("old")),
    "forget the turn": ("4711", lambda hive, _: hive.forget(["secret"], user_id="ada")),
    "remove the message": ("4711", remove_message),
    "edit the message": ("4711", edit_message),
    "forget the note": ("0815", lambda hive, note: notes_of(hive).forget(note.id)),
    "supersede the note": (
        "0815",
        lambda hive, note: notes_of(hive).remember("The safe was sold", supersedes=note.id),
    ),
    "erase the notes": ("0815", lambda hive, _: hive.notes.delete_user("ada")),
}


@pytest.fixture
def chat_with_kept_secrets(location, clock):
    """Yield a model, an agent and a note. The agent's thread keeps the secrets of a first turn."""
    model = CachingModel(script=lambda _: "OK.")
    with Hive(location, project="p", clock=clock) as hive:
        agent = build_agent(hive, model)
        ask(agent, HumanMessage(SECRET, id="secret"), "old")
        note = notes_of(hive).remember("The safe's spare code is 0815")
        for text in ("Where is the safe's code?", "Name a color"):
            ask(agent, text, "new")
        assert all(secret in model.prompts[-1][1].text for secret in ("4711", "0815"))
        yield model, agent, note


@pytest.mark.parametrize("change", CHANGES)
def test_kept_text_leaves_the_prompt_once_another_process_removes_it(
    chat_with_kept_secrets, location, clock, change, monkeypatch
):
    (model, agent, note), (secret, act) = chat_with_kept_secrets, CHANGES[change]
    # Another process could not clear this one's caches.
    monkeypatch.setattr("langchain_hivemem.core.storage.Storage.clear_caches", lambda *_: None)
    with Hive(location, project="p", clock=clock) as other:
        act(other, note)
    ask(agent, "Name a fruit", "new")
    assert secret not in last_prompt(model)


def test_kept_text_leaves_the_prompt_in_the_turn_that_forgets_it(chat_with_kept_secrets):
    model, agent, _ = chat_with_kept_secrets
    steps = iter([call("forget_messages", ids=["m1.1"]), "Done."])
    model.script = lambda _: next(steps)
    ask(agent, "Forget that", "new")
    assert "4711" not in "".join(m.text for m in model.prompts[-1] if m.type == "human")


def test_kept_text_does_not_outlive_its_date(chat_with_kept_secrets, clock):
    model, agent, _ = chat_with_kept_secrets
    clock.advance(days=1)
    ask(agent, "Name a fruit", "new")
    assert "Today is Mon" not in last_prompt(model)


@pytest.mark.parametrize(
    "other", [{"user_id": "bob"}, {"user_id": "ada", "tenant_id": "acme"}, {"user_id": None}]
)
def test_kept_text_never_reaches_another_caller_with_the_same_messages(hive, other):
    model = CachingModel(script=lambda _: "OK.")
    chat = hive.wrap(model)
    messages = [HumanMessage(QUESTIONS[0], id="1")]
    messages.append(chat.invoke(messages, {"configurable": {"user_id": "ada"}}))
    messages.append(HumanMessage("Name a fruit", id="2"))
    chat.invoke(messages, {"configurable": other})
    assert "<" not in last_prompt(model)
    chat.invoke(messages, {"configurable": {"user_id": "ada"}})
    assert "<earlier" in model.prompts[-1][0].text
