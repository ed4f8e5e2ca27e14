"""A long run of the isolation test: `python -m benchmarks.isolation [--seeds N] [--steps N]`.

`tests/together/isolation.py` describes the model. Each sequence starts on an empty location, and
runs in two processes. Every other seed has an encrypted location.
A leak stops the benchmark with the steps that led to it.
"""

import argparse
import logging
import os
from itertools import product

from benchmarks.measure import new_folder, report
from tests.support.servers import Postgres
from tests.together import isolation


def check(location, seed, steps, lookback_days):
    key = os.urandom(32) if seed % 2 else None
    return isolation.check(
        location, new_folder(), seed=seed, steps=steps, lookback_days=lookback_days, key=key
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    os.environ["HIVEMEM_EMBEDDING_PROVIDER"] = "none"
    logging.disable(logging.WARNING)  # The learning model is down for most steps, on purpose.
    rows = []
    with Postgres() as server:
        for name, new_location in [("SQLite", new_folder), ("PostgreSQL", server.create_database)]:
            checked = [
                check(new_location(), seed, arguments.steps, days)
                for seed, days in product(range(100, 100 + arguments.seeds), (None, 7))
            ]
            rows.append([name, f"{len(checked) * arguments.steps:,}", f"{sum(checked):,}"])
    report("Random steps that ended with no leak", ["Database", "Steps", "Markers checked"], rows)


if __name__ == "__main__":
    main()
