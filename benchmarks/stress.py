"""Stress: 200 kills and 100 concurrent starts, half on each database.

A writer saves a turn, a note with its vector, a 300 KB artifact and a history's message, over and
over, and reports each when the call has returned. Two write at once, and each gets `kill -9` at a
random moment. A start is four processes that open a new location together and write to each part.
After every round, each reported write is read back, notes by keyword and by meaning.
"""

import random
from contextlib import closing

from benchmarks.measure import new_folder, report
from tests.support import crashes
from tests.support.servers import Postgres


def check(location, receipts):
    with closing(crashes.Parts(location)) as parts:
        parts.check_whole()
        return len(receipts), len(parts.lost(receipts))


def kills(new_location, chance):
    for _ in range(5):
        location, receipts = new_location(), []
        for _ in range(10):
            latest = crashes.kill_while_writing(location, chance)
            receipts += latest
            yield 0, check(location, latest)[1]
        yield check(location, receipts)


def starts(new_location):
    for _ in range(50):
        location = new_location()
        yield check(location, crashes.start_together(location))


if __name__ == "__main__":
    rows = []
    with Postgres() as server:
        for name, new in {"SQLite": new_folder, "PostgreSQL": server.create_database}.items():
            trials = {"100 kills": kills(new, random.Random(0)), "50 starts": starts(new)}
            for trial, results in trials.items():
                acknowledged, lost = map(sum, zip(*results, strict=True))
                rows.append([name, trial, f"{acknowledged:,}", lost])
    report("Stress", ["Database", "Trial", "Writes acknowledged", "Lost"], rows)
    raise SystemExit(any(row[-1] for row in rows))
