"""Dates and times, as seconds since 1970 on the local clock.

pandas parses each date with an explicit format. This module settles what it would otherwise guess
for each cell: the order of day, month and year, the century, and the zone.
"""

import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from metriclearn._typing import Array
from metriclearn.tables._cells import clean, draw_cells

DAY, LONGEST_DATE = 86_400, 70
ZONE_HOURS = {"z": 0.0, "utc": 0, "gmt": 0, "bst": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3}
ZONE_HOURS |= {"ist": 5.5, "jst": 9, "aest": 10, "aedt": 11, "est": -5, "edt": -4, "cst": -6}
ZONE_HOURS |= {"cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
CLOCK = re.compile(
    r"(?:^|[ t,]|(?<=\d{4}):)(?P<hour>\d\d?)"
    r"(?::(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?|(?= ?[ap]\.?m\b)|(?<=t\d\d)$)"
    rf"(?: ?(?P<half>[ap])\.?m\.?)?(?: ?(?P<zone>{'|'.join(ZONE_HOURS)})\b)?"
    r"(?: ?(?P<sign>[-+])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?)?(?= |$)"
)
FILLER = re.compile(
    r"\b(?:(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?|of|at|de|uhr)\b\.?"
    r"|(?<=\d)(?:st|nd|rd|th|er)\b|\([a-z ]+\)$"
)
# In English, German, French, Spanish, Italian, Portuguese and Dutch.
MONTH_NAMES = """january januar jänner janvier enero gennaio janeiro januari
february februar février febrero febbraio fevereiro februari
march märz mrz mars marzo março maart mrt
april avril abril aprile
may mai mayo maggio maio mei
june juni juin junio giugno junho
july juli juillet julio luglio julho
august août agosto augustus
september septembre septiembre settembre setembro
october oktober octobre octubre ottobre outubro
november novembre noviembre novembro
december dezember décembre diciembre dicembre dezembro"""
MONTHS = {
    name[:length]: line[:3]
    for line in MONTH_NAMES.splitlines()
    for name in line.split()
    for length in (3, 4, 5, len(name))
}
WORD = re.compile(r"[^\W\d_年月日]+")
# Spellings that are first turned into usual ones: quarters, compact times and a zone's name.
REWRITES: list[tuple[re.Pattern, Any]] = [
    (re.compile(r"^q([1-4])[-/ ]?(\d{4})$"), r"\2q\1"),
    (
        re.compile(r"^(\d{4})[-/ ]?q([1-4])$"),
        lambda q: f"{q[1]}-{3 * int(q[2]) - 2:02}",
    ),
    (re.compile(r"^(\d{4})(\d\d)(\d\d)t(\d\d)(\d\d)(\d\d)"), r"\1-\2-\3t\4:\5:\6"),
    (re.compile(r"\[[\w/]+\]$"), ""),
]
VERSION = re.compile(r"\d\.\d+\.\d\d?|1[0-2]\.\d\.\d\d?")
# These leave out what is more likely a number, or a day with no year.
SHAPE = re.compile(
    r"\d{4}[-/.年] ?\d\d?[-/.月] ?\d\d?日?|(?:\d\d?[-/.] ?){2}\d{4}|\d{4}[-/]\d\d|\d\d?[-/]\d{4}"
    r"|(?:\d\d?[-/]\d\d?[-/]|\d\d?\.\d\d?\.)\d\d|M ?[-/'] ?\d\d"
    r"|\W*(?:\d\d?\W*M\W*\d\d(?:\d\d)?|M\W*(?:\d\d?\W+(?:\d\d)?)?\d{4}|M\W*\d\d?\W+\d\d"
    r"|\d{4}\W*M(?:\W*\d\d?)?)"
)
FORMATS = {
    "": [
        *("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y"),
        *("%Y %m", "%m %Y", "%b %Y", "%Y %b", "%b %y"),
    ],
    "dmy": ["%d %m %Y", "%d %m %y"],
    "mdy": ["%m %d %Y", "%m %d %y"],
    "ymd": ["%y %m %d"],
}
ORDERS = ("dmy", "mdy", "ymd")


class Parts(NamedTuple):
    """A cell's day, as fields between spaces, and its clock and its offset from UTC in seconds."""

    day: str = ""
    clock: float = np.nan
    offset: float = np.nan
    has_hyphens: bool = False


def _split(text: str) -> Parts:
    if len(text) > LONGEST_DATE:
        return Parts()
    for pattern, replacement in REWRITES:
        text = pattern.sub(replacement, text)
    clock, offset = 0.0, np.nan
    if found := CLOCK.search(text):
        text, hour = text[: found.start()] + " " + text[found.end() :], int(found["hour"])
        hour = hour % 12 + 12 * (found["half"] == "p") if found["half"] and hour <= 12 else hour
        clock = 3600 * hour + 60 * int(found["minute"] or 0)
        clock += float((found["second"] or "0").replace(",", "."))
        if found["sign"]:
            size = 3600 * int(found["hours"]) + 60 * int(found["minutes"] or 0)
            offset = -size if found["sign"] == "-" else size
        elif found["zone"]:
            offset = 3600 * ZONE_HOURS[found["zone"]]
        is_range = found["sign"] and not (found["zone"] or found["second"] or text.strip())
        if clock > DAY or is_range:
            return Parts()
        if text.strip() in ("", "uhr"):
            return Parts("", clock, offset)
    return Parts(day, clock, offset, "-" in text) if (day := _fields(text)) else Parts()


@lru_cache(4096)  # times of one day share the work
def _fields(day: str) -> str:
    """Write a day as numbers and a month's short name between spaces, or "" if it is none."""
    day = WORD.sub(lambda word: MONTHS.get(word[0], "?"), FILLER.sub("", day)).strip(" ,.")
    is_day = "?" not in day and SHAPE.fullmatch(WORD.sub("M", day))
    return " ".join(re.findall(r"\d+|[a-z]+", day)) if is_day else ""


def _split_all(cells: list[str]) -> Any:
    return pd.DataFrame([_split(clean(cell)) for cell in cells])


def _shape(day: str) -> str:
    """Write b for a month's name, Y for a full year and n for another number."""
    return "".join("b" if f.isalpha() else "Y" if len(f) == 4 else "n" for f in day.split())


def _read_days(days: Any, order: str, first_year: int = 1969) -> Array:
    """Read the days that have one of an order's formats, and give NaN for the others."""
    places, distinct = pd.factorize(days)
    stamps = np.full(len(distinct), np.datetime64("NaT", "D"))
    shapes = np.array([_shape(day) for day in distinct])
    for pattern in FORMATS[order]:
        if (is_left := shapes == re.sub("[dmy]", "n", re.sub("[% ]", "", pattern))).any():
            read = pd.to_datetime(distinct[is_left], format=pattern, errors="coerce")
            found = read.to_numpy().astype("M8[D]")
            if "%y" in pattern:
                years = np.nan_to_num(read.year.to_numpy(float)).astype(int)
                months = found.astype("M8[M]")
                found = months - 1200 * ((years - first_year) // 100) + (found - months)
            stamps[is_left] = found
    return seconds_since_1970(stamps)[places]


def seconds_since_1970(stamps: Array) -> Array:
    return (stamps.astype("M8[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def _varies_like_days(field: Any, other: Any) -> bool:
    return bool(field.max() >= 28 and field.nunique() > 2 * other.nunique())


def _find_order(parts: Any, cells: Array, name: str, asked: list[str]) -> str:
    """Choose among the orders, for cells that are three numbers with no leading full year."""
    days = {order: _read_days(parts.day, order) for order in ORDERS}
    is_read = {order: ~np.isnan(days[order]) for order in ORDERS}
    counts = {order: is_read[order].sum() for order in ORDERS}
    most = max(counts.values())
    # Odd cells do not overrule an option. A column that is plainly written otherwise does.
    obeyed = [order for order in asked if counts[order] >= max(1, most - max(1, most / 4))]
    day_leads, month_leads = is_read["dmy"] & ~is_read["mdy"], is_read["mdy"] & ~is_read["dmy"]
    if min(day_leads.sum(), month_leads.sum()) > bool(obeyed) and counts["ymd"] < len(cells):
        raise ValueError(
            f"Column {name!r} has dates with the day first, such as {cells[day_leads][0]!r}, "
            f"and with the month first, such as {cells[month_leads][0]!r}. Use one order."
        )
    if obeyed:
        return obeyed[0]
    # One odd cell is too little to settle dozens of others.
    rivals = [order for order in ORDERS if counts[order] >= most - (most > 20)]
    if "ymd" in rivals and len(rivals) > 1:
        first, _, last = (
            field for _, field in parts.day.str.split(expand=True).astype(int).items()
        )
        is_usual = not parts.has_hyphens.any() and first.nunique() >= last.nunique()
        if _varies_like_days(first, last) or (is_usual and last.max() > 1):
            rivals.remove("ymd")
    is_unclear = np.abs(days[rivals[0]] - np.array([days[each] for each in rivals])) > 0
    if is_unclear.any():
        raise _unclear(name, cells[is_unclear.any(axis=0)][0], "ymd" in rivals)
    return rivals[0] if len(rivals) == 1 else ""


def _unclear(name: str, cell: str, may_be_year: bool) -> ValueError:
    return ValueError(
        f"In column {name!r}, the date {cell!r} could start with the day or the month"
        f"{', or with the year' * may_be_year}. Fit with TableEncoder(dayfirst=True) or "
        f"dayfirst=False{' or yearfirst=True' * may_be_year} to say which."
    )


def _find_century(parts: Any, order: str, name: str) -> int:
    """Return the first of the hundred years in which two-digit years fall, by the data alone."""
    early, late = (_days(parts, order, first_year) for first_year in (1900, 2000))
    is_short = early < late
    if not is_short.any() or (early == late).sum() > is_short.sum():
        return century_around(early[early == late])
    years = np.unique(_years(early[is_short]) % 100)
    gaps = np.diff(years, append=years[0] + 100)
    is_month = parts.day.str.fullmatch(r"[a-z]+ \d\d").any()
    may_be_days = is_month and years[0] >= 1 and 28 <= years[-1] <= 31 and len(years) > 12
    if gaps.max() < 3 or may_be_days:
        cause = "could be years or days" if may_be_days else "leave the century open"
        raise ValueError(
            f"In column {name!r}, the two-digit years {cause}. Write the years in full, or "
            "convert the column with pandas.to_datetime."
        )
    # The years run from one end of their widest gap to the other, and lie around 1935 to 2034.
    middle = years[gaps.argmax()] - (100 - gaps.max()) // 2
    return int(1935 + (middle - 35) % 100 - 50)


def _years(seconds: Array) -> Array:
    return 1970 + seconds.astype("M8[s]").astype("M8[Y]").astype(int)


def century_around(seconds: Array) -> int:
    years = _years(seconds[np.isfinite(seconds)])
    return int(years.min() + years.max()) // 2 - 50 if len(years) else 1950


def _days(parts: Any, order: str, first_year: int) -> Array:
    readings = [_read_days(parts.day, each, first_year) for each in {"", order or "dmy"}]
    return np.fmax.reduce(readings)


def find_format(
    cells: list[str], counts: Array, name: str, asked: list[str]
) -> tuple[str, int] | None:
    """Return the order and the first year of the century, if most cells are dates or times.

    The order is "clock" for times with no date, and "" if the cells leave it open.
    """
    if all(np.isnan(_split(text).clock) for text in draw_cells(cells, counts)):
        return None
    parts = _split_all(cells)
    if counts @ (parts.clock.notna() & (parts.day == "")) > counts.sum() / 2:
        return "clock", 1950
    # 1.4.10 is a date only beside one like 15.4.24, which versions seldom look like.
    if all(VERSION.fullmatch(cell) for cell, day in zip(cells, parts.day, strict=True) if day):
        return None
    is_ordered = np.any([~np.isnan(_read_days(parts.day, order)) for order in ORDERS], axis=0)
    if counts @ (is_ordered | ~np.isnan(_read_days(parts.day, ""))) <= counts.sum() / 2:
        return None
    order = next((order for order in asked if order in ORDERS), "")
    if is_ordered.any():
        shown = np.array(cells, dtype=object)[is_ordered]
        order = _find_order(parts[is_ordered], shown, name, asked)
    return order, _find_century(parts, order, name)


def parse(cells: list[str], name: str, order: str, first_year: int) -> tuple[Array, Array]:
    """Return each cell's clock time in the given format and its offset from UTC, or NaN."""
    parts = _split_all(cells)
    if order == "clock":
        days = np.where(parts.day == "", 0, np.nan)
    elif order:
        days = _days(parts, order, first_year)
    else:
        readings = np.array([_read_days(parts.day, each, first_year) for each in ("", *ORDERS)])
        readings[-1, ~parts.has_hyphens] = np.nan
        days = np.fmax.reduce(readings)
        if (is_unclear := days > np.fmin.reduce(readings)).any():
            first = is_unclear.argmax()
            raise _unclear(name, cells[first], not np.isnan(readings[-1, first]))
    return days + parts.clock.to_numpy(), parts.offset.to_numpy()


def native_times(column: Any) -> tuple[Array, Array]:
    """Return the clock times of a column of a date type, and their offsets from UTC."""
    clock = seconds_since_1970(column.dt.tz_localize(None).to_numpy())
    if column.dt.tz is None:
        return clock, np.full(len(clock), np.nan)
    return clock, np.round(clock - seconds_since_1970(column.dt.tz_convert(None).to_numpy()))


def find_zone(column: Any, offsets: Array) -> tuple[str, list[float]]:
    """Return the zone that times are converted to, and the offsets that count as local already."""
    tz = getattr(column.dtype, "tz", None)
    if zone := getattr(tz, "key", None) or getattr(tz, "zone", None):
        return zone, []
    found, counts = np.unique(offsets[~np.isnan(offsets)], return_counts=True)
    if not len(found):
        return "", []
    minutes = int(found[counts.argmax()]) // 60
    hours, rest = divmod(abs(minutes), 60)
    return f"{'-' if minutes < 0 else '+'}{hours:02}:{rest:02}", found.tolist()


def in_zone(clock: Array, offsets: Array, zone: str, local_offsets: list[float]) -> Array:
    """Convert the times that have an offset, unless it is a local one."""
    is_foreign = ~np.isnan(clock + offsets) & ~np.isin(offsets, local_offsets)
    if not is_foreign.any():
        return clock
    in_utc = (clock - offsets)[is_foreign]
    stamps = pd.Series(in_utc.astype("M8[s]")).dt.tz_localize("UTC").dt.tz_convert(zone)
    clock = clock.copy()
    clock[is_foreign] = in_utc + native_times(stamps)[1]
    return clock
