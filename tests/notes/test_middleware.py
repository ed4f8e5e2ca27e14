import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langgraph.checkpoint.memory import InMemorySaver

from langchain_hivemem import HiveMemError, HiveStore, Notes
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


def test_a_system_prompts_blocks_are_kept_and_no_notes_add_nothing(notes):
    block = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    agent, prompts = agent_with(notes, "ok", "ok", system_prompt=SystemMessage([block]))
    agent.invoke({"messages": ["hi"]})
    notes.remember("Likes tea")
    agent.invoke({"messages": ["hi"]})
    assert prompts[0][0].content == prompts[1][0].content[:1] == [block]
    assert "Likes tea" in prompts[1][0].content[1]["text"]


def test_the_notes_hold_still_within_a_turn_and_so_does_its_thinking(notes):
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


def test_a_turn_that_another_process_began_loses_its_thinking(notes):
    notes.remember("Likes tea")
    agent, prompts = agent_with(notes, "ok")
    agent.invoke({"messages": [HumanMessage("hi"), AIMessage([THINKING, "So"])]})
    assert prompts[0][2].content == ["So"]


def test_the_model_saves_finds_and_is_told_its_mistakes(notes):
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


def test_require_user_refuses_a_run_without_one_but_not_the_operator(notes):
    strict = Notes(notes.store, project="shop", require_user=True)
    agent, prompts = agent_with(strict, "ok")
    with pytest.raises(HiveMemError, match="no user_id"):
        agent.invoke({"messages": ["hi"]})
    with pytest.raises(HiveMemError, match="no user_id"):
        strict.tools()[0].invoke({"text": "tea"})
    assert prompts == strict.history() == []
