"""An agent with a `Hive` and no LLM: `python -m benchmarks.hive [DATA]`.

- Repetition: the share of a prompt's characters that are a prefix of the previous prompt, which a
  provider's cache can serve. The mean is over all model calls of 300 turns, with 200 notes. The
  agent's turns are those of `agent_loop`, and the chat's are a conversation of DATA.
- Time: copies of the agent's thread continue from turn 300, each with one more part than the last.
"""

import argparse
import json
import statistics
from dataclasses import replace
from functools import partial
from itertools import count, pairwise
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langchain_core.utils.function_calling import convert_to_openai_tool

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


def common_prefix_length(one, other):
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def repeated_share(hive, model, questions, tools=()):
    middleware = hive.middleware()
    agent = agent_of(model, middleware, hive.saver, tools)
    for question in questions:
        agent.invoke({"messages": [HumanMessage(question)]}, on("t", user_id="u"))
    offered = [*tools, *(tool for each in middleware for tool in getattr(each, "tools", ()))]
    schemas = json.dumps([convert_to_openai_tool(tool) for tool in offered])
    prompts = [
        schemas + "".join(f"{m.type}{m.text}{getattr(m, 'tool_calls', '')}" for m in prompt)
        for prompt in model.prompts
    ]
    model.prompts.clear()
    return statistics.mean(common_prefix_length(*pair) / len(pair[1]) for pair in pairwise(prompts))


def report_time(hive, model):
    task_memory, memory = hive.task_memory.middleware(), hive._memory()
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


def report_turns(conversations):
    rows = []
    with with_notes(Hive(new_folder(), project="work")) as hive:
        questions = [agent_loop.text_of(turn, 0, agent_loop.QUESTION) for turn in range(TURNS)]
        share = repeated_share(hive, model := working_model(), questions, [search])
        rows.append(["An agent with a tool", f"{share:.1%}"])
        report_time(hive, model)
    if conversations:
        turns = max((each["notes"] for each in conversations), key=len)[: 2 * TURNS]
        with with_notes(Hive(new_folder(), project="chat")) as hive:
            share = repeated_share(hive, ScriptedModel(script=turns[1::2]), turns[::2])
        rows.append(["A chat", f"{share:.1%}"])
    report(f"Each prompt's repetition of the last, over {TURNS} turns", ["Turns", "Share"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path)
    arguments = parser.parse_args()
    conversations = json.loads(arguments.data.read_bytes()) if arguments.data else []
    report_turns(conversations)


if __name__ == "__main__":
    main()
