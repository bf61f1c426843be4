"""TableEncoder, on tables as people save and type them."""

import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from metriclearn import LMNN, RCA, TableEncoder
from tests.support import blobs, seeds

ROWS = np.arange(24)
TABLE = pd.DataFrame(
    {
        "price": np.where(ROWS == 5, np.nan, 25.25 * ROWS**2 - 100),
        "town": np.array(["São Paulo", "Oslo", "St John's", None])[ROWS % 4],
        "member": ROWS % 3 == 0,
        "day": pd.Timestamp("2023-01-02") + pd.to_timedelta(19 * ROWS, "D"),
    }
)


def encode(table, **options):
    return TableEncoder(**options).fit_transform(table)


def written(name, spell, missing=None):
    cells = [missing if pd.isna(cell) else spell(cell) for cell in TABLE[name]]
    return TABLE.assign(**{name: pd.Series(cells, dtype=object)})


def swap_marks(text):
    return text.translate(str.maketrans(".,", ",."))


SPELLINGS = {
    "csv": pd.read_csv(io.StringIO(TABLE.to_csv(index=False))),
    "all text": pd.read_csv(io.StringIO(TABLE.to_csv(index=False)), dtype=str, na_filter=False),
    "nullable": TABLE.convert_dtypes(),
    "objects": TABLE.astype(object),
    "category": TABLE.astype({"town": "category"}),
    "polars": pl.read_csv(io.StringIO(TABLE.to_csv(index=False)), try_parse_dates=True).cast(
        {"price": pl.Decimal(10, 2), "town": pl.Categorical}
    ),
    "decimal": written("price", lambda x: Decimal(str(x))),
    "decimal comma": written("price", lambda x: swap_marks(f"{x:.2f}"), "N/A"),
    "grouped": written("price", lambda x: f"${x:,.2f}", "?"),
    "grouped by points": written("price", lambda x: swap_marks(f"{x:,.2f} €"), "-"),
    "grouped by spaces": written("price", lambda x: f"{x:,}".replace(",", "\xa0"), pd.NA),
    "unit": written("price", lambda x: f"{x} kg".replace("-", "−"), " "),
    "accounts": written("price", lambda x: f"({-x})" if x < 0 else str(x)),
    "trailing minus": written("price", lambda x: f"{-x}-" if x < 0 else str(x)),
    "typography": written("town", lambda x: x.replace("'", "’") + "."),
    "case and spaces": written("town", lambda x: f" {x.upper()}".replace(" ", "  "), "NULL"),
    "decomposed": written("town", lambda x: x.replace("ã", "a\u0303")),
    "yes and no": written("member", lambda x: "Yes" if x else "no"),
    "date objects": written("day", lambda x: x.date()),
    **{
        pattern: written("day", lambda x, pattern=pattern: x.strftime(pattern))
        for pattern in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", "%b %d, %Y", "%d-%b-%y", "%FT%T")
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_another_spelling_gives_the_same_features(spelling):
    encoder, other = TableEncoder().fit(TABLE), SPELLINGS[spelling]
    expected, refitted = encoder.transform(TABLE), TableEncoder().fit(other)
    assert_array_equal(refitted.transform(other), expected)
    assert_array_equal(refitted.transform(TABLE), expected)
    assert_array_equal(refitted.transform(other[2:3]), expected[2:3])
    # Units and the order of day and month must be known to the fit.
    if spelling not in ("grouped", "grouped by points", "unit") and "%m" not in spelling:
        assert_array_equal(encoder.transform(other), expected)


def test_empty_rows_and_rows_of_no_weight_are_skipped():
    padded, expected = TABLE.reindex(range(-2, 26)), encode(TABLE)
    assert_array_equal(TableEncoder().fit(padded).transform(TABLE), expected)
    longer = pd.concat([TABLE, TABLE.assign(price=1e9, town="Rome")])
    encoder = TableEncoder().fit(longer, sample_weight=np.repeat([1, 0], 24))
    assert_array_equal(encoder.transform(TABLE), expected)


def test_kinds_names_and_sources():
    table = TABLE.assign(
        customer_id=ROWS + 100,
        year=ROWS + 1990,
        note=[f"note number {row}" for row in ROWS],
        version="1.2.3",
        blank=np.nan,
        doors=np.array(["2", "3", "4", "5+"])[ROWS % 4],
        wait=pd.to_timedelta(ROWS % 5, "h"),
        clock=[f"{row}:30" for row in ROWS],
        postcode=ROWS % 3,
        secret=ROWS % 2,
    )
    encoder = TableEncoder(kinds={"postcode": "category", "secret": "ignored"}).fit(table)
    assert " ".join(encoder.kinds_.values()) == (
        "number category boolean date identifier number text constant constant category "
        "number date category ignored"
    )
    names = encoder.get_feature_names_out()
    assert len(set(names)) == len(names) == encoder.transform(table).shape[1]
    assert [name.split()[0] for name in names] == list(table.columns[encoder.source_columns_])
    assert {"price missing", "town = st john's", "day weekday sin 1", "postcode = 2"} <= set(names)


def test_levels_that_are_rare_unseen_or_past_the_limit_are_all_zero():
    levels = [f"shop{i}" for i in range(300) for _ in range(2 + (i < 50))] + ["once"]
    table = pd.DataFrame({"shop": levels})
    assert encode(table).shape[1] == 300
    asked = pd.DataFrame({"shop": ["shop7", "shop299", "once", "new", None]})
    features = TableEncoder(max_categories=50).fit(table).transform(asked)
    assert features.sum(axis=1).tolist() == [1, 0, 0, 0, 0]


def test_a_date_is_near_the_same_weekday_and_season():
    days = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=800)})
    features = TableEncoder().set_output(transform="pandas").fit_transform(days)
    weekday, season = (features.filter(like=part).to_numpy() for part in ("weekday", "of year"))
    assert_allclose(weekday[7:], weekday[:-7], atol=1e-9)
    assert_allclose(season[365:], season[:-365], atol=0.01)
    assert features.filter(like="time of day").empty


@pytest.mark.parametrize(
    ("cells", "option", "expected"),
    [
        (["1,234", "2,500", "7"], {"decimal": ","}, [1.234, 2.5, 7]),
        (["1,234", "2,500", "7"], {"decimal": "."}, [1234, 2500, 7]),
        (["01/03/2024", "02/01/2024", "03/01/2024"], {"dayfirst": True}, [60, 1, 2]),
        (["01/03/2024", "02/01/2024", "03/01/2024"], {"dayfirst": False}, [2, 31, 60]),
    ],
)
def test_an_ambiguous_column_needs_an_option(cells, option, expected):
    table = pd.DataFrame({"unclear": cells})
    with pytest.raises(ValueError, match=f"column 'unclear'.*{cells[0]}.*{next(iter(option))}="):
        encode(table)
    assert_allclose(encode(table, **option)[:, :2], encode(np.c_[expected]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"price": "about ten"}, "'price' holds numbers.*'about ten' at position 0"),
        ({"price": "12%"}, "'price' holds numbers.*'12%'"),
        ({"price": TABLE.day}, "'price' held numbers"),
        ({"day": 45000}, "'day' held dates"),
        ({"day": "2023-02-30"}, "'day' holds dates.*2023-02-30"),
        ({"day": "03/04/2023"}, "'day'.*could start with the day"),
    ],
)
def test_a_query_that_cannot_be_read_names_its_column(change, message):
    with pytest.raises(ValueError, match=message):
        TableEncoder().fit(TABLE).transform(TABLE.assign(**change))


def test_doubtful_columns_warn():
    with pytest.warns(UserWarning, match="'price' holds numbers.*'ask us' at position 5"):
        assert_array_equal(encode(written("price", str, "ask us")), encode(TABLE))
    with pytest.warns(UserWarning, match="No value of column 'town' was seen"):
        TableEncoder().fit(TABLE).transform(TABLE.assign(town=ROWS % 2))


@pytest.mark.parametrize(
    ("options", "table", "message"),
    [
        ({"kinds": {"prize": "number"}}, TABLE, "'prize'"),
        ({"kinds": {"price": "date"}}, TABLE, "to_datetime"),
        ({"n_bins": 0}, TABLE, "n_bins"),
        ({}, pd.read_csv(io.StringIO(TABLE.to_csv(sep=";"))), "check the separator"),
        ({}, TABLE.assign(day=["13/01/2023", "01/13/2023"] * 12), "'day' has dates with the day"),
        ({}, TABLE[:0], "at least one row"),
    ],
)
def test_a_refused_fit_leaves_the_encoder_as_it_was(options, table, message):
    encoder = TableEncoder().fit(TABLE)
    with pytest.raises(ValueError, match=message):
        encoder.set_params(**options).fit(table)
    assert_array_equal(encoder.transform(TABLE), encode(TABLE))


@given(st.lists(st.floats(width=32), min_size=1), st.lists(st.floats(), min_size=1), seeds)
def test_features_are_bounded_and_rise_with_the_value(fitted, asked, seed):
    encoder = TableEncoder(n_bins=1 + seed % 12).fit(np.c_[[0, 1, *fitted]])
    ramps = np.char.find(encoder.get_feature_names_out().astype(str), "ramp") > 0
    values = np.sort(asked + fitted)
    features = encoder.transform(values[:, None])
    assert np.abs(features).max() <= 8
    assert (np.diff(features[~np.isnan(values)][:, ramps], axis=0) >= 0).all()


@given(seeds, st.floats(1e-6, 1e6), st.floats(-1e3, 1e3))
def test_units_and_row_order_do_not_matter(seed, scale, shift):
    generator = np.random.default_rng(seed)
    X = generator.standard_cauchy((40, 2))
    encoder = TableEncoder().fit(generator.permutation(X + shift) * scale)
    assert_allclose(encoder.transform((X + shift) * scale), encode(X), atol=1e-6)


def test_a_huge_cell_does_not_hide_its_column():
    (X, y), (X_test, y_test) = blobs(0), blobs(1, 600)
    X[0, :2] = 1e12
    model = make_pipeline(TableEncoder(), RCA(), KNeighborsClassifier()).fit(X, y)
    assert model.score(X_test, y_test) > 0.9


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("columns", [["price"], ["town"], ["day", "member"]])
def test_a_bare_learner_names_the_encoder(library, columns):
    table = (TABLE if library is pd else SPELLINGS["polars"].cast({"day": pl.String}))[columns]
    with pytest.raises(ValueError, match=r"make_pipeline\(TableEncoder\(\), LMNN\(\)\)"):
        LMNN().fit(table, ROWS % 2)
