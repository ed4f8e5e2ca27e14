import json
import threading

from langchain.agents import create_agent

from langchain_hivemem import Notes
from tests.notes.exports import exported
from tests.support.models import ScriptedModel, call


def save_notes_call(*records):
    return call("save_notes", notes=list(records))


def message_texts(prompt):
    """Return the text of each message that the learning model was given."""
    return [json.loads(line)["text"] for line in prompt[1].text.split("Messages:\n")[1].split("\n")]


def echo(prompt):
    """Answer with a note that repeats the first message."""
    return save_notes_call({"text": f"Said: {message_texts(prompt)[0]}", "type": "fact"})


def fail(prompt):
    raise ConnectionError("the model is down")


def learning_model(script=echo):
    return ScriptedModel(script=script)


def learning_agent(notes, llm, script=lambda _: "ok", middleware=(), **options):
    all_middleware = [notes.middleware(llm=llm), *middleware]
    return create_agent(ScriptedModel(script=script), middleware=all_middleware, **options)


def say(agent, text, thread="t", user="ada", **more):
    ids = {"thread_id": thread, "user_id": user, **more}
    return agent.invoke({"messages": [text]}, {"configurable": ids})


def as_user(notes, user="ada"):
    return Notes(notes.store, project="shop", user_id=user)


def queued(notes, **parts):
    return exported(notes, "ada", "learning", **parts)


class Gate:
    """A step of a script that waits until it is opened."""

    def __init__(self, step=echo):
        self.step, self.reached, self.opened = step, threading.Event(), threading.Event()

    def __call__(self, prompt):
        self.reached.set()
        assert self.opened.wait(60)
        return self.step(prompt)
