"""What a real chat model learns, summarizes and answers with this package.

    python -m benchmarks.quality DATA [--url URL --model NAME] [--only PART ...] [--every N]

URL is any OpenAI-compatible server, such as `http://127.0.0.1:11434/v1`. DATA has the format that
`recall` describes. Its facts are the quotes of the `plain` and `changed` questions.

- **screening**: Each question, and each user's message that is evidence for one, is a turn. It
  counts if the learner would skip it. Only this part runs without a URL, and on any data set.
- **learning**: An agent replays the turn of each fact with its recorded reply, in order, and the
  model learns from it. A fact counts if a note from its turn has its key words, and is not
  superseded in the end. Then the model answers each `unrelated` question, and learns from that.
- **summaries**: A window drops the turns of the facts. A name or number counts if the summary has
  it. The model's own text is also scored alone, without the statements that are quoted after it.
- **answers**: Each `plain` question is asked in a new chat, without memory and with a default
  `Hive` that holds all of the chats. It also holds the notes, if `learning` ran first. An answer
  counts if it has the fact's key words.

The *key words* of a fact are its names and numbers, all of which must be present. A fact that has
none needs half of its other keywords. Words of the question do not count for an answer. This rule
is crude, so each text is printed with its score to standard error, as soon as it is written.
"""

import argparse
import json
import os
import re
import sys
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage
from langchain_openai import ChatOpenAI

from benchmarks.measure import report
from benchmarks.recall import KEY, USER, StoredUser
from langchain_hivemem import MessageWindow, Notes
from langchain_hivemem.core import worker
from langchain_hivemem.history.summaries import STATEMENTS_HEADING
from langchain_hivemem.messages.turns import is_summary
from langchain_hivemem.notes.learning.extraction import make_transcript, may_hold_notes
from langchain_hivemem.search import keywords
from tests.checkpoints.graphs import on
from tests.support.models import ScriptedModel

PARTS = ("screening", "learning", "summaries", "answers")
MODEL_SECONDS = 3600
SYSTEM_PROMPT = "You are a helpful assistant. Answer in one short sentence."
NAME_OR_NUMBER = re.compile(r"\d+|(?<= )[a-z]?[A-Z]\w+")


class CallCounter(BaseCallbackHandler):
    """Counts the calls to a model."""

    calls = 0

    def on_chat_model_start(self, *_, **__):
        self.calls += 1


def names_and_numbers(quote):
    return set(keywords.terms(" ".join(NAME_OR_NUMBER.findall(quote))))


def has_key_words(text, quote, question=""):
    found, given = set(keywords.terms(text)), set(keywords.terms(question))
    if required := names_and_numbers(quote) - given:
        return required <= found
    others = set(keywords.query_terms(quote)) - given
    return 2 * len(others & found) >= len(others)


def show(*values):
    print(*values, sep=" | ", file=sys.stderr, flush=True)


def is_skipped(text):
    return not may_hold_notes(make_transcript([HumanMessage(text)], datetime.now(UTC)))


def screening(users):
    """Yield the share of turns that cost no call, for each kind of turn."""
    turns = {}
    for user in users:
        for question in user["questions"]:
            kind = f"Questions: {question['kind']}" if "kind" in question else "Questions"
            turns.setdefault(kind, []).append(question["question"])
        for index in {index for question in user["questions"] for index in question["evidence"]}:
            speaker, _, text = user["notes"][index].partition(": ")
            if speaker != "assistant":
                turns.setdefault("Evidence", []).append(text)
    for kind, texts in sorted(turns.items()):
        yield share(f"{kind}: no call", [is_skipped(text) for text in texts])


def share(title, outcomes):
    return [title, f"{sum(outcomes)} of {len(outcomes)}", f"{sum(outcomes) / len(outcomes):.0%}"]


class Quality:
    """The measurements for one user of the data. Each yields rows of the table."""

    def __init__(self, data, options):
        self._data, self._options = data, options
        facts = self._questions("plain", "changed")
        self._facts = sorted({(fact["evidence"][-1], fact["quote"]) for fact in facts})

    @cached_property
    def _user(self):
        return StoredUser(self._data["questions"], self._data)

    def learning(self):
        counter, replies = CallCounter(), []
        with self._user.open() as hive:
            notes = Notes(hive.store, project=KEY, user_id=USER)
            middleware = notes.middleware(llm=self._model(400, callbacks=[counter]))
            model = ScriptedModel(script=lambda _: replies.pop())
            agent = create_agent(model, middleware=[middleware])

            def learn(thread, text, reply):
                replies.append(reply)
                agent.invoke({"messages": [text]}, on(thread))
                notes.close()  # This waits for the model, and leaves the hive's store open.
                new = [note for note in notes.history(limit=1000) if note.session == thread]
                show(text, [(note.id, note.text, note.supersedes) for note in new])
                return new

            correct, written = [], 0
            for index, quote in self._facts:
                new = learn(f"fact-{index}", *self._turn(index))
                correct.append([note for note in new if has_key_words(note.text, quote)])
                written += len(new)
                show(bool(correct[-1]))
            fact_calls, junk, is_free = counter.calls, [], []
            for number, question in enumerate(self._questions("unrelated")):
                reply, calls = self._model(60).invoke(question["question"]).text, counter.calls
                junk.append(bool(learn(f"unrelated-{number}", question["question"], reply)))
                is_free.append(counter.calls == calls)
            kept = [any(not notes.get(n.id).superseded_by for n in each) for each in correct]
        yield share("Facts that become a correct note", kept)
        yield ["Other notes from those turns", written - sum(map(len, correct)), ""]
        yield ["Model calls for those turns", fact_calls, ""]
        yield share("Unrelated turns that produce a note", junk)
        yield share("Unrelated turns that cost no call", is_free)

    def summaries(self):
        messages = []
        for index, _ in self._facts:
            text, reply = self._turn(index)
            messages += [HumanMessage(text), AIMessage(reply)]
        window = MessageWindow(capacity=2, max_tokens=8000, summarizer=self._model(1000))
        prompt = window.invoke([*messages, "Hello"])
        summary = "".join(message.text for message in prompt if is_summary(message))
        show("summary", summary)
        whole = summary.partition(":\n")[2]
        written = whole.partition(STATEMENTS_HEADING)[0]
        planted = [term for _, quote in self._facts for term in names_and_numbers(quote)]
        for title, text in [("a summary keeps", whole), ("the model's own text keeps", written)]:
            found = set(keywords.terms(text))
            yield share(f"Names and numbers that {title}", [term in found for term in planted])

    def answers(self):
        model, questions = self._model(60), self._questions("plain")[:: self._options.every]
        with self._user.open() as hive:
            # A small model may keep calling tools.
            middleware = [ModelCallLimitMiddleware(run_limit=2), *hive.middleware()]
            memory = {"middleware": middleware, "checkpointer": hive.saver}
            for title, parts in [("without memory", {}), ("with `Hive`", memory)]:
                agent, outcomes = create_agent(model, system_prompt=SYSTEM_PROMPT, **parts), []
                for number, question in enumerate(questions):
                    config = on(f"question-{number}", user_id=USER, temporary=True)
                    state = agent.invoke({"messages": [question["question"]]}, config)
                    answer = state["messages"][-1].text
                    outcomes.append(has_key_words(answer, question["quote"], question["question"]))
                    show(outcomes[-1], question["question"], question["quote"], answer)
                yield share(f"Plain questions answered, {title}", outcomes)

    def _model(self, max_tokens, **options):
        return ChatOpenAI(
            base_url=self._options.url,
            model=self._options.model,
            api_key=self._options.key,
            temperature=0,
            timeout=MODEL_SECONDS,
            # Some servers ignore `max_completion_tokens`, which is what `max_tokens=` sends.
            extra_body={"max_tokens": max_tokens},
            **options,
        )

    def _questions(self, *kinds):
        return [question for question in self._data["questions"] if question.get("kind") in kinds]

    def _turn(self, index):
        """Return the text of a user's message and of the reply to it."""
        return [note.partition(": ")[2] for note in self._data["notes"][index : index + 2]]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--url")
    parser.add_argument("--model")
    parser.add_argument("--key", default="none", help="the server's API key")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--every", type=int, default=1, help="ask only every Nth plain question")
    options = parser.parse_args()
    if bool(options.url) != bool(options.model):
        parser.error("pass both --url and --model")
    os.environ.pop("HIVEMEM_TOKENIZER", None)  # The default counts tokens exactly.
    worker.FINISH_SECONDS = MODEL_SECONDS  # A local model can take longer than `close` waits.
    users, headings = json.loads(options.data.read_bytes()), ["Measure", "Count", "Share"]
    if "screening" in options.only:
        report(f"Screening of {options.data.stem}", headings, screening(users))
    for user in users if options.url else ():
        quality = Quality(user, options)
        for part in (part for part in PARTS[1:] if part in options.only):
            report(f"{part.capitalize()} with {options.model}", headings, getattr(quality, part)())


if __name__ == "__main__":
    main()
