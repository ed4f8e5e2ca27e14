"""Timing several implementations in the same run, and printing the results."""

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import SCRATCH


def new_folder():
    return Path(tempfile.mkdtemp(dir=SCRATCH))


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def in_turns(actions, rounds):
    """Time each of `actions` once per round, so that a busy machine slows them all alike."""
    times = {name: [] for name in actions}
    for _ in range(rounds):
        for name, action in actions.items():
            times[name].append(seconds(action))
    return times


def medians(times):
    return {name: statistics.median(samples) for name, samples in times.items()}


def percentile(samples, percent):
    return statistics.quantiles(samples, n=100, method="inclusive")[percent - 1]


def report(title, headings, rows):
    print(f"\n### {title}\n")
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
