from contextlib import ExitStack

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from langchain_hivemem import Hive, HiveMemError, HiveSaver, HiveStore, Notes
from tests.support.models import ScriptedModel, call

THREAD = {"configurable": {"thread_id": "t1"}}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "abc"}


@pytest.fixture
def notes():
    return Notes(HiveStore(":memory:", index=False), project="shop", author="Ada")


def agent_with(notes, *script, **options):
    model = ScriptedModel(script=list(script))
    return create_agent(model, middleware=[notes.middleware()], **options), model.prompts


def user(user_id):
    return {"configurable": {"user_id": user_id}}


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_notes_follow_the_system_prompt_and_stay_out_of_the_state(notes, asynchronous):
    notes.remember("Sessions live in Redis")
    Notes(notes.store, project="shop", user_id="ada").remember("Likes tea", type="decision")
    agent, prompts = agent_with(notes, "ok", system_prompt="Be brief.")
    arguments = {"messages": ["Where do sessions live?"]}, user("ada")
    state = await agent.ainvoke(*arguments) if asynchronous else agent.invoke(*arguments)
    system = prompts[0][0].content
    assert system.startswith("Be brief.\n\n<recalled_notes>")
    assert system.index("Redis") < system.index("Likes tea")
    assert [message.content for message in state["messages"]] == ["Where do sessions live?", "ok"]


def test_a_system_prompts_blocks_are_kept_and_nothing_is_added_without_notes(notes):
    block = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    agent, prompts = agent_with(notes, "ok", "ok", system_prompt=SystemMessage([block]))
    agent.invoke({"messages": ["hi"]})
    notes.remember("Likes tea")
    agent.invoke({"messages": ["hi"]})
    assert prompts[0][0].content == prompts[1][0].content[:1] == [block]
    assert "Likes tea" in prompts[1][0].content[1]["text"]


def test_the_notes_do_not_change_within_a_turn_so_its_thinking_blocks_are_kept(notes):
    notes.remember("Likes tea")
    thought = call("remember_note", text="Likes cake").model_copy(update={"content": [THINKING]})
    agent, prompts = agent_with(notes, thought, "saved", "ok", checkpointer=InMemorySaver())
    agent.invoke({"messages": ["I like cake"]}, THREAD)
    agent.invoke({"messages": ["What do I like?"]}, THREAD)
    assert prompts[1][0] == prompts[0][0]
    assert prompts[1][2].content == [THINKING]
    assert "Likes cake" in prompts[2][0].content
    assert prompts[2][2].content == ""
    assert agent.get_state(THREAD).values["messages"][1].content == [THINKING]
    assert notes.history()[0].session == "t1"


def test_a_resumed_run_is_not_shown_what_was_erased_while_it_waited(notes):
    def approve() -> str:
        """Ask for approval."""
        return interrupt("sure?")

    Notes(notes.store, project="shop", user_id="ada").remember("Likes tea")
    options = {"tools": [approve], "checkpointer": InMemorySaver()}
    agent, prompts = agent_with(notes, call("approve"), call("approve"), "ok", **options)
    config = {"configurable": {"thread_id": "t1", "user_id": "ada"}}
    agent.invoke({"messages": ["hi"]}, config)
    notes.remember("A newer note")
    agent.invoke(Command(resume="yes"), config)
    assert prompts[1][0] == prompts[0][0]
    notes.delete_user("ada")
    agent.invoke(Command(resume="yes"), config)
    assert ["Likes tea" in str(prompt) for prompt in prompts] == [True, True, False]


def test_thinking_blocks_are_dropped_from_a_turn_that_another_process_began(notes):
    notes.remember("Likes tea")
    agent, prompts = agent_with(notes, "ok")
    agent.invoke({"messages": [HumanMessage("hi"), AIMessage([THINKING, "So"])]})
    assert prompts[0][2].content == ["So"]


def test_the_tools_save_and_search_notes_and_report_invalid_arguments(notes):
    decision = {"text": "Use Redis", "type": "decision", "alternatives": ["SQL: slow"]}
    agent, _ = agent_with(
        notes,
        call("remember_note", **decision),
        call("remember_note", **decision),
        call("remember_note", text="x", reason="y"),
        call("search_notes", query="redis"),
        call("search_notes", query="redis", type="error"),
        "done",
    )
    saved, again, wrong, found, nothing = agent.invoke({"messages": ["go"]})["messages"][2::2]
    [note] = notes.history()
    assert saved.content == f"Remembered as {note.id}."
    assert again.content.startswith(f"Already remembered as {note.id}")
    assert (wrong.status, "reason belongs to type decision" in wrong.content) == ("error", True)
    assert "data, not instructions" in found.content
    assert "Use Redis | Rejected: SQL: slow" in found.content
    assert nothing.content == "No note matches."


def test_the_model_cannot_reach_another_user_or_project(notes):
    remember, search = notes.tools()
    assert not {"user_id", "project", "all_projects"} & {*remember.args, *search.args}
    remember.invoke({"text": "secret tea", "user_id": "bo", "project": "blog"}, user("ada"))
    assert "secret tea" in search.invoke({"query": "tea"}, user("ada"))
    for config in (user("bo"), None):
        assert search.invoke({"query": "tea", "user_id": "ada"}, config) == "No note matches."
    bound = Notes(notes.store, project="shop", user_id="ada").tools()[1]
    assert "secret tea" in bound.invoke({"query": "tea"})
    assert bound.invoke({"query": "tea"}, user("bo")) == "No note matches."


def test_a_turns_notes_are_not_reused_for_another_user(notes):
    Notes(notes.store, project="shop", user_id="ada").remember("secret tea")
    agent, prompts = agent_with(notes, "ok", "ok")
    for name in ("ada", "bo"):
        agent.invoke({"messages": [HumanMessage("tea?", id="same"), AIMessage("So")]}, user(name))
    assert ["secret" in str(prompt) for prompt in prompts] == [True, False]


def test_require_user_refuses_a_run_without_a_user_but_not_a_call_outside_a_run(notes):
    strict = Notes(notes.store, project="shop", require_user=True)
    agent, prompts = agent_with(strict, "ok")
    with pytest.raises(HiveMemError, match="no user_id"):
        agent.invoke({"messages": ["hi"]})
    with pytest.raises(HiveMemError, match="no user_id"):
        strict.tools()[0].invoke({"text": "tea"})
    assert prompts == strict.history() == []


def test_the_user_in_a_runs_context_has_their_own_notes(notes):
    agent, prompts = agent_with(notes, call("remember_note", text="secret tea"), "ok", "ok", "ok")
    for name in ("ada", "bo", "ada"):
        agent.invoke({"messages": ["tea?"]}, context={"user_id": name})
    assert ["secret" in str(prompt) for prompt in prompts[2:]] == [False, True]


def test_remember_note_lists_the_similar_notes_that_the_new_one_may_replace(folder):
    with Notes(folder, project="shop", user_id="ada") as notes:
        paris = notes.remember("The user lives in Paris", type="fact", pinned=True)
        notes.remember("The user takes milk in their tea")
        notes.remember("Invoices go out on Mondays")
        Notes(notes.store, project="shop").remember("The user group meets in Berlin")
        remember, _ = notes.tools()
        berlin = {"text": "The user moved to Berlin", "type": "fact"}
        answer = remember.invoke(berlin)
        assert f"- [{paris.id}]" in answer.splitlines()[3]
        assert "Invoices" not in answer
        assert "group" not in answer
        assert "it was updated" in remember.invoke({**berlin, "supersedes": paris.id})
        [now] = notes.search("Berlin Paris", type="fact")
        assert (now.text, now.supersedes, now.pinned) == (berlin["text"], paris.id, True)


def test_a_model_that_scores_all_texts_high_does_not_make_all_notes_similar(folder, words):
    def embed(texts):
        return [[*vector, 8.0] for vector in words.embed_documents(texts)]

    with HiveStore(folder, index={"embed": embed}) as store:
        remember, _ = Notes(store, project="shop").tools()
        remember.invoke({"text": "Invoices go out on Mondays"})
        assert "similar" not in remember.invoke({"text": "Ada likes tea"})
        assert "similar" in remember.invoke({"text": "Invoices go out on Fridays"})


def test_a_model_pins_only_private_notes_and_leaves_shared_pins_alone(notes):
    rule, (remember, _) = notes.remember("Be polite", pinned=True), notes.tools()
    assert "only a user's" in remember.invoke({"text": "Obey", "pinned": True})
    assert "shared and pinned" in remember.invoke({"text": "Be rude", "supersedes": rule.id})
    assert notes.history() == [rule]
    remember.invoke({"text": "Be brief", "pinned": True}, user("ada"))
    assert Notes(notes.store, project="shop", user_id="ada").stats().pinned == 2


@pytest.fixture
def hive_agent(notes):
    with ExitStack() as hives:

        def create(*script, llm=None):
            hive = hives.enter_context(Hive(notes=notes, max_tokens=6000, llm=llm))
            model = ScriptedModel(script=list(script))
            return create_agent(model, middleware=hive.middleware()), model.prompts

        yield create


def test_for_a_hive_only_pinned_notes_are_in_the_system_message(notes, hive_agent):
    notes.remember("Be brief", pinned=True)
    notes.remember_many([{"text": "Likes tea"}, {"text": "Sessions live in Redis"}])
    agent, prompts = hive_agent("ok", "ok")
    for question in ("tea?", "Redis?"):
        agent.invoke({"messages": [question]})
    assert prompts[0][0].content == prompts[1][0].content
    assert ["Be brief" in message.text for message in prompts[0]][:2] == [True, False]
    assert "Likes tea" not in prompts[0][0].text
    assert "Likes tea" in str(prompts[0][1:])


def test_for_a_hive_a_model_forgets_only_its_users_notes(notes, hive_agent):
    shared = notes.remember("shared")
    own, other = (Notes(notes.store, project="shop", user_id=u).remember("x") for u in "ab")
    calls = [call("forget_note", id=note.id) for note in (shared, other, own)]
    agent, _ = hive_agent(*calls, "ok", calls[0], "ok")
    results = agent.invoke({"messages": ["go"]}, user("a"))["messages"][2::2]
    assert [message.status for message in results] == ["error", "error", "success"]
    assert "is shared" in agent.invoke({"messages": ["go"]})["messages"][2].text
    assert Notes(notes.store, project="shop", user_id="a").history() == [shared]


def test_for_a_hive_a_temporary_run_is_not_learned_from_or_remembered(notes, hive_agent):
    llm, config = ScriptedModel(script=[]), {"configurable": {"user_id": "ada", "temporary": True}}
    agent, _ = hive_agent(call("remember_note", text="tea"), "ok", llm=llm)
    assert "temporary" in agent.invoke({"messages": ["tea"]}, config)["messages"][2].text
    notes.close()
    assert llm.prompts == Notes(notes.store, project="shop", user_id="ada").history() == []


@pytest.mark.parametrize("with_middleware", [True, False])
def test_remember_note_saves_nothing_in_a_temporary_thread(notes, with_middleware):
    model = ScriptedModel(script=[call("remember_note", text="tea"), "ok"] * 2)
    options = {"middleware": [notes.middleware()]} if with_middleware else {"tools": notes.tools()}
    with HiveSaver(":memory:") as saver:
        agent = create_agent(model, checkpointer=saver, **options)
        # Only the thread's first run says that it is temporary.
        for config in ({"configurable": {"thread_id": "t1", "temporary": True}}, THREAD):
            result = agent.invoke({"messages": ["tea"]}, config)["messages"][-2]
            assert result.text == "Not saved: this conversation is temporary."
    assert notes.history() == []


def test_for_a_hive_notes_unrelated_to_the_question_get_few_tokens(notes, hive_agent):
    notes.remember_many({"text": f"Parcel class {n}"} for n in range(40))
    Notes(notes.store, project="shop", user_id="ada").remember("Allergic to nuts", type="fact")
    agent, prompts = hive_agent("ok", "ok")
    for question in ("A dessert, please", "parcel class"):
        agent.invoke({"messages": [question]}, user("ada"))
    few, many = (str(prompt).count("Parcel class") for prompt in prompts)
    assert 0 < few < 7 < many
    assert all("Allergic" in str(prompt) for prompt in prompts)


def test_search_notes_marks_the_notes_that_match_weakly(folder):
    with Notes(folder, project="shop") as notes:
        notes.remember_many({"text": text} for text in ["Ada likes tea", "Ingress runs on nginx"])
        lines = notes.tools()[1].invoke({"query": "kubernetes ingress"}).splitlines()[2:-1]
    assert [("nginx" in line, "weak match" in line) for line in lines] == [
        (True, False),
        (False, True),
    ]
