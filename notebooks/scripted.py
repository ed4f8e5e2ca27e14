"""A chat model that follows a rule, so that the notebooks run without an API key.

A rule is a function from a prompt to a reply. It has no state and sees only the prompt, so any fact
in its answers was put into the prompt by the memory.
"""

import base64
import io
import re
from collections.abc import Callable
from uuid import uuid4

import numpy as np
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from PIL import Image
from pydantic import Field


class ScriptedModel(BaseChatModel):
    rule: Callable[[list[BaseMessage]], AIMessage] = Field(repr=False)

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=self.rule(messages))])


def quote_note(messages):
    """Answer with the first of the notes in the system message."""
    note = re.search(r"^- \[\w+\] \((.*?)\) (.*)", messages[0].text, re.MULTILINE)
    if not note:
        return AIMessage("I was given no notes.")
    return AIMessage(f"From the notes ({note[1]}):\n" + note[2].replace(" | ", "\n"))


def answer_from_prompt(messages):
    """Answer a question with the line of the prompt that shares the most words with it."""
    question, *recalled = messages[-1].text.splitlines()
    if not question.endswith("?"):
        return AIMessage("Noted. I have added that to the plan.")
    question_words = set(re.findall(r"\w{4,}", question.lower()))
    lines = [*(line for message in messages[:-1] for line in message.text.splitlines()), *recalled]
    best = max(lines, key=lambda line: len(question_words & set(re.findall(r"\w+", line.lower()))))
    return AIMessage(f"You said: {best.partition('user: ')[2] or best}")


def name_topics(messages):
    """Summarize a text as the list of the capitalized names in it. It keeps no detail."""
    names = dict.fromkeys(re.findall(r"(?<=in )[A-Z][a-z]+", messages[-1].text))
    return AIMessage(f"The user planned stops in {', '.join(names)}.")


def watch_screens(messages):
    """Measure how much of each screenshot is red."""
    blocks = [block for message in messages for block in message.content_blocks]
    shares = [_red_share(block["base64"]) for block in blocks if block["type"] == "image"]
    if not shares:
        return AIMessage("I see no screenshot.")
    return AIMessage("Failing: " + ", then ".join(f"{share:.0%}" for share in shares) + ".")


def report_news(messages):
    """Fetch the headlines, and compare each with the last earlier one on its topic."""
    if messages[-1].type == "human":
        return _call("fetch_news")
    reported, day = {}, "earlier"
    for message in messages[:-1]:
        if dated := re.match(r"\[Earlier conversation, (\w+)", message.text):
            day = dated[1]
        if message.type == "tool":
            reported |= {topic: (story, day) for topic, story in _stories(message)}
    lines = []
    for topic, story in _stories(messages[-1]):
        if topic not in reported:
            lines.append(f"New. {topic}: {story}")
        elif story != reported[topic][0]:
            before, day = reported[topic]
            lines.append(f"Update. {topic}: {story} ({day}: {before})")
    return AIMessage("\n".join(lines) or "Nothing new.")


def analyse_table(messages):
    """Export the table, then sum the numeric columns that the question names, by the others."""
    last = messages[-1]
    if last.type == "tool" and last.name == "memory_sql":
        return AIMessage(last.text.strip())
    prompt = "\n".join(message.text for message in messages)
    tables = re.findall(r"(hive://\S+) .*\nTable data, .* rows: (.*)\.", prompt)
    if not tables:
        return _call("export_orders") if last.type == "human" else AIMessage(last.text)
    handle, schema = tables[-1]
    question = [message.text for message in messages if message.type == "human"][-1]
    named = [
        (name, kind) for name, kind in re.findall(r"(\w+) ([A-Z]+)", schema) if name in question
    ]
    totals = [f"sum({name}) AS {name}" for name, kind in named if kind.endswith(("INT", "DECIMAL"))]
    groups = [name for name, kind in named if kind == "VARCHAR"]
    columns = ", ".join([*groups, *(totals or ["count(*) AS count"])])
    query = f"SELECT {columns} FROM data GROUP BY ALL ORDER BY {len(groups) + 1} DESC"
    return _call("memory_sql", handle=handle, query=query)


def _call(tool, **args):
    return AIMessage("", tool_calls=[{"name": tool, "args": args, "id": uuid4().hex}])


def _stories(message):
    return re.findall(r"^(.+?): (.+)", message.text, re.MULTILINE)


def _red_share(encoded):
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB"), int)
    redness = pixels[..., 0] - pixels[..., 1]
    return (redness > 40).sum() / max(1, (abs(redness) > 40).sum())
