from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lambdaml
from lambdaml import InputError
from lambdaml.data.words import Words
from lambdaml.features.date_text import NO_DATE, ORDERS, read_dates
from tests.support.features import features_of, load, table_of

MOMENTS = st.datetimes(datetime(1970, 1, 1), datetime(2068, 12, 30)).map(lambda t: t.replace(second=0, microsecond=0))
FORMS = {
    "%Y-%m-%d %H:%M:%S": "dmy",
    "%Y-%m-%dT%H:%M:%S.000Z": "mdy",
    "%Y/%m/%d %H:%M": "dmy",
    "%d.%m.%Y %H:%M": "dmy",
    "%m/%d/%y %I:%M %p": "mdy",
    "%y-%m-%d %H:%M UTC": "ymd",
    "%a, %d %b %Y %H:%M:%S GMT": "mdy",
    "%B %d, %Y at %I:%M%p": "dmy",
    "%d/%b/%Y:%H:%M:%S +0000": "mdy",
}


def seconds(text, order="dmy", is_asked=False):
    return read_dates(Words.of([text]), is_asked=is_asked).seconds[ORDERS.index(order), 0]


@given(st.lists(st.tuples(MOMENTS, st.sampled_from(sorted(FORMS))), max_size=8))
def test_every_form_gives_the_moment_that_wrote_it(cells):
    found = read_dates(Words.of(moment.strftime(form) for moment, form in cells), is_asked=False).seconds
    expected = [moment.replace(tzinfo=UTC).timestamp() for moment, _ in cells]
    assert [found[ORDERS.index(FORMS[form]), at] for at, (_, form) in enumerate(cells)] == expected


@pytest.mark.parametrize("minutes", [-210, 0, 345])
def test_a_zone_is_turned_to_utc(minutes):
    moment = datetime(2024, 2, 29, 1, 30, tzinfo=timezone(timedelta(minutes=minutes)))
    assert seconds(moment.isoformat()) == moment.timestamp()


@pytest.mark.parametrize(
    "text", ["2023-02-29", "2024-13-01", "2024-01-01 25:00", "1.2.10", "10.0.0.1", "12-34-56", "5 Foo 2020", "09:30"]
)
def test_what_is_no_date_is_not_read_as_one(text):
    assert [seconds(text, order, is_asked=True) for order in ORDERS] == [NO_DATE] * 3


@pytest.mark.parametrize("text", ["20240301", "20240301.0", "2024-03", "1709251200", "1709251200000"])
def test_numbers_are_dates_only_if_asked(text):
    assert (seconds(text), seconds(text, is_asked=True)) == (NO_DATE, datetime(2024, 3, 1, tzinfo=UTC).timestamp())


@pytest.mark.parametrize("workers", [1, 4])
def test_a_timestamp_becomes_a_trend_with_hour_weekday_and_month(workers):
    times = pd.date_range("2019-12-25", periods=500, freq="31h")
    rows = features_of(table_of(at=[*times, "", "unknown"]), workers)
    years = (times - times.mean()).total_seconds() / (365.2425 * 86400)
    assert [row.pop("at.trend_years", 0) for row in rows[:-2]] == pytest.approx(years, abs=2e-4)
    assert rows == [*({f"at.hour={t:%H}": 1, f"at.weekday={t:%a}": 1, f"at.month={t:%b}": 1} for t in times), {}, {}]


def test_cells_that_are_no_dates_are_named_and_counted_as_gaps():
    [shard] = load(table_of(at=[*pd.date_range("2020-01-01", periods=50).date, "", "2020-02-30"]))
    assert shard.warnings == ["1 cell, '2020-02-30' in column 'at', is not a date, and counts as missing."]
    assert [(use.kind, use.gaps) for use in shard.columns] == [("date: trend, weekday, month", 2)]


AMBIGUOUS = [f"{day:02}/{month:02}/2020" for day in range(1, 13) for month in range(1, 13)] * 20


@pytest.mark.parametrize(("last", "month"), [("13/02/2020", "Feb"), ("02/13/2020", "Jan")])
def test_one_row_anywhere_settles_the_order(last, month):
    rows = features_of(table_of(at=[*AMBIGUOUS, last]), 3)
    assert AMBIGUOUS[1] == "01/02/2020"
    assert f"at.month={month}" in rows[1]


def test_an_open_order_is_never_guessed():
    [shard] = load(table := table_of(at=AMBIGUOUS))
    assert len(shard.schema.categories[0]) == 144
    assert "could be in the order dmy or mdy" in shard.warnings[0]
    assert "--feature at=date:dmy" in shard.warnings[0]
    with pytest.raises(InputError, match="dmy or mdy"):
        load(table, 2, feature={"at": "date"})
    assert "at.month=Jan" in features_of(table, feature={"at": "date:mdy"})[1]


def test_dates_in_both_orders_are_not_read():
    table = table_of(at=["13/02/2020", *AMBIGUOUS, "02/13/2020"])
    assert "the day first, and others the month" in load(table, 2)[0].warnings[0]
    with pytest.raises(InputError, match="cannot be read in the order dmy"):
        load(table, 2, feature={"at": "date:dmy"})


def test_asking_for_dates_where_there_are_none_is_refused():
    with pytest.raises(InputError, match="such as 'blue' in column 'at', are not dates"):
        load(table_of(at=["red", "blue"]), feature={"at": "date"})


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%Y-%m-%d"])
def test_new_rows_in_another_order_are_refused(form):
    days = pd.date_range("2020-01-01", periods=60)
    table = table_of(at=days.strftime(form))
    with pytest.raises(InputError, match="day and month are not in the order of the training data"):
        lambdaml.train(
            table, test=table_of("test", at=days.strftime("%m/%d/%Y")), label="row", model="linear", workers=2
        )
    model = lambdaml.load(lambdaml.train(table, label="row", model="linear", workers=1).model)
    np.testing.assert_array_equal(model.predict(pd.DataFrame({"at": days})), model.predict(pd.read_csv(table)))
    with pytest.raises(InputError, match="day and month"):
        model.predict([["01/02/2020"], ["01/13/2020"]])
    with pytest.warns(UserWarning, match="'soon' in column 'at', is not a date"):
        model.predict([["soon"]])
