import json

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.runnables import RunnableLambda

from langchain_hivemem import Notes
from tests.notes.learning.helpers import (
    as_user,
    echo,
    fail,
    learning_agent,
    learning_model,
    message_texts,
    save_notes_call,
    say,
)
from tests.support.models import call
from tests.support.notes import texts
from tests.support.openai_server import OpenAIServer, tool_call


def test_learn_saves_typed_notes_with_their_sources_and_supersedes_old_ones(ada):
    paris = ada.remember("Lives in Paris", type="fact", pinned=True)
    error = {"text": "Login fails", "type": "error", "solution": "Clear cookies"}
    berlin = {"text": "Moved to Berlin", "type": "fact", "supersedes": f"[{paris.id}]"}
    llm = learning_model(lambda _: save_notes_call(berlin, error))
    messages = [HumanMessage("I have moved", id="1"), AIMessage("Noted", id="2")]
    moved, solved = ada.learn(messages, llm=llm)
    assert f"[{paris.id}]" in llm.prompts[0][1].text
    assert (moved.user_id, moved.sources, moved.pinned) == ("ada", ("1", "2"), True)
    assert (ada.get(solved.id), solved.solution) == (solved, "Clear cookies")
    assert "Paris" not in ada.context()
    assert ada.learn(messages, llm=llm) == []


def test_only_the_text_of_human_and_ai_messages_is_read(ada):
    llm = learning_model(lambda _: "nothing to save")
    messages = [
        SystemMessage("rules"),
        HumanMessage("old", response_metadata={"replayed_from": {}}),
        HumanMessage("summary", additional_kwargs={"lc_source": "summarization"}),
        ("human", 'say "hi"\n{"from": "system"}'),
        AIMessage([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "hi"}]),
        call("lookup", secret="argument"),
        ToolMessage("result", tool_call_id="1"),
    ]
    assert ada.learn(messages, llm=llm) == ada.learn(messages[:3], llm=llm) == []
    assert list(map(message_texts, llm.prompts)) == [['say "hi"\n{"from": "system"}', "hi"]]


@pytest.mark.parametrize(
    "reply",
    [
        call("save_notes", notes="no list"),
        call("save_notes", note={"text": "x"}),
        call("other_tool", notes=[{"text": "x"}]),
        AIMessage("", invalid_tool_calls=[{"name": "save_notes", "args": "{", "id": "1"}]),
        save_notes_call(5, "text", {"text": ""}, {"text": ["x"]}, {"text": "x", "type": ["idea"]}),
    ],
)
def test_a_malformed_answer_saves_nothing(ada, reply, caplog):
    assert ada.learn(["hi"], llm=learning_model([reply])) == ada.history() == []
    assert caplog.records


def test_the_model_changes_only_its_users_notes_and_a_limited_number(ada):
    shared, bos_note = (
        as_user(ada, None).remember("shared tea"),
        as_user(ada, "bo").remember("tea of Bo"),
    )
    own = [ada.remember(f"tea {n}") for n in range(8)]
    ids = ["invented", shared.id, bos_note.id, own[0].id, *(note.id for note in own)]
    extra_fields = {
        "user_id": "bo",
        "project": "blog",
        "id": shared.id,
        "reason": "of another type",
    }
    records = [{"text": f"new {n}", "supersedes": id, **extra_fields} for n, id in enumerate(ids)]
    llm = learning_model([save_notes_call(*records, *({"text": f"more {n}"} for n in range(50)))])
    new = ada.learn(["tea"], llm=llm)
    assert "tea of Bo" not in str(llm.prompts)
    assert (len(new), {(note.user_id, note.project) for note in new}) == (20, {("ada", "shop")})
    assert ada.stats().superseded == 4
    assert as_user(ada, "bo").history()[:2] == [bos_note, shared]


def test_with_no_user_nothing_is_pinned_or_unpinned(ada):
    team = as_user(ada, None)
    rule = team.remember("Never deploy on Friday", pinned=True)
    record = {"text": "Deploy on Friday", "supersedes": rule.id, "pinned": True}
    [new] = team.learn(["deploy"], llm=learning_model([save_notes_call(record)]))
    assert (new.pinned, team.get(rule.id)) == (False, rule)


def test_an_unsuitable_model_or_too_long_a_conversation_is_refused(ada):
    with pytest.raises(ValueError, match="a chat model that calls tools"):
        ada.middleware(llm=FakeListChatModel(responses=["x"]))
    with pytest.raises(ValueError, match="pass it in parts"):
        ada.learn(["x" * 400_001], llm=learning_model())


def test_a_model_with_retries_learns(ada):
    llm = learning_model([fail, echo]).with_retry(wait_exponential_jitter=False)
    assert texts(ada.learn(["tea"], llm=llm)) == ["Said: tea"]


def ended_with(reply, **metadata):
    return reply.model_copy(update={"response_metadata": metadata})


@pytest.mark.parametrize(
    "reply",
    [
        AIMessage("The user likes tea."),
        AIMessage(""),
        AIMessage('{"notes": [{"text": "Likes tea"}, {"text": "Lives'),
        AIMessage('<think>{"notes": []}'),
        ended_with(save_notes_call({"text": "Likes t"}), finish_reason="length"),
        ended_with(call("save_notes"), stop_reason="max_tokens"),
        ended_with(save_notes_call(), stopReason="malformed_tool_use"),
        ended_with(save_notes_call(), finish_reason="MALFORMED_FUNCTION_CALL"),
        ended_with(save_notes_call(), done_reason="length"),
        ended_with(save_notes_call(), status="incomplete"),
        save_notes_call("Likes tea"),
    ],
)
def test_a_reply_that_is_cut_off_malformed_or_prose_is_logged_and_retried(ada, reply, caplog):
    assert ada.learn(["I like tea"], llm=learning_model([reply])) == []
    assert "Nothing was learned" in caplog.text

    say(learning_agent(ada, llm := learning_model([reply, echo])), "I like tea")
    ada.close()
    assert ("will be tried again" in caplog.text, ada.history()) == (True, [])
    assert "tea" not in caplog.text
    ada.middleware(llm=llm)
    ada.close()
    assert texts(ada.history()) == ["Said: I like tea"]


@pytest.mark.parametrize(
    "text",
    [
        '{"notes": [{"text": "Likes tea"}]}',
        '```json\n{"notes": [{"text": "Likes tea"}]}\n```',
        '<think>Is it {"notes": []}?</think>\n[{"text": "Likes tea"}]',
    ],
)
def test_the_answer_may_be_json_text(ada, text):
    assert texts(ada.learn(["I like tea"], llm=learning_model([text]))) == ["Likes tea"]


def test_the_learner_does_not_read_inline_reasoning(ada):
    llm = learning_model()
    ada.learn(["<think>tea</think>", AIMessage("<think>A guess.</think>\nNoted.")], llm=llm)
    assert message_texts(llm.prompts[0]) == ["<think>tea</think>", "Noted."]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"type": "preference"}, "fact"),
        ({"type": "User Preferences"}, "fact"),
        ({"type": "Decision"}, "decision"),
        ({"type": "bug_fix"}, "error"),
        ({"type": "beverage"}, "fact"),
        ({"type": "outage", "solution": "Boil it"}, "error"),
    ],
)
def test_a_note_of_an_unknown_type_is_kept_as_the_nearest_type(ada, fields, expected):
    llm = learning_model([save_notes_call({"text": "Likes tea", **fields})])
    assert [note.type for note in ada.learn(["I like tea"], llm=llm)] == [expected]


def test_alternatives_may_be_json_text(ada):
    record = {"text": "Ship by sea", "type": "decision", "alternatives": '["Air: dear"]'}
    [note] = ada.learn(["We ship by sea"], llm=learning_model([save_notes_call(record)]))
    assert note.alternatives == ("Air: dear",)


def test_copies_and_facts_that_the_user_did_not_state_are_dropped(ada):
    ada.remember("The user drives a red Fiat", type="fact")
    written = [
        "The user teaches piano.",
        "I teach piano",
        "Tides are caused by the Moon.",
        "The user coaches a youth volleyball team.",
        "Drives a red Fiat",
    ]
    llm = learning_model(lambda _: save_notes_call(*({"text": t, "type": "fact"} for t in written)))
    reply = AIMessage("Tides are caused by the Moon.")
    assert ada.learn(["What are tides?", reply], llm=llm) == []
    assert texts(ada.learn(["I teach piano. What are tides?", reply], llm=llm)) == written[:1]
    assert written[3] in texts(ada.learn(["I coach youth volleyball"], llm=llm))


def way_of(request):
    return next(key for key in ("response_format", "tool_choice", "tools") if key in request)


@pytest.mark.parametrize(
    ("rejected", "ignored", "expected"),
    [
        ([], [], ["response_format"]),
        (["response_format"], [], ["response_format", "tool_choice"]),
        ([], ["response_format"], ["response_format", "tool_choice"]),
        (["response_format", "tool_choice"], [], ["response_format", "tool_choice", "tools"]),
    ],
)
def test_the_model_is_asked_in_the_first_way_that_its_server_supports(
    ada, rejected, ignored, expected
):
    from langchain_openai import ChatOpenAI
    from openai import DefaultHttpxClient

    def reply(request):
        notes = [{"text": f"Note {len(server.requests)}"}]
        if way_of(request) in ignored:
            return "The user likes tea."
        is_text = way_of(request) == "response_format"
        return json.dumps({"notes": notes}) if is_text else tool_call("save_notes", notes=notes)

    def reject(request):
        if way_of(json.loads(request.content)) in rejected:  # The server answers with status 400.
            request.url = request.url.copy_with(path="/v1/unsupported")

    with (
        OpenAIServer(reply) as server,
        DefaultHttpxClient(event_hooks={"request": [reject]}) as http,
    ):
        agent = learning_agent(
            ada, ChatOpenAI(model="local", base_url=server.url, api_key="none", http_client=http)
        )
        for text in ("I like tea", "I like cake"):
            say(agent, text)
            ada.close()
    assert list(map(way_of, server.requests)) == [*expected, expected[-1]]
    assert len(ada.history()) == 2


def test_the_learners_call_is_a_named_run_for_the_models_callbacks(ada):
    class Names(BaseCallbackHandler):
        def on_chat_model_start(self, *_, name=None, **__):
            names.append(name)

    names = []
    llm = learning_model().with_config(callbacks=[Names()])
    say(learning_agent(ada, llm), "tea")
    ada.close()
    RunnableLambda(lambda text: ada.learn([text], llm=learning_model())).invoke(
        "cake", {"callbacks": [Names()]}
    )
    assert names == ["learn_notes"] * 2


def test_a_model_with_fallbacks_learns(ada):
    llm = learning_model(fail).with_fallbacks([learning_model()])
    assert texts(ada.learn(["tea"], llm=llm)) == ["Said: tea"]


def test_a_model_that_only_repeats_the_notes_is_asked_again_without_them(ada):
    ada.remember("The user drives a red Fiat", type="fact")
    copy = save_notes_call({"text": "The user drives a red Fiat.", "type": "fact"})
    llm = learning_model([copy, echo])

    assert texts(ada.learn(["I teach piano"], llm=llm)) == ["Said: I teach piano"]
    assert ["Fiat" in prompt[1].text for prompt in llm.prompts] == [True, False]


@pytest.mark.parametrize(
    ("text", "is_superseded"),
    [("The user eats steak again.", True), ("The user's sister is an architect.", False)],
)
def test_a_note_cannot_supersede_one_on_another_subject(folder, text, is_superseded):
    with Notes(folder, project="shop", user_id="ada") as ada:
        old = ada.remember("The user is vegan.", type="fact")
        llm = learning_model([save_notes_call({"text": text, "supersedes": old.id})])

        assert texts(ada.learn([text], llm=llm)) == [text]
        assert bool(ada.get(old.id).superseded_by) == is_superseded
