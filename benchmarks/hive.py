"""The time that each part of a `Hive` adds to an agent's turn: `python -m benchmarks.hive`.

The agent has 200 notes and no LLM, and its turns are those of `agent_loop`. Copies of its thread
continue from turn 300, each with one more part than the last.
"""

from dataclasses import replace
from functools import partial
from itertools import count, pairwise

from langchain.agents import create_agent
from langchain_core.messages import HumanMessage

from benchmarks import agent_loop
from benchmarks.measure import in_turns, medians, new_folder, report
from langchain_hivemem import Hive
from langchain_hivemem.prompt.middleware import middleware_for
from tests.checkpoints.graphs import on
from tests.support.models import ScriptedModel, call

TURNS = 300


def agent_of(model, middleware, saver, tools=()):
    return create_agent(model, tools, middleware=middleware, checkpointer=saver)


def search(page: int) -> str:
    """Fetch a page."""
    return agent_loop.text_of(page, agent_loop.QUESTION, agent_loop.RESULT)


def working_model():
    turns = count()

    def reply(prompt):
        if prompt[-1].type != "tool":
            return call("search", page=next(turns) % TURNS)
        page = prompt[-2].tool_calls[0]["args"]["page"]
        return agent_loop.text_of(page, agent_loop.QUESTION + agent_loop.RESULT, agent_loop.ANSWER)

    return ScriptedModel(script=reply)


def with_notes(hive):
    start = TURNS + 20
    hive.notes.remember_many({"text": agent_loop.text_of(start, n * 100, 100)} for n in range(200))
    return hive


def report_time(hive, model):
    task_memory, memory = hive.task_memory.middleware(), hive._memory
    window = middleware_for(replace(memory, sources=[]), "Window")
    notes = middleware_for(replace(memory, sources=memory.sources[1:2]), "NotesAndWindow")
    unsaved = agent_loop.NoSaver()
    unsaved.latest = hive.saver.get_tuple(on("t"))
    agents = {
        "LangChain alone, with nothing stored": agent_of(model, [], unsaved, [search]),
        "The saver": agent_of(model, [], hive.saver, [search]),
        "The window": agent_of(model, [window], hive.saver, [search]),
        "Task memory": agent_of(model, [task_memory, window], hive.saver, [search]),
        "Notes": agent_of(model, [task_memory, notes], hive.saver, [search]),
        "Recall": agent_of(model, hive.middleware(), hive.saver, [search]),
    }

    def turn(agent, thread, turns):
        agent.invoke(agent_loop.question(next(turns)), on(thread, user_id="u", history_key=thread))
        model.prompts.clear()

    for name in list(agents)[1:-1]:
        hive.saver.copy_thread("t", name)
    actions = {name: partial(turn, agent, name, count()) for name, agent in agents.items()}
    actions["Recall"] = partial(turn, agents["Recall"], "t", count())
    in_turns(actions, 2)
    times = {name: spent * 1000 for name, spent in medians(in_turns(actions, 21)).items()}
    rows = [
        [name, f"{times[name]:.0f}", f"{times[name] - times[last]:+.0f}"]
        for last, name in pairwise(times)
    ]
    first, *_, last = times
    report(
        f"A turn of two model calls after {TURNS} turns, in milliseconds",
        ["With", "Turn", "Added"],
        [
            [first, f"{times[first]:.0f}", ""],
            *rows,
            ["All of `Hive`", "", f"{times[last] - times[first]:+.0f}"],
        ],
    )


def main():
    with with_notes(Hive(new_folder(), project="work")) as hive:
        model = working_model()
        agent = agent_of(model, hive.middleware(), hive.saver, [search])
        for turn in range(TURNS):
            question = HumanMessage(agent_loop.text_of(turn, 0, agent_loop.QUESTION))
            agent.invoke({"messages": [question]}, on("t", user_id="u"))
            model.prompts.clear()
        report_time(hive, model)


if __name__ == "__main__":
    main()
