"""The fit decides how each column is written, and every later cell is read by that alone."""

import datetime as dt
import io
import warnings
from pathlib import Path

import dateutil.parser
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from metriclearn import MetricClassifier, MetricRegressor, TableEncoder, load, save
from metriclearn.tables import TableFormat
from tests.tables.written_table import AMOUNTS, DAYS, ROWS, WRITTEN, output_of

QUICK = {"n_steps": 2, "n_folds": 2}
SHOPS = pd.DataFrame({"shop": np.take(["a", "b", "c"], ROWS % 3), "kg": ROWS + 1.5, "eur": AMOUNTS})


def column(cells):
    return pd.DataFrame({"c": cells.split("|") if isinstance(cells, str) else cells})


def read(cells, later=None, **options):
    table_format = TableFormat.learn(column(cells), **options)
    return table_format.read(column(cells if later is None else later))["c"].tolist()


def times(cells):
    return [pd.Timestamp(cell) for cell in cells.split("|")]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("780 €|950 €|1.200 €|2.350 €", [780, 950, 1200, 2350]),
        ("$780|$1,200|($45)|-$3", [780, 1200, -45, -3]),
        ("1.37kg|2kg|500 g", [1.37, 2, 0.5]),
        ("73 m2|200 m²|15m2", [73, 200, 15]),
        ("90 km/h|120km/h", [90, 120]),
        ("21 °C|−3,5 °C|7℃", [21, -3.5, 7]),
        ("CHF 2’570.–|CHF 980.-|CHF 12.50", [2570, 980, 12.5]),
        ("R$ 216.400|R$ 98.000", [216_400, 98_000]),
        ("₹450|₹1,200", [450, 1200]),
        ("Rs. 450|Rs. 12.5 Lakh", [450, 1_250_000]),
        ("KWD 1.25|KWD 30", [1.25, 30]),
        ("1 200 zł|15,5 zł", [1200, 15.5]),
        ("4,25,000|12,50,000|900", [425_000, 1_250_000, 900]),
        ("13M|8.7M|950k|400", [13e6, 8.7e6, 950e3, 400]),
        ("13M|20M", [13e6, 20e6]),
        ("£13m|£1.2bn", [13e6, 1.2e9]),
        ("13m|20 m|1.5 km", [13, 20, 1500]),
        ("5,000+|100+|10,000+|0", [5000, 100, 10_000, 0]),
        ("45:30|12:05|1:02:03", [2730, 725, 3723]),
        ("01:46.70|01:45.20|58.31", [106.7, 105.2, 58.31]),
        ("2h 50m|1 hr 5 mins|19h|1 days 01:00:00", [10_200, 3900, 68_400, 90_000]),
        ("1 year|3 years|6 months|4 years", [1, 3, 0.5, 4]),
        ("850 sq. ft.|1200 sq ft", [850, 1200]),
        ("12,5 %|%40|7%", [12.5, 40, 7]),
        ("2h 50m|45m|PT1H30M|1h 5m", [10_200, 2700, 5400, 3900]),
        ("45m|50m|55m|1h 5m", [45, 50, 55, 65]),
        ("5'11\"|6'|5 ft 4 in|180 cm", [1.8034, 1.8288, 1.6256, 1.8]),
        ("2 years 3 months|1 year|4 years", [2.25, 1, 4]),
        ("2.5 GHz|800 MHz|3.1 GHz", [2.5, 0.8, 3.1]),
        ("100 Mbps|1 Gbps|50 Mbps", [100, 1000, 50]),
        ("12 m2|14 m^2|10 sqm", [12, 14, 10]),
        ("1 inch|3 inches|2 ft|5 inches", [1, 3, 24, 5]),
        ("1.5 Cr|45 Lac|80 L", [15e6, 4.5e6, 8e6]),
        ("1,2 Mio. €|950 Tsd. €", [1.2e6, 950e3]),
        ("4.1/5|3 /5|2.5/5", [4.1, 3, 2.5]),
        ("4.5 out of 5 stars|3 out of 5 stars", [4.5, 3]),
        ("1.5|2,5|3.25|4,75|7", [1.5, 2.5, 3.25, 4.75, 7]),
        (["<0.5", "~2", *map(str, ROWS), "> 90"], [0.5, 2, *ROWS, 90]),
        (["1,5", 1.234, 7], [1.5, 1.234, 7]),
    ],
)
def test_numbers_with_any_unit_are_numbers(cells, expected):
    assert_allclose(read(cells), expected)


@pytest.mark.parametrize(
    "cells",
    [
        "A12|A13|A14",
        "SKU 1|SKU 2",
        "1st|2nd|3rd",
        "1.jpg|2.jpg",
        "18-29|30-44",
        "9:00-10:00|8:00-9:00",
        "Jan 15|Feb 20",
        "1.2.3|1.4.0",
        "3.10.12|3.11.10|11.2.14",
        "<=50K|>50K",
        "0|1|2|>2",
        "120/80|140/100|110/70",
        "1.6 TDI|2.0 HDi|1.2 Petrol",
        "now|today",
        "|".join([*(f"{n:02}" for n in ROWS), "2A", "2B"]),
    ],
)
def test_codes_are_neither_numbers_nor_dates(cells):
    assert TableFormat.learn(column(f"{cells}|{cells}")).kinds == {"c": "category"}


@pytest.mark.parametrize("kind", ["number", "date"])
def test_a_kind_that_cannot_be_read_is_an_error(kind):
    with pytest.raises(ValueError, match=f"column 'c' holds {kind}s.*'tall'"):
        read("tall|short|7", kinds={"c": kind})


@pytest.mark.parametrize(
    ("cells", "options", "alone", "expected", "odd"),
    [
        ("1,234.56|17.5", {}, "5,250", 5250, "12,5"),
        ("1.234,56|17,5", {}, "5,250", 5.25, "12.5"),
        (
            "01/02/2024|02/01/2024",
            {"dayfirst": True},
            "04/03/2024",
            times("2024-03-04")[0],
            "03/15/2024",
        ),
        ("2024-01-02|2024-02-01", {}, "2024-03-04", times("2024-03-04")[0], "14:30"),
    ],
)
def test_the_reading_of_the_fit_holds_and_an_odd_cell_is_named(
    cells, options, alone, expected, odd
):
    assert read(cells, alone, **options) == [expected]
    with pytest.raises(ValueError, match=f"Column 'c'.*'{odd}' at position 1"):
        read(cells, [alone, odd], **options)


@pytest.mark.filterwarnings("ignore:Column 'c' holds")
def test_an_option_holds_against_an_odd_cell_but_not_against_a_whole_column():
    assert read("45,000 kms|0,000 kms|9,000 kms", decimal=".") == [45_000, 0, 9000]
    many = [f"{n},000" for n in range(1, 30)]
    assert read([*many, "12,5"], "45,000", decimal=".") == [45_000]
    days = [f"{n % 12 + 1:02}/{n // 12 + 1:02}/2024" for n in range(30)]
    assert read([*days, "03/15/2024"], "04/03/2024", dayfirst=True) == times("2024-03-04")
    assert read("1.5|2.25|3.125", decimal=",") == [1.5, 2.25, 3.125]


@pytest.mark.parametrize(
    ("cells", "later", "message"),
    [
        ("780|950|1.200", None, "decimal="),
        ("45.000 km|9.000 km", None, "decimal="),
        ("1.789 €|1.659 €", None, "decimal="),
        ("780 €|950 €", "1.200 €", "decimal="),
        ([*(f"{n},250" for n in range(1, 30)), "12,5"], None, "decimal="),
        ("1.5|2,5|3.25|4,75|1,200", None, "decimal="),
        ("$12|€13|£14|$15", None, "mixes currencies"),
        ("24-03-01|24-04-17|23-11-28", None, "yearfirst=True"),
        ("24/03/01|23/04/01", None, "yearfirst=True"),
        ("2024-03-01|2024-04-17", "24-03-01", "yearfirst=True"),
        ([f"15/06/{n:02}" for n in range(100)], None, "century"),
        ([f"Jan-{n:02}" for n in range(1, 32)], None, "years or days"),
    ],
)
def test_what_can_be_read_in_two_ways_gets_a_question(cells, later, message):
    with pytest.raises(ValueError, match=message):
        read(cells, later)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ("15/06/40|15/06/68|15/06/85|15/06/04", {}, "1940-06-15|1968-06-15|1985-06-15|2004-06-15"),
        ("15/06/24|16/06/32|17/06/41", {}, "2024-06-15|2032-06-16|2041-06-17"),
        ("15-Jun-52|16-Jun-61", {}, "1952-06-15|1961-06-16"),
        ("24-03-01|24-04-17", {"yearfirst": True}, "2024-03-01|2024-04-17"),
        ("99-03-01|01-04-17", {}, "1999-03-01|2001-04-17"),
        ("Jan-20|Feb-20|Dec-99", {}, "2020-01|2020-02|1999-12"),
        (
            "March 5th, 2024 at 2:30 PM|Tue Mar 5 00:10:00 2024",
            {},
            "2024-03-05 14:30|2024-03-05 00:10",
        ),
        ("1.3.24|15.4.24|28.9.23", {}, "2024-03-01|2024-04-15|2023-09-28"),
        ("1. März 2024|15. Okt. 2024 10:30 Uhr", {}, "2024-03-01|2024-10-15 10:30"),
        ("1er août 2024|3 juil. 2024|15 de enero de 2024", {}, "2024-08-01|2024-07-03|2024-01-15"),
        ("2024Q1|Q3 2024|2023-Q4", {}, "2024-01|2024-07|2023-10"),
        ("20240301T101500Z|2024-03-02T10:00Z[UTC]", {}, "2024-03-01 10:15|2024-03-02 10:00"),
        ("05Sept2024|2024年3月1日|03/2024|2024-05", {}, "2024-09-05|2024-03-01|2024-03|2024-05"),
        ("2024-03-01T10:00:00.25|2024-03-01 12am", {}, "2024-03-01 10:00:00.25|2024-03-01"),
    ],
)
def test_dates(cells, options, expected):
    assert read(cells, **options) == times(expected)


def test_a_magnitude_is_not_mixed_with_an_unknown_one():
    with pytest.warns(UserWarning, match="'1.2 Mio' at position 0"):
        assert np.isnan(read(["1.2 Mio", *(f"{n} Tausend" for n in ROWS)])[0])


def test_the_century_is_that_of_the_fit():
    assert read("15/06/40|15/06/70|15/06/04", "20/01/35|20/01/10") == times("1935-01-20|2010-01-20")


@pytest.mark.parametrize("zone", ["UTC+02:00", "+0200", "GMT+2", "CEST"])
def test_an_offset_has_its_usual_sign(zone):
    in_utc = pd.date_range("2024-06-01", periods=3, tz="UTC")
    assert read(in_utc, f"2024-06-01 10:00 {zone}") == times("2024-06-01 08:00")


def test_times_are_on_the_local_clock_and_a_mix_is_refused():
    clock = pd.date_range("2024-01-05 19:00", periods=30, freq="7D")
    local = clock.tz_localize("America/Los_Angeles")
    for same in (local, local.astype(str), local.astype(object)):
        assert read(same) == read(same, local) == read(local, same) == list(clock)
    assert read(local, local.tz_convert("Asia/Tokyo")) == list(clock)
    encoder = TableEncoder().fit(pl.from_pandas(column(local)))
    assert_array_equal(
        encoder.transform(column(local)), TableEncoder().fit_transform(column(clock))
    )
    for cells, later in [
        (local, clock),
        (clock, local),
        ([*local.astype(str), "2024-01-05"], None),
    ]:
        with pytest.raises(ValueError, match="Give all times a time zone or none"):
            read(cells, later)


def test_a_code_is_known_after_a_file_reader_made_it_a_number():
    assert read("01|02|2A|1.10|02", [2, 1.1, 7, np.nan]) == ["02", "1.10", "7", ""]
    assert read([1, 2, 2], "02|2A", kinds={"c": "category"}) == ["2", "2a"]
    with pytest.raises(ValueError, match="could be the level '02' or '2'"):
        read("2|02|2A|2", [2])


@pytest.mark.parametrize("levels", [["AA", "Aa", "aa"], ["DE", "NA", None]])
def test_the_levels_of_a_categorical_are_taken_as_they_are(levels):
    table = column(pd.Categorical(levels * 2))
    for typed in (
        table,
        pl.from_pandas(table),
        pa.table(table).to_pandas(types_mapper=pd.ArrowDtype),
    ):
        features = TableEncoder().fit(typed).transform(column(levels))
        assert_array_equal(features @ features.T, np.eye(3))


HEADER, BODY = SHOPS.to_csv(index=False).split("\n", 1)
SUMS = f"{SHOPS.kg.sum()},{SHOPS.eur.sum():.2f}"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"Sales 2024,,\n{HEADER}\n{BODY}", "title row"),
        (f"Sales 2024\n{HEADER}\n{BODY}", "title row"),
        (f"sep=;\n{SHOPS.to_csv(index=False, sep=';')}", "sep=;"),
        (SHOPS.to_csv(index=False, sep=";", decimal=","), "separator"),
        (f"{HEADER}\n,kg,EUR\n{BODY}", "position 0 .* units row"),
        (f"{HEADER}\n{BODY}{HEADER}\n{BODY}", "position 36 .* header"),
        (f"{HEADER}\n{BODY}Total,{SUMS}\n", "position 36 .* totals row"),
        (f"{HEADER}\nTOTAL,,99999\n{BODY}", "position 0 .* totals row"),
        (f"{HEADER}\n{BODY},{SUMS}\n", "totals row"),
    ],
    ids=range(9),
)
def test_a_row_that_is_no_data_is_named(text, cause):
    with pytest.raises(ValueError, match=cause):
        TableEncoder().fit(pd.read_csv(io.StringIO(text)))


def test_a_shop_called_total_is_data():
    assert TableEncoder().fit(SHOPS.assign(shop=["Total", *SHOPS.shop[1:]])).n_features_in_ == 3


def test_columns_are_matched_by_name():
    expected = (model := MetricRegressor(**QUICK).fit(SHOPS, ROWS)).predict(SHOPS)
    records = SHOPS.to_dict("records")
    for same in (SHOPS.iloc[:, ::-1].assign(more=1), SHOPS.rename(columns=" {}".format), records):
        assert_array_equal(model.predict(same), expected)
    assert_array_equal(MetricRegressor(**QUICK).fit(records, ROWS).predict(SHOPS), expected)
    assert model.predict([{"kg": 3}]) == model.predict([{"kg": 3, "shop": None, "eur": None}])
    for wrong in (SHOPS.rename(columns={"kg": "lb"}), [{"shop": "a", "lb": 1, "eur": 2}]):
        with pytest.raises(ValueError, match=r"lacks the columns \['kg'\].*'lb'"):
            model.predict(wrong)
    numbered = SHOPS.set_axis([7, 0, 1], axis=1)
    encoder = TableEncoder(kinds={7: "category"}).fit(numbered)
    assert_array_equal(encoder.transform(numbered[[1, 7, 0]]), encoder.transform(SHOPS.to_numpy()))


def test_a_target_held_as_text_is_read_like_a_column():
    written = [f"{x:.2f} €".replace(".", ",") for x in AMOUNTS]
    model, clean = (MetricRegressor(**QUICK).fit(SHOPS, y) for y in (written, AMOUNTS))
    assert model.score(SHOPS, written) == clean.score(SHOPS, AMOUNTS)
    with pytest.raises(ValueError, match=r"'y'.*'ask' at position 0"):
        model.fit(SHOPS, ["ask", *written[1:]])


def test_types_of_arrow_and_polars():
    expected, days = TableEncoder().fit_transform(column(DAYS.normalize())), DAYS.date
    for kind in (pa.date32(), pa.date64()):
        table = column(pd.array(days, dtype=pd.ArrowDtype(kind)))
        assert_array_equal(TableEncoder().fit_transform(table), expected)
    wide = pl.DataFrame({"c": pl.Series([1, None, 2**100], dtype=pl.Int128)})
    assert_array_equal(TableFormat.learn(wide).read(wide)["c"], [1, np.nan, 2.0**100])
    with pytest.raises(ValueError, match="Column 'point' holds dicts, structs"):
        TableEncoder().fit(wide.with_columns(point=pl.struct("c")))


def test_a_parameter_of_the_default_encoder_can_be_set():
    model = MetricClassifier(**QUICK).set_params(encoder__n_bins=3)
    assert model.fit(SHOPS, ROWS % 2).encoder_.n_bins_ == 3


def test_too_many_columns_are_refused_before_any_is_read(monkeypatch):
    monkeypatch.delattr(TableEncoder, "fit")
    with pytest.raises(ValueError, match="17,000 columns"):
        MetricClassifier().fit(np.zeros((50, 17_000)), np.arange(50) % 2)


def outcome(encoder, table):
    with warnings.catch_warnings(action="ignore"):
        try:
            return encoder.transform(table)
        except ValueError:
            return None


def fitted(cells):
    with warnings.catch_warnings(action="ignore"):
        return TableEncoder().fit(column(cells))


ENCODERS = [
    fitted(cells)
    for cells in (
        AMOUNTS,
        DAYS,
        *(WRITTEN[name] for name in WRITTEN.columns.drop(["weight", "note", "order_id"])),
    )
]
CELLS = st.one_of(
    st.from_regex(r"\$?[1-9][0-9]?([.,][0-9]{1,3}){0,2}( €| kms| kg|k)?", fullmatch=True),
    st.from_regex(r"[012][1-9][/-][01][12][/-](20)?[27]4( 1[0-9]:30(\+02:00)?)?", fullmatch=True),
    st.sampled_from(
        [None, 1, 1.0, True, 2, 1.234, dt.date(2022, 3, 4), *WRITTEN[:4].to_numpy().flat]
    ),
)


@settings(max_examples=15)
@given(
    st.lists(CELLS, min_size=2, max_size=6),
    st.sets(st.sampled_from(ENCODERS), min_size=3, max_size=3),
)
def test_a_row_does_not_depend_on_its_batch(cells, encoders):
    table = column(pd.Series(cells, dtype=object))
    for encoder in encoders:
        alone = [outcome(encoder, table[row : row + 1]) for row in range(len(table))]
        is_read = [features is not None for features in alone]
        assert (outcome(encoder, table) is not None) == all(is_read)
        if any(is_read):
            expected = np.vstack([features for features in alone if features is not None])
            assert_array_equal(outcome(encoder, table[is_read]), expected)


@settings(max_examples=8)
@given(st.integers(1940, 1990), st.integers(1970, 2200), st.sampled_from(["%d/%m/%y", "%d-%b-%y"]))
def test_a_date_does_not_depend_on_today(first_year, this_year, pattern):
    days = pd.date_range(f"{first_year}-06-15", periods=12, freq="1500D")
    with pytest.MonkeyPatch.context() as patch:
        # dateutil and pandas place two-digit years around the year at which they were imported.
        for parser in (dateutil.parser.DEFAULTPARSER, pd._libs.tslibs.parsing.DEFAULTPARSER):
            patch.setattr(parser.info, "_year", this_year)
            patch.setattr(parser.info, "_century", this_year // 100 * 100)
        assert read(days.strftime(pattern)) == list(days)


@pytest.mark.filterwarnings("ignore:Column 'distance' holds")
@pytest.mark.parametrize("name", ["TableEncoder", "MetricClassifier", "MetricRegressor"])
def test_a_released_model_reads_text_as_it_was_trained(tmp_path, name):
    path = Path(__file__).parents[1] / "fixtures" / "written_table_0_2" / f"{name}.mlearn"
    expected = np.load(path.with_suffix(".npy"))
    save(model := load(path), tmp_path / "again")
    for loaded in (model, load(tmp_path / "again")):
        assert_allclose(output_of(loaded, WRITTEN), expected, rtol=1e-4, atol=1e-5)
    retyped = WRITTEN[1:2].assign(code=2).iloc[:, ::-1]
    assert_allclose(output_of(model, retyped), expected[1:2], rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Column 'distance' holds")
def test_a_saved_encoder_keeps_its_formats(tmp_path):
    save(encoder := TableEncoder(decimal=".").fit(WRITTEN), tmp_path / "encoder")
    assert load(tmp_path / "encoder").format_ == encoder.format_
