"""Fitting the weights that rank passages, and checking that they carry over to other data.

    python -m benchmarks.recall_weights DATA ... [--held-out]

DATA is as `recall` describes. The fit is a softmax regression over each question's passages. A set
counts by the square root of its number of questions, so that the largest does not decide alone.
With `--held-out`, each set is also measured with weights that were fitted on the others only.
"""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks import recall
from benchmarks.measure import report
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.recall.passages import digest
from langchain_hivemem.recall.question import Question
from langchain_hivemem.recall.records import ThreadFilter
from langchain_hivemem.recall.source import previous_exchange
from langchain_hivemem.recall.tables import Field
from langchain_hivemem.search.ranking import CONVERSATION_WEIGHTS, LOG_ODDS_SCALE

# The data has too few questions such as "what did you say?" to fit this weight.
SIGNALS = [name for name in CONVERSATION_WEIGHTS if name != "role"]
REGULARIZATION = 0.002
MAX_STEPS = 30


@dataclass(frozen=True)
class Example:
    """A question's passages."""

    signals: np.ndarray
    """A row for each passage, and a column for each of `SIGNALS`."""
    is_evidence: np.ndarray


def examples_of(user):
    with user.open() as hive:
        search, clock = hive.saver._source.search, hive.saver._storage.clock
        for question in filter(recall.is_answerable, user.questions):
            context = previous_exchange(recall.messages_of(question))
            parsed = Question.parse(question["question"], clock, context=context)
            scored = search.score(ThreadFilter(Selection(Scope())), parsed).scored
            rows, signals = scored.passages.rows, scored.signals()
            columns = [signals.get(name, np.zeros(len(rows))) for name in SIGNALS]
            ids = [digest(f"{recall.KEY}-{turn}") for turn in question["evidence"]]
            yield Example(np.stack(columns, axis=1), np.isin(rows[:, Field.ID_DIGEST], ids))


def fit(sets):
    """Return the weights that make the evidence most probable, by Newton's method."""
    examples = [example for examples in sets for example in examples]
    shares = np.array([len(examples) ** -0.5 for examples in sets for _ in examples])
    shares /= shares.sum()
    signals = np.concatenate([example.signals for example in examples]).astype(float)
    targets = np.concatenate([e.is_evidence / e.is_evidence.sum() for e in examples])
    sizes = [len(example.is_evidence) for example in examples]
    starts, row_shares = np.cumsum([0, *sizes[:-1]]), np.repeat(shares, sizes)

    def evaluate(coefficients):
        odds = np.exp(signals @ coefficients)
        probabilities = odds / np.repeat(np.add.reduceat(odds, starts), sizes)
        penalty = REGULARIZATION / 2 * coefficients @ coefficients
        return probabilities, penalty - (targets * np.log(probabilities)) @ row_shares

    coefficients = np.zeros(len(SIGNALS))
    for _ in range(MAX_STEPS):
        probabilities, loss = evaluate(coefficients)
        gradient = (probabilities - targets) * row_shares @ signals + REGULARIZATION * coefficients
        weighted = signals * probabilities[:, None]
        means = np.add.reduceat(weighted, starts)
        hessian = (weighted.T * row_shares) @ signals - (means.T * shares) @ means
        step = np.linalg.solve(hessian + REGULARIZATION * np.eye(len(SIGNALS)), gradient)
        coefficients -= step / max(1, np.abs(step).max() / 2)  # A long step would overshoot.
        if loss - evaluate(coefficients)[1] < 1e-6:
            break
    weights = 1 - np.exp(-coefficients.clip(0) / LOG_ODDS_SCALE)
    return dict(zip(SIGNALS, weights.round(3).tolist(), strict=True))


def report_held_out(data, examples):
    rows = []
    for name, users in data.items():
        weights = fit([examples[other] for other in data if other != name])
        with patch.dict(CONVERSATION_WEIGHTS, weights):
            held_out = recall.mean_of(recall.ask_users(users))
        rows.append([name, recall.cell(held_out)])
    report("Evidence in the prompt, with weights fitted on the other sets", ["Set", "Share"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--held-out", action="store_true")
    arguments = parser.parse_args()
    os.environ.pop("HIVEMEM_TOKENIZER", None)  # The default counts tokens exactly.
    data = recall.store_data(arguments.data)
    examples = {
        name: [example for user in users for example in examples_of(user)]
        for name, users in data.items()
    }
    fitted = fit(list(examples.values()))
    rows = [[name, str(CONVERSATION_WEIGHTS[name]), str(fitted[name])] for name in SIGNALS]
    report("The weights", ["Signal", "In use", "Fitted"], rows)
    if arguments.held_out:
        report_held_out(data, examples)


if __name__ == "__main__":
    main()
