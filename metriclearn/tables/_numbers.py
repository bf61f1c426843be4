"""Numbers held as text, with group marks, signs, currencies and units."""

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from metriclearn._typing import Array
from metriclearn.tables._cells import clean

LONGEST_NUMBER = 60
CURRENCY = re.compile(
    r"[a-z]{0,3}[$¢-¥֏฿₠-⃀]|usd|euro?|gbp|chf|s?fr|jpy|cny|rmb|inr|r[smp]?|kr|[sn][eo]k|dkk|pln"
    r"|zł|czk|kč|huf|brl|[acnhs][uazkg]d|mxn|ars?|clp|cop|zar|rub|try|tl|krw|idr|php|aed|ngn|円|元"
)
AMOUNT = re.compile(
    r"(?P<sign>[-+]?) ?(?P<before>[a-z]{0,3}[$¢-¥֏฿₠-⃀]|%|[^\W\d_]{1,3}\.?)?? ?(?P<minus>-?) ?"
    r"(?P<digits>(?:\d+(?:[.,]\d+|[ ']\d{3}(?!\d))*(?:[.,](?!\w))?|[.,]\d+)(?:e[-+]?\d+)?|inf\b)"
    r" ?(?P<after>(?:[^\W\d_]|[$¢-¥֏฿₠-⃀%‰°'\"/+])[^\d,;:@#_-]{0,15}(?:[23]|100 ?km)?)?"
)
# Groups of three digits, or of two as in India.
POINT_DECIMAL = re.compile(
    r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}|0,000|\d*)(?:\.\d*)?(?:e[-+]?\d+)?|inf"
)
SWAP_MARKS = str.maketrans(".,", ",.")
MAGNITUDES = {"k": 1e3, "thousand": 1e3, "lakh": 1e5, "crore": 1e7, "cr": 1e7, "b": 1e9}
MAGNITUDES |= {"m": 1e6, "mn": 1e6, "mio": 1e6, "million": 1e6, "bn": 1e9, "billion": 1e9}
MAGNITUDE = re.compile(rf"({'|'.join(MAGNITUDES)})(?:(?<=\w\w)s)?\b")
# The units that one column may mix.
SCALES: list[dict[str, float]] = [
    {"mg": 1e-3, "g": 1, "kg": 1e3, "oz": 28.349523125, "lb": 453.59237},
    {"mm": 1e-3, "cm": 1e-2, "m": 1, "km": 1e3},
    {"ml": 1, "cl": 10, "l": 1e3},
    {"kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12},
    {"ms": 1e-3, "s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60}
    | {"h": 3600, "hr": 3600, "hour": 3600, "day": 86_400, "week": 604_800},
    {"month": 1, "yr": 12, "year": 12},
]
STOPWATCH = re.compile(r"(?:(\d+):(?=\d\d:))?(\d+):([0-5]\d(?:[.,]\d+)?)")
DURATION = re.compile(
    r"-?\d+ days?,? \+?\d+:\d\d:[\d.]+|(?:\d+ ?(?:d|day|h|hr|hour|m|min|s|sec)s? ?){2,4}"
)


class Amount(NamedTuple):
    """A cell's value under each decimal mark, or NaN where that mark cannot read it."""

    by_point: float = np.nan
    by_comma: float = np.nan
    unit: str = ""
    n_marks: int = 0
    is_scaled: bool = False
    # A prefix that is no known currency, as in "A12", is more often part of a code.
    may_be_code: bool = False


def _unit_name(written: str) -> str:
    """Write a unit without spacing, a plural ending, or the plus of "5,000+"."""
    return re.sub(r"[ .+]|(?<=[a-z]{2})s+\.?$", "", written)


def _seconds(text: str) -> float:
    if watch := STOPWATCH.fullmatch(text):
        return 3600 * int(watch[1] or 0) + 60 * int(watch[2]) + float(watch[3].replace(",", "."))
    if DURATION.fullmatch(text):
        spelled = re.sub(r"([dhms])[a-z]+", r"\1", text).replace("d", " days")
        return pd.to_timedelta(spelled, errors="coerce").total_seconds()
    return np.nan


def has_stopwatch_times(cells: list[str]) -> bool:
    """Tell whether any cell, such as 45:30 or 01:46.70, is a duration and no time of day."""
    watches = filter(None, (STOPWATCH.fullmatch(clean(cell)) for cell in cells))
    return any(int(w[1] or w[2]) > 24 or not (w[1] or w[3].isdigit()) for w in watches)


def _amount(text: str, has_magnitudes: bool) -> Amount:
    if len(text) > LONGEST_NUMBER:
        return Amount()
    if not np.isnan(seconds := _seconds(text)):
        return Amount(seconds, seconds, "s")
    text = re.sub(r"(?<=\d)[.,/]-+(?= |$)", "", text)  # a whole price, as in 25.-
    # Accounts write a negative number as (12) or 12-.
    text = re.sub(r"^([^\d(]*)\(([^()]*\d[^()]*)\)(\D*)$|^(.*\d ?\W?)-$", r"-\1\2\3\4", text)
    if not (found := AMOUNT.fullmatch(text)):
        return Amount()
    before, after = _unit_name(found["before"] or ""), found["after"] or ""
    factor = -1.0 if "-" in found["sign"] + found["minus"] else 1.0
    if magnitude := has_magnitudes and MAGNITUDE.match(after):
        factor, after = factor * MAGNITUDES[magnitude[1]], after[magnitude.end() :]
    digits = re.sub("[ ']", "", found["digits"])
    by_point, by_comma = (
        factor * float(each.replace(",", "")) if POINT_DECIMAL.fullmatch(each) else np.nan
        for each in (digits, digits.translate(SWAP_MARKS))
    )
    may_be_code = before not in ("", "%") and not CURRENCY.fullmatch(before)
    n_marks = digits.count(".") + digits.count(",")
    unit = before + _unit_name(after)
    return Amount(by_point, by_comma, unit, n_marks, bool(magnitude), may_be_code)


def _amounts(texts: list[str], has_magnitudes: bool) -> Any:
    """Return an array for each field."""
    amounts = [_amount(text, has_magnitudes) for text in texts]
    return Amount._make(map(np.array, zip(*amounts, strict=True)))


def conversions(units: Any, unit: str) -> Array:
    """Return the factor that takes each of the units to the column's, or NaN if there is none."""
    unit = _unit_name(unit)
    scale = next((scale for scale in SCALES if unit in scale), {unit: 1})
    factors = {other: size / scale[unit] for other, size in scale.items()} | {"": 1}
    return np.array([factors.get(other, np.nan) for other in units])


def _has_magnitudes(cells: list[str], amounts: Any) -> bool:
    """Tell whether a closing k, M or B multiplies the number, or is a unit such as metres."""
    found = {each[1] for unit in set(amounts.unit) if (each := MAGNITUDE.match(unit))}
    has_currency = any(CURRENCY.fullmatch(MAGNITUDE.sub("", unit)) for unit in set(amounts.unit))
    is_attached = found and any(re.search(r"\d[kKM]\b", cell) for cell in cells)
    return bool(has_currency or is_attached or len("".join(found)) > 1)


def find_format(
    cells: list[str], counts: Array, name: str, asked: str
) -> tuple[str, str, bool] | None:
    """Return the decimal mark, the unit and whether k or M multiplies, if most cells are numbers.

    The mark is "" if the cells leave it open, and "?" if a point cannot be presumed either.
    """
    texts = list(map(clean, cells))
    amounts = _amounts(texts, False)
    if has_magnitudes := _has_magnitudes(cells, amounts):
        amounts = _amounts(texts, True)
    is_read = ~np.isnan(np.fmax(amounts.by_point, amounts.by_comma)) & (counts > 0)
    units = Counter(amounts.unit[is_read].tolist())
    unit = max(sorted(units), key=units.__getitem__, default="")
    unit = unit or next((each for each, _ in units.most_common() if CURRENCY.fullmatch(each)), "")
    is_read &= ~np.isnan(conversions(amounts.unit, unit))
    if counts @ is_read <= counts.sum() / 2:
        return None
    amounts = amounts._make(field[is_read] for field in amounts)
    if amounts.may_be_code.any() and not amounts.n_marks.any():
        return None
    shown = np.array(cells, dtype=object)[is_read]
    return _find_mark(amounts, shown, unit, name, asked), unit, has_magnitudes


def _find_mark(amounts: Any, cells: Array, unit: str, name: str, asked: str) -> str:
    by_point, by_comma = np.abs(amounts.by_point), np.abs(amounts.by_comma)
    votes = {".": np.isnan(by_comma).sum(), ",": np.isnan(by_point).sum()}
    if asked:
        # Odd cells do not overrule the option. A column that is plainly written otherwise does.
        other = asked.translate(SWAP_MARKS)
        return other if votes[other] > max(1, len(cells) / 4) and not votes[asked] else asked
    has_comma, has_point = by_point > by_comma, by_point < by_comma
    is_unclear, lead = has_comma | has_point, votes["."] - votes[","]
    # One 12,5 is too little to settle hundreds like 5,250, but one 1,234.56 is enough.
    is_firm = (amounts.n_marks > 1).any() or 20 * abs(lead) >= is_unclear.sum()
    if lead and is_firm:
        return "." if lead > 0 else ","
    if not is_unclear.any():
        return "?" if unit else ""
    # Counts have no decimals. Nor have prices three, unless they are as small as those of fuel.
    is_price = CURRENCY.fullmatch(unit) and np.fmin(by_point, by_comma).max() >= 10
    is_whole = is_price or any(cell.endswith("+") for cell in cells)
    if is_whole and not lead and not amounts.is_scaled[is_unclear].any():
        if not has_point.any():
            return "."
        if not has_comma.any() and unit not in ("$", "£"):
            return ","
    if not unit and not has_comma.any() and (lead > 0 or is_unclear.all()):
        return "."
    raise _unclear(name, cells[is_unclear][0])


def _unclear(name: str, cell: str) -> ValueError:
    return ValueError(
        f"In column {name!r}, the mark in {cell!r} could stand before decimals or thousands. Fit "
        "with TableEncoder(decimal=',') or TableEncoder(decimal='.') to say which marks decimals."
    )


def parse(cells: list[str], name: str, decimal: str, unit: str, has_magnitudes: bool) -> Array:
    """Return each cell's number in the given format, or NaN."""
    amounts = _amounts(list(map(clean, cells)), has_magnitudes)
    factors = conversions(amounts.unit, unit)
    by_point, by_comma = factors * amounts.by_point, factors * amounts.by_comma
    if decimal in (".", ","):
        return by_point if decimal == "." else by_comma
    is_unclear = np.abs(by_point) > np.abs(by_comma)
    is_unclear |= (np.abs(by_point) < np.abs(by_comma)) & (decimal == "?")
    if is_unclear.any():
        raise _unclear(name, cells[is_unclear.argmax()])
    return np.where(np.isnan(by_point), by_comma, by_point)
