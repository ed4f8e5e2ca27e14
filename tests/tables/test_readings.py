"""Python says which cells fit a reading, and SQL converts them. The two must agree."""

import random
from datetime import datetime, timedelta
from decimal import Decimal

import pytest

from langchain_hivemem.tables.cells import COMMA, DATES, POINT
from tests.tables.reading import connection


def converted(reading, cells, kind):
    assert all(map(reading.type_of, cells))
    query = f"SELECT CAST({reading.to_sql('cell')} AS {kind}) FROM (SELECT unnest(?) AS cell)"
    return [value for (value,) in connection().execute(query, [cells]).fetchall()]


@pytest.mark.parametrize(
    ("reading", "decimal", "groups"), [(POINT, ".", ", '"), (COMMA, ",", ". ’")]
)
def test_an_amount_is_read_back_however_it_is_written(reading, decimal, groups):
    pick = random.Random(0)
    amounts = [
        Decimal(pick.randrange(-(10**9), 10**9)) / 10 ** pick.randrange(5) for _ in range(500)
    ]

    def written(amount):
        marks = str.maketrans({".": decimal, ",": pick.choice([*groups, ""])})
        forms = ["-{1}{0}", "− {1}{0}", "{1} -{0}", "({0} {1})", "{0}- {1}"]
        form = pick.choice(forms if amount < 0 else ["{1}{0}", "+ {1}{0}", "{0}\xa0{1}"])
        return form.format(f"{abs(amount):,f}".translate(marks), pick.choice(["$", "kr.", "CHF"]))

    assert converted(reading, list(map(written, amounts)), "DECIMAL(38,4)") == amounts


@pytest.mark.parametrize(
    ("reading", "day"),
    list(zip(DATES, ["%Y/%m/%d", "%d.%m.%Y", "%m-%d-%Y", "%d %b %Y", "%B %d, %Y"], strict=True)),
)
def test_a_moment_is_read_back_however_it_is_written(reading, day):
    pick = random.Random(0)
    moments = [datetime(1990, 1, 1) + timedelta(minutes=pick.randrange(10**8)) for _ in range(200)]
    times = [" %H:%M", "T%H:%M:%S", ", %I:%M %p"]

    cells = [moment.strftime(day + pick.choice(times)) for moment in moments]

    assert converted(reading, cells, "TIMESTAMP") == moments
