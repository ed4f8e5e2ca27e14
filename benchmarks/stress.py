"""Stress: kills, concurrent starts and interrupts, on each database.

A writer saves a turn, a note with its vector, a 300 KB artifact and a history's message, over and
over, and reports each when the call has returned. Two write at once, and each gets `kill -9` at a
random moment. A start is four processes that open a new location together and write to each part.
After every round, each reported write is read back, notes by keyword and by meaning.

For interrupts, two threads write like that while the main one writes, reads, opens and closes the
same parts. A timer's signal handler raises an exception in it every 0.1 to 100 ms, and each
exception is kept, as Jupyter keeps it. After each 500, no transaction may still be open.

The full form is `--kills 500 --starts 50 --interrupts 10000`.
"""

import argparse
import random
from collections import Counter
from contextlib import closing

from benchmarks.measure import new_folder, report
from tests.support import crashes, interrupts
from tests.support.servers import Postgres

KILLS_PER_LOCATION, INTERRUPTS_PER_LOCATION = 20, 500
FAULTS = ["Lost", "Errors in other calls", "Stuck locks"]


def check(location, receipts):
    with closing(crashes.Parts(location)) as parts:
        parts.check_whole()
        return Counter(acknowledged=len(receipts), Lost=len(parts.lost(receipts)))


def kills(new_location, number, rng):
    for _ in range(0, number, KILLS_PER_LOCATION):
        location, receipts = new_location(), []
        for _ in range(KILLS_PER_LOCATION // 2):
            latest = crashes.kill_while_writing(location, rng)
            receipts += latest
            yield Counter(done=2, Lost=check(location, latest)["Lost"])
        yield check(location, receipts)


def starts(new_location, number, rng):
    for _ in range(number):
        location = new_location()
        yield check(location, crashes.start_together(location)) + Counter(done=1)


def interrupted(new_location, number, rng):
    for _ in range(0, number, INTERRUPTS_PER_LOCATION):
        location = new_location()
        outcome = interrupts.run(location, INTERRUPTS_PER_LOCATION, rng.random())
        for error in outcome.errors:
            print(error)
        faults = {FAULTS[1]: len(outcome.errors), FAULTS[2]: outcome.stuck}
        yield check(location, outcome.receipts) + Counter(faults, done=outcome.interrupts)


def main():
    parser = argparse.ArgumentParser(description="Each number is for one database.")
    trials = {"kills": (kills, 20), "starts": (starts, 5), "interrupts": (interrupted, 1000)}
    for name, (_, default) in trials.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["SQLite", "PostgreSQL"])
    options, rows = vars(parser.parse_args()), []
    with Postgres() as server:
        for database, new in {"SQLite": new_folder, "PostgreSQL": server.create_database}.items():
            for name, (trial, _) in trials.items():
                if options[name] and options["only"] in (None, database):
                    total = sum(
                        trial(new, options[name], random.Random(options["seed"])), Counter()
                    )
                    done = [f"{total['done']:,} {name}", f"{total['acknowledged']:,}"]
                    rows.append([database, *done, *(total[fault] for fault in FAULTS)])
    report("Stress", ["Database", "Trial", "Writes acknowledged", *FAULTS], rows)
    raise SystemExit(any(any(row[3:]) for row in rows))


if __name__ == "__main__":
    main()
