"""How much of a question's evidence reaches the prompt, and at what cost.

    python -m benchmarks.recall [DATA ...] [--chart PATH] [--budgets N ...]

Each DATA is a data set in the format that `conversations` describes, with one entry for each user.
A question may also have a `kind`, the messages `before` it in its chat, and a `quote`. The agents'
transcripts from `transcripts` are always measured.

An agent with a default `Hive` is asked each question in a new, temporary thread, a day after the
last message. If the question has a quote, that text must be in the prompt. Otherwise it scores the
share of its evidence among the `recalled` ids. A question with no evidence is unrelated, and only
its tokens count.
"""

import argparse
import json
import os
import random
import statistics
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.messages import HumanMessage

from benchmarks import chart, transcripts
from benchmarks.conversations import index_all, message_of, store_conversation, store_thread
from benchmarks.measure import new_folder, report
from langchain_hivemem import Hive
from langchain_hivemem.messages.tokens import count_tokens
from tests.checkpoints.graphs import on
from tests.history.samples import words
from tests.support.models import CachingModel, ScriptedModel

KEY, USER = "chat", "ada"
CHAT_TURNS = 20
BUDGETS = (250, 500, 3000)


@dataclass(frozen=True)
class Outcome:
    """The result for one question, or the mean for several."""

    evidence: float
    tokens: float
    kind: str = ""


class StoredUser:
    """One user's conversations, stored and indexed in a folder of their own."""

    def __init__(self, questions, conversation=None, threads=()):
        self.questions, self.conversation = questions, conversation
        self._folder, self._clock = new_folder(), [datetime(2026, 1, 1, tzinfo=UTC)]
        self._thread_ids = count()
        with self.open() as hive:
            if conversation:
                store_conversation(hive.saver, self._clock, KEY, conversation, user_id=USER)
            for number, messages in enumerate(threads):
                self._clock[0] += timedelta(days=1)
                store_thread(hive.saver, f"{KEY}-{number}", messages, history_key=KEY, user_id=USER)
            index_all(hive.saver)
        self._clock[0] += timedelta(days=1)

    def open(self, **options):
        return Hive(self._folder, project=KEY, clock=lambda: self._clock[0], **options)

    def ask_all(self, *, change_subject=False, **options):
        """Yield each question's outcome. `change_subject` asks it after an unrelated exchange."""
        model = ScriptedModel(script=lambda prompt: "OK.")
        with self.open(**options) as hive:
            agent = create_agent(model, middleware=hive.middleware(), checkpointer=hive.saver)
            for question in self.questions:
                messages = messages_of(question)
                if change_subject and len(messages) == 1:
                    messages[:0] = self._other_exchange(question)
                config = on(next(self._thread_ids), user_id=USER, temporary=True)
                state = agent.invoke({"messages": messages}, config, durability="exit")
                yield outcome_of(question, state, model.prompts.pop())

    def ask_in_chats(self, **options):
        """Yield the outcomes in chats of 20 questions, with a model that has a prompt cache."""
        model = CachingModel(script=lambda prompt: words(100))
        questions = [question for question in self.questions if not question.get("before")]
        random.Random(0).shuffle(questions)
        with self.open(**options) as hive:
            agent = create_agent(model, middleware=hive.middleware(), checkpointer=hive.saver)
            for turn, question in enumerate(questions):
                if turn % CHAT_TURNS == 0:
                    config = on(next(self._thread_ids), user_id=USER, temporary=True)
                state = agent.invoke({"messages": messages_of(question)}, config, durability="exit")
                prompt = model.prompts.pop()
                yield outcome_of(question, state, prompt, "\n".join(m.text for m in prompt))

    def _other_exchange(self, question):
        """Return two of the user's earlier messages, which are not the question's evidence."""
        notes = self.conversation["notes"]
        starts = [
            n for n in range(0, len(notes) - 1, 2) if not {n, n + 1} & {*question["evidence"]}
        ]
        start = random.Random(question["question"]).choice(starts)
        texts = [note.partition(": ")[2] for note in notes[start : start + 2]]
        return [message_of("user", texts[0], None), message_of("assistant", texts[1], None)]


def messages_of(question):
    before = [line.partition(": ") for line in question.get("before", [])]
    earlier = [message_of(speaker, text, None) for speaker, _, text in before]
    return [*earlier, HumanMessage(question["question"])]


def is_answerable(question):
    return bool(question.get("quote") or question["evidence"])


def outcome_of(question, state, prompt, searched=None):
    """`searched` is the text that must have the quote. The default is what this turn added."""
    recalled = state["messages"][-1].response_metadata["hivemem"]["recalled"]
    added = prompt[-1].text.removeprefix(question["question"])
    kind = question.get("kind", "") if is_answerable(question) else "unrelated"
    return Outcome(evidence_share(question, searched or added, recalled), count_tokens(added), kind)


def evidence_share(question, added, recalled):
    if quote := question.get("quote"):
        return float(" ".join(quote.split()) in " ".join(added.split()))
    evidence = {f"{KEY}-{turn}" for turn in question["evidence"]}
    return len(evidence.intersection(recalled)) / max(len(evidence), 1)


def store_data(paths):
    """Return the stored users of each data set, by the name of its file."""
    return {
        path.stem.removesuffix("-dev"): [
            StoredUser(user["questions"], user) for user in json.loads(path.read_bytes())
        ]
        for path in paths
    }


def store_transcripts():
    questions = [
        {"question": question, "quote": fact, "kind": kind}
        for kind, facts in [
            ("the user's facts", transcripts.SAID_BY_PERSON),
            ("facts deep in an answer", transcripts.SAID_BY_MODEL),
        ]
        for fact, question in facts.items()
    ]
    questions += [{"question": question, "evidence": []} for question in transcripts.UNRELATED]
    return [StoredUser(questions, threads=transcripts.threads(seed)) for seed in range(3)]


def ask_users(users, **options):
    return [outcome for user in users for outcome in user.ask_all(**options)]


def mean_of(outcomes, kind=None):
    """Return the mean for one kind of question, or else for all that have an answer."""
    chosen = [o for o in outcomes if (o.kind == kind if kind else o.kind != "unrelated")]
    evidence = statistics.mean(outcome.evidence for outcome in chosen)
    return Outcome(evidence, statistics.mean(outcome.tokens for outcome in chosen), kind or "")


def cell(outcome):
    tokens = f"{outcome.tokens:,.0f}"
    return f"({tokens})" if outcome.kind == "unrelated" else f"{outcome.evidence:.3f} ({tokens})"


def report_budgets(data, budgets):
    """Report each set at the default budget and at `budgets`. Return the means for the chart."""
    rows, curves = [], {}
    for name, users in data.items():
        runs = [ask_users(users, recall_tokens=budget) for budget in (None, *budgets)]
        kinds = sorted({outcome.kind for outcome in runs[0]})
        rows.append([name, *(cell(mean_of(run)) for run in runs)])
        for kind in kinds if len(kinds) > 1 else ():
            rows.append([f"{name}: {kind}", *(cell(mean_of(run, kind)) for run in runs)])
        curves[name] = sorted(map(mean_of, runs), key=lambda outcome: outcome.tokens)
    headings = ["Questions", "Default", *(f"{budget:,}" for budget in budgets)]
    report("Evidence in the prompt (and added tokens), by `recall_tokens`", headings, rows)
    return curves


def report_later_turns(data):
    rows = [
        [
            name,
            cell(mean_of(ask_users(users, change_subject=True))),
            cell(mean_of([outcome for user in users for outcome in user.ask_in_chats()])),
        ]
        for name, users in data.items()
        if not all(question.get("before") for user in users for question in user.questions)
    ]
    headings = ["Questions", "After another subject", f"In chats of {CHAT_TURNS} questions"]
    report("Asked later in a chat", headings, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", type=Path)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--budgets", type=int, nargs="*", default=BUDGETS)
    arguments = parser.parse_args()
    os.environ.pop("HIVEMEM_TOKENIZER", None)  # The default counts tokens exactly.
    data = store_data(arguments.data)
    curves = report_budgets(data | {"transcripts": store_transcripts()}, arguments.budgets)
    if data:
        report_later_turns(data)
    if arguments.chart:
        chart.draw_recall(curves, arguments.chart)


if __name__ == "__main__":
    main()
