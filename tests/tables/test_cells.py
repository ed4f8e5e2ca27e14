"""Python checks which cells match a format, and SQL converts them. The two must agree."""

import random
from datetime import datetime, timedelta
from decimal import Decimal

import pytest

from langchain_hivemem.tables.cells import DATE_FORMATS, DECIMAL_COMMA, DECIMAL_POINT
from tests.tables.reading import connection


def convert(cell_format, cells, sql_type):
    assert all(map(cell_format.type_of, cells))
    query = (
        f"SELECT CAST({cell_format.to_sql('cell')} AS {sql_type}) FROM (SELECT unnest(?) AS cell)"
    )
    return [value for (value,) in connection().execute(query, [cells]).fetchall()]


@pytest.mark.parametrize(
    ("cell_format", "decimal", "groups"), [(DECIMAL_POINT, ".", ", '"), (DECIMAL_COMMA, ",", ". ’")]
)
def test_an_amount_round_trips_in_every_notation(cell_format, decimal, groups):
    rng = random.Random(0)
    amounts = [Decimal(rng.randrange(-(10**9), 10**9)) / 10 ** rng.randrange(5) for _ in range(500)]

    def format_amount(amount):
        marks = str.maketrans({".": decimal, ",": rng.choice([*groups, ""])})
        forms = ["-{1}{0}", "− {1}{0}", "{1} -{0}", "({0} {1})", "{0}- {1}"]
        form = rng.choice(forms if amount < 0 else ["{1}{0}", "+ {1}{0}", "{0}\xa0{1}"])
        return form.format(f"{abs(amount):,f}".translate(marks), rng.choice(["$", "kr.", "CHF"]))

    assert convert(cell_format, list(map(format_amount, amounts)), "DECIMAL(38,4)") == amounts


@pytest.mark.parametrize(
    ("cell_format", "day"),
    list(
        zip(
            DATE_FORMATS, ["%Y/%m/%d", "%d.%m.%Y", "%m-%d-%Y", "%d %b %Y", "%B %d, %Y"], strict=True
        )
    ),
)
def test_a_timestamp_round_trips_in_every_notation(cell_format, day):
    rng = random.Random(0)
    timestamps = [
        datetime(1990, 1, 1) + timedelta(minutes=rng.randrange(10**8)) for _ in range(200)
    ]
    times = [" %H:%M", "T%H:%M:%S", ", %I:%M %p"]

    cells = [timestamp.strftime(day + rng.choice(times)) for timestamp in timestamps]

    assert convert(cell_format, cells, "TIMESTAMP") == timestamps
