"""Reading the numbers, dates and categories that a table holds as text.

pandas parses. This module settles what it would otherwise guess in silence: the decimal mark,
and whether the day or the month comes first.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from metriclearn._typing import Array

NULL_MARKERS = ["na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "?", "-"]
PLAIN_PUNCTUATION = str.maketrans("‘’“”–—−", "''\"\"---")
UNIT = r"([$€£¥%]| [a-z]+$)"
NUMBER = r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|[-+]?inf"
DAY_AND_MONTH = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)(?=$|[ t,])"
CLOCK = r"\d\d?:\d\d(?::[\d.]+)?(?: ?[ap]m)?"
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = (
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?(?:$|[ t])|\d{{4}}-\d\d$|(?:\d\d?[-/.]){{2}}\d{{4}}(?:$|[ t,])"
    rf"|(?:\d\d?[-/]\d\d?[-/]|\d\d\.\d\d\.)\d\d(?:$| )|.*\b{MONTH}\b.*(?:\d{{4}}|-\d\d$)"
)


class Texts(NamedTuple):
    """A column's distinct texts, with "" for a missing value, and each row's place among them."""

    distinct: Any
    codes: Array


def read_texts(column: Any) -> Texts:
    """Write each cell without differences of case, spacing, typography or a closing period."""
    codes, cells = pd.factorize(column.astype(str).where(column.notna().to_numpy(), ""))
    texts = pd.Series(np.asarray(cells, dtype=object), dtype=object).str.normalize("NFKC")
    texts = texts.str.casefold().str.translate(PLAIN_PUNCTUATION).str.split().str.join(" ")
    texts = texts.str.removesuffix(".").astype(object)
    # A column of whole numbers turns into floats as soon as one is missing.
    texts = texts.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)
    texts = texts.mask(texts.isin(NULL_MARKERS), "")
    merged, distinct = pd.factorize(texts)
    return Texts(pd.Series(np.asarray(distinct, dtype=object), dtype=object), merged[codes])


def units_of(texts: Any) -> Any:
    """Return each text's currency sign, percent sign or closing word, or "" if it has none."""
    return texts.str.extract(UNIT)[0].fillna("").astype(str).str.strip().astype(object)


def _parse_numbers(texts: Any) -> Array:
    is_number = texts.str.fullmatch(NUMBER).to_numpy(bool)
    numbers = np.full(len(texts), np.nan)
    numbers[is_number] = texts[is_number].str.replace(",", "").astype(float)
    return numbers


def read_numbers(texts: Any, name: str, unit: str, decimal: str) -> tuple[Array, str]:
    """Return the numbers, NaN for other texts, and the decimal mark if it is known.

    ``decimal`` decides only where both marks would read as many of the texts.
    """
    bare = texts.str.replace(unit, "", n=1, regex=False) if unit else texts
    bare = bare.str.replace(r"(?<=\d)[ '](?=\d{3}\b)|(?<![\d]) ", "", regex=True).str.strip()
    # Accounts write a negative number as (12) or 12-.
    bare = bare.str.replace(r"^\((.*)\)$|^(.*)-$", r"-\1\2", regex=True)
    by_mark = {
        ".": _parse_numbers(bare),
        ",": _parse_numbers(bare.str.translate(str.maketrans(".,", ",."))),
    }
    lead = np.isnan(by_mark[","]).sum() - np.isnan(by_mark["."]).sum()
    if mark := "." if lead > 0 else "," if lead < 0 else decimal:
        return by_mark[mark], mark
    is_unclear = ~np.isnan(by_mark["."]) & bare.str.contains(",").to_numpy(bool)
    if is_unclear.any():
        raise ValueError(
            f"In column {name!r}, the comma of {texts[is_unclear].iloc[0]!r} could mark decimals "
            "or thousands. Say which with TableEncoder(decimal=',') or TableEncoder(decimal='.')."
        )
    return by_mark["."], ""


def _is_day_first(texts: Any, name: str, day_first: bool | None) -> bool | None:
    parts = texts.str.extract(DAY_AND_MONTH).astype(float)
    day_leads = parts[0].between(13, 31) & parts[1].between(1, 12)
    month_leads = parts[1].between(13, 31) & parts[0].between(1, 12)
    if day_leads.any() and month_leads.any():
        raise ValueError(
            f"Column {name!r} has dates with the day first, such as {texts[day_leads].iloc[0]!r}, "
            f"and with the month first, such as {texts[month_leads].iloc[0]!r}. Use one order."
        )
    if day_leads.any() or month_leads.any():
        return bool(day_leads.any())
    is_unclear = parts[0].between(1, 12) & parts[1].between(1, 12) & (parts[0] != parts[1])
    if day_first is None and is_unclear.any():
        raise ValueError(
            f"In column {name!r}, the date {texts[is_unclear].iloc[0]!r} could start with the day "
            "or the month. Say which with TableEncoder(dayfirst=True) or dayfirst=False."
        )
    return day_first


def looks_like_date(texts: Any) -> Array:
    return texts.str.match(rf"{DATE}|{CLOCK}$").to_numpy(bool)


def read_dates(texts: Any, name: str, day_first: bool | None) -> tuple[Array, bool | None]:
    """Return the seconds since 1970, NaN for other texts, and the order if it is known."""
    is_date, seconds = looks_like_date(texts), np.full(len(texts), np.nan)
    dates = texts[is_date]
    day_first = _is_day_first(dates, name, day_first)
    dates = dates.str.replace(DAY_AND_MONTH, r"\2/\1/\3" if day_first else r"\1/\2/\3", regex=True)
    dates = dates.str.replace(rf"^({CLOCK})$", r"1970-01-01 \1", regex=True).str.upper()
    stamps = pd.to_datetime(dates, format="mixed", errors="coerce", utc=True)
    seconds[is_date] = seconds_since_1970(stamps)
    return seconds, day_first


def seconds_since_1970(stamps: Any) -> Array:
    in_utc = stamps.dt.tz_convert(None) if stamps.dt.tz else stamps
    return (in_utc.to_numpy("M8[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
