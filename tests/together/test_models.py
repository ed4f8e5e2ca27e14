"""The model in the request decides how a prompt is counted, bounded and sent."""

import base64
import io
import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.messages import HumanMessage
from PIL import Image

from langchain_hivemem import Hive, HiveSaver, MessageWindow, Notes
from langchain_hivemem.errors import ArgumentError
from tests.history.samples import chat, count_message_tokens, exchange, image, picture, words
from tests.support.chats import SYSTEM, ask, build_agent, build_graph
from tests.support.models import ScriptedModel
from tests.support.providers import ProviderServer

both_ways = pytest.mark.parametrize("build", [build_agent, build_graph])
LONG_CHAT = [(role, words(100)) for _ in range(60) for role in ("human", "ai")]


class LocalModel(ScriptedModel):
    """It has the fields of `ChatOllama`."""

    model: str = "llama3.2"
    num_ctx: int | None = None
    num_predict: int | None = None


@pytest.fixture(autouse=True)
def no_embeddings(monkeypatch):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")


@pytest.fixture
def server():
    with ProviderServer() as server:
        yield server


@pytest.fixture
def hive():
    with Hive(":memory:", project="p") as hive:
        yield hive


def photo():
    return {**image(picture(4032, 3024, "JPEG")), "mime_type": "image/jpeg"}


def size_of_image(body):
    [url] = [
        block["image_url"]["url"]
        for message in body["messages"]
        for block in message["content"] or ()
        if isinstance(block, dict) and "image_url" in block
    ]
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size


def tokens_of(reply):
    return reply.response_metadata["hivemem"]["tokens"]


def run(graph, messages):
    return graph.invoke({"messages": messages}, {"configurable": {"thread_id": "t"}})["messages"][
        -1
    ]


@both_ways
@pytest.mark.parametrize(
    ("api", "name", "tokens"),
    [
        ("openai", "gpt-5.6-luna", 14_364),
        ("openai", "gpt-4o", 765),
        ("claude", "claude-sonnet-5", 4784),
        ("bedrock converse", "us.anthropic.claude-sonnet-5", 4784),
    ],
)
def test_a_photo_is_counted_for_the_model_in_the_request(server, build, api, name, tokens):
    with Hive(":memory:", project="p", max_tokens=30_000) as hive:
        graph = build(hive, server.model(api, model=name))
        plain = ask(graph, HumanMessage([{"type": "text", "text": "Look"}]), "a")
        seen = ask(graph, HumanMessage([{"type": "text", "text": "Look"}, photo()]), "b", "bob")
    assert tokens_of(seen) - tokens_of(plain) == tokens


def test_a_token_counter_overrides_the_model(server):
    with Hive(":memory:", project="p", window=MessageWindow(token_counter="gpt-4o")) as hive:
        reply = run(build_agent(hive, server.model("openai")), [HumanMessage([photo()])])
    assert tokens_of(reply) < 3000
    assert size_of_image(server.requests[0]) == (4032, 3024)


@pytest.mark.parametrize("is_from_tool", [False, True])
def test_a_photo_that_exceeds_the_budget_is_scaled_down(server, hive, is_from_tool):
    messages = ["Look", *exchange("a", [photo()])] if is_from_tool else [HumanMessage([photo()])]
    agent = build_agent(hive, server.model("openai"))

    replies = [run(agent, messages), run(agent, ["What color is it?"])]

    first, second = map(size_of_image, server.requests)
    assert first == second
    assert 1500 < first[0] < 2500
    assert max(map(tokens_of, replies)) <= 8000
    assert ("Scaled down from 4032x3024" in json.dumps(server.requests[0])) == is_from_tool


@both_ways
@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"profile": {"max_input_tokens": 4096}}, 3584),
        ({"num_ctx": 4096}, 3584),
        ({"num_ctx": 4096, "num_predict": 1000, "profile": {"max_input_tokens": 128_000}}, 3096),
        ({"profile": {"max_input_tokens": 128_000}}, 8000),
    ],
)
def test_the_models_context_bounds_the_budget(hive, build, options, limit):
    graph = build(hive, LocalModel(script=lambda _: "OK.", **options))
    sizes = [tokens_of(run(graph, LONG_CHAT[start : start + 5])) for start in range(0, 100, 4)]
    assert limit / 2 < max(sizes) <= limit


def test_a_windows_middleware_fits_the_model_that_earlier_middleware_chose():
    small = LocalModel(script=["OK."], num_ctx=2048)
    choose = wrap_model_call(lambda request, handler: handler(request.override(model=small)))
    window = MessageWindow(max_tokens=8000).middleware()
    run(create_agent(LocalModel(script=[]), middleware=[choose, window]), [*LONG_CHAT, "q"])
    assert 1500 < count_message_tokens(small.prompts[0]) <= 1792


def test_a_prompt_also_fits_a_fallback_model(hive):
    small = LocalModel(script=["OK."], num_ctx=2048)
    model = LocalModel(script=[]).with_fallbacks([small])
    hive.wrap(model).invoke([*LONG_CHAT, "q"])
    assert count_message_tokens(small.prompts[0]) <= 1792


def test_a_question_that_exceeds_the_models_context_is_an_error_that_names_it(hive):
    with pytest.raises(ArgumentError, match=r"model's context limits max_tokens to 1,792.*num_ctx"):
        hive.wrap(LocalModel(script=[], num_ctx=2048)).invoke(words(3000))


@pytest.fixture
def chaining_model(server):
    return server.model("openai responses", use_previous_response_id=True)


@both_ways
def test_openai_gets_the_hives_prompt_and_not_its_own_copy(server, hive, chaining_model, build):
    graph = build(hive, chaining_model)
    note = hive.notes.remember("The door code is 4711")
    ask(graph, "What is the door code?", "t")
    hive.notes.forget(note.id)
    ask(graph, "And now?", "t")

    first, second = map(json.dumps, server.requests)
    assert "4711" in first
    assert "previous_response_id" not in second
    assert [text in second for text in (SYSTEM, "the door code?", "4711")] == [True, True, False]


def test_openai_gets_the_notes_of_each_turn(server, chaining_model):
    with Notes(":memory:", project="p") as notes:
        agent = create_agent(chaining_model, middleware=[notes.middleware()])
        messages = agent.invoke({"messages": ["Hello"]})["messages"]
        notes.remember("The door code is 4711")
        agent.invoke({"messages": [*messages, "What is the door code?"]})
    assert "previous_response_id" not in server.requests[1]
    assert "4711" in json.dumps(server.requests[1])


def test_a_replayed_turn_does_not_continue_its_threads_chain(server, chaining_model):
    with HiveSaver(":memory:", lookback_days=1, history_key="k") as saver:
        agent = create_agent(chaining_model, system_prompt=SYSTEM, checkpointer=saver)
        for text, thread in [("My PIN is 4711", "old"), ("Hello", "new"), ("Again", "new")]:
            ask(agent, text, thread)
    _, replaying, following = server.requests
    assert "previous_response_id" not in replaying
    assert all(text in json.dumps(replaying) for text in (SYSTEM, "4711"))
    assert "previous_response_id" in following


@pytest.mark.parametrize(("capacity", "is_chained"), [(20, True), (3, False)])
def test_a_window_in_a_chain_ends_the_chain_once_it_drops_a_message(
    server, chaining_model, capacity, is_chained
):
    messages = [*chat(2), HumanMessage("q")]
    messages += [chaining_model.invoke(messages), HumanMessage("And?")]
    (MessageWindow(capacity=capacity) | chaining_model).invoke(messages)
    assert ("previous_response_id" in server.requests[1]) == is_chained


def last_message_for(model_name, question, *, has_memory=True):
    with ProviderServer(lambda _: "OK.") as server, Hive(":memory:", project="p") as hive:
        agent = build_agent(hive, server.model("openai", model=model_name))
        if has_memory:
            ask(agent, "I live in Porto.", "old")
        report = ask(agent, question, "new").response_metadata["hivemem"]
    assert report.keys() == {"tokens", "kept", "dropped", "notes", "recalled"}
    return server.requests[-1]["messages"][-1]["content"]


@pytest.mark.parametrize(("name", "count"), [("llama3.2:1b", 2), ("gpt-4o", 1), ("o3", 1)])
def test_a_model_that_may_be_small_gets_the_question_again_after_its_memory(name, count):
    text = last_message_for(name, "Where do I live?")
    assert "I live in Porto" in text
    assert text.count("Where do I live?") == count
    assert text.endswith("Where do I live?" if count == 2 else "</earlier_messages>")


def test_a_question_with_nothing_after_it_is_not_repeated():
    assert last_message_for("llama3.2:1b", "Where am I?", has_memory=False) == "Where am I?"


def test_only_the_end_of_a_long_question_is_repeated():
    text = last_message_for("llama3.2:1b", f"{'Read this first. ' * 300}Where do I live?")
    repeated = text.partition("</earlier_messages>\n\n")[2]
    assert repeated.startswith("…")
    assert repeated.endswith("first. Where do I live?")
    assert len(repeated) < 400
