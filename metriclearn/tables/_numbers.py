"""Numbers held as text, with group marks, signs, currencies and units."""

import re
from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from metriclearn._typing import Array
from metriclearn.tables._cells import clean, draw_cells

LONGEST_NUMBER = 60
CURRENCY = re.compile(
    r"[a-z]{0,3}[$¢-¥֏฿₠-⃀]|usd|euro?|gbp|chf|s?fr|jpy|cny|rmb|inr|r[smp]?|kr|[sn][eo]k|dkk|pln"
    r"|zł|czk|kč|huf|brl|[acnhs][uazkg]d|mxn|ars?|clp|cop|zar|rub|try|tl|krw|idr|php|aed|ngn|円|元"
)
AMOUNT = re.compile(
    r"(?:[<>≤≥~≈]=? ?)?"  # a bound or an estimate counts as its number
    r"(?P<sign>[-+]?) ?(?P<before>[a-z]{0,3}[$¢-¥֏฿₠-⃀]|%|[^\W\d_]{1,3}\.?)?? ?(?P<minus>-?) ?"
    r"(?P<digits>(?:\d+(?:[.,]\d+|[ ']\d{3}(?!\d))*(?:[.,](?!\w))?|[.,]\d+)(?:e[-+]?\d+)?|inf\b)"
    r" ?(?P<after>(?:[^\W\d_]|[$¢-¥֏฿₠-⃀%‰°'\"/+])[^\d,;:@#_-]{0,15}(?:\^?[23]|100 ?km)?"
    r"|(?:/|out of) ?(?:5|10|100)(?: [a-z]+)?)?"
)
# Groups of three digits, or of two as in India.
POINT_DECIMAL = re.compile(
    r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}|0,000|\d*)(?:\.\d*)?(?:e[-+]?\d+)?|inf"
)
SWAP_MARKS = str.maketrans(".,", ",.")
MAGNITUDES = {
    word: size
    for size, words in [
        (1e3, "k thousand tsd"),
        (1e5, "l lac lakh"),
        (1e6, "m mn mio million"),
        (1e7, "cr crore"),
        (1e9, "b bn mrd billion"),
    ]
    for word in words.split()
}
MAGNITUDE = re.compile(rf"({'|'.join(MAGNITUDES)})(?:(?<=\w\w)s)?\b")
PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
# The units that one column or one cell may mix, under the unit that they are multiples of.
SCALES: dict[str, dict[str, float]] = {
    "g": {"μg": 1e-6, "mg": 1e-3, "g": 1, "kg": 1e3, "t": 1e6, "oz": 28.349523125, "lb": 453.59237},
    "m": {
        **{"mm": 1e-3, "cm": 1e-2, "m": 1, "km": 1e3, "mi": 1609.344, "mile": 1609.344},
        **dict.fromkeys(["in", "inch", '"', "''"], 0.0254),
        **dict.fromkeys(["ft", "foot", "feet", "'"], 0.3048),
    },
    "m2": {"m2": 1, "sqm": 1, "ft2": 0.09290304, "sqft": 0.09290304, "ha": 1e4, "km2": 1e6},
    "ml": {"ml": 1, "cl": 10, "l": 1e3},
    "s": {"ms": 1e-3, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
    | {"h": 3600, "hr": 3600, "hour": 3600, "d": 86_400, "day": 86_400, "week": 604_800}
    | {"month": 2_629_746, "yr": 31_556_952, "year": 31_556_952},
    **{
        unit: {prefix + unit: size for prefix, size in PREFIXES.items()}
        for unit in ("b", "bp", "hz", "w", "wh")
    },
}
STOPWATCH = re.compile(r"(?:(\d+):(?=\d\d:))?(\d+):([0-5]\d(?:[.,]\d+)?)")
TIMEDELTA = re.compile(r"-?\d+ days?,? \+?\d+:\d\d:[\d.]+|p(?:\d+d)?t(?:\d+[hms])+")
PART = re.compile(r"(\d+(?:\.\d\d?)?) ?([a-z]+|''?|\"),? ?")
COMPOUND = re.compile(f"(?:{PART.pattern}){{2,4}}")


class Amount(NamedTuple):
    """A cell's value under each decimal mark, or NaN where that mark cannot read it."""

    by_point: float = np.nan
    by_comma: float = np.nan
    unit: str = ""
    n_marks: int = 0
    is_scaled: bool = False
    # A prefix that is no known currency, as in "A12", is more often part of a code.
    may_be_code: bool = False


@lru_cache
def _unit_name(written: str) -> str:
    """Write a unit without spacing, a plural ending, or the plus of "5,000+"."""
    return re.sub(r"[ .+^]|(?:(?<=[xh])es|(?<=[a-z]{2})s+)\.?$", "", written)


def _sum_of_parts(text: str) -> tuple[float, str] | None:
    """Read a cell that has several numbers, such as 45:30, 2h 50m or 5'11", with its unit."""
    if watch := STOPWATCH.fullmatch(text):
        hours, minutes, seconds = (float(part.replace(",", ".")) for part in watch.groups("0"))
        return 3600 * hours + 60 * minutes + seconds, "s"
    if TIMEDELTA.fullmatch(text):
        written = text.upper() if text.startswith("p") else text
        return pd.to_timedelta(written, errors="coerce").total_seconds(), "s"
    if COMPOUND.fullmatch(text):
        parts = [(float(number), _unit_name(unit)) for number, unit in PART.findall(text)]
        for base, scale in SCALES.items():
            if all(unit in scale for _, unit in parts):
                return sum(number * scale[unit] for number, unit in parts), base
    return None


def has_stopwatch_times(cells: list[str]) -> bool:
    """Tell whether any cell, such as 45:30 or 01:46.70, is a duration and no time of day."""
    watches = filter(None, (STOPWATCH.fullmatch(clean(cell)) for cell in cells))
    return any(int(w[1] or w[2]) > 24 or not (w[1] or w[3].isdigit()) for w in watches)


def _amount(text: str, has_magnitudes: bool) -> Amount:
    if len(text) > LONGEST_NUMBER:
        return Amount()
    if total := _sum_of_parts(text):
        return Amount(total[0], *total)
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
    factors = {unit: 1.0, "": 1.0}
    for scale in SCALES.values():
        if unit in scale:
            factors |= {other: size / scale[unit] for other, size in scale.items()}
    return np.array([factors.get(other, np.nan) for other in units])


def _factors(amounts: Any, unit: str) -> Array:
    """Return the conversions, but none for a bare 2M where the unit may be a magnitude too."""
    may_be_magnitude = bool(unit and not CURRENCY.fullmatch(unit))
    is_unsure = amounts.is_scaled & (amounts.unit == "") & may_be_magnitude
    return np.where(is_unsure, np.nan, conversions(amounts.unit, unit))


def _has_magnitudes(cells: list[str], amounts: Any) -> bool:
    """Tell whether a closing k, M or B multiplies the number, or is a unit such as metres."""
    found = {each[1] for unit in set(amounts.unit) if (each := MAGNITUDE.match(unit))}
    stems = {stem for unit in set(amounts.unit) for stem in (unit, MAGNITUDE.sub("", unit))}
    has_currency = any(map(CURRENCY.fullmatch, stems))
    is_attached = found and any(re.fullmatch(r"\D*[\d.,]+[kKM]\b.*", cell) for cell in cells)
    return bool(has_currency or is_attached or len("".join(found - {"l"})) > 1)


def find_format(
    cells: list[str], counts: Array, name: str, asked: str
) -> tuple[str, str, bool] | None:
    """Return the decimal mark, the unit and whether k or M multiplies, if most cells are numbers.

    The mark is "" if the cells leave it open, and "?" if a point cannot be presumed either.
    """
    drawn = _amounts(draw_cells(cells, counts), False)
    if np.isnan(np.fmax(drawn.by_point, drawn.by_comma)).all():
        return None
    texts = list(map(clean, cells))
    amounts = _amounts(texts, False)
    has_magnitudes = _has_magnitudes(cells, amounts)
    if has_magnitudes and any(map(MAGNITUDE.search, set(amounts.unit))):
        amounts = _amounts(texts, True)
    is_read = ~np.isnan(np.fmax(amounts.by_point, amounts.by_comma)) & (counts > 0)
    units = Counter(amounts.unit[is_read].tolist())
    unit = max(sorted(units), key=units.__getitem__, default="")
    unit = unit or next((each for each, _ in units.most_common() if CURRENCY.fullmatch(each)), "")
    foreign = [other for other in units if other != unit and CURRENCY.fullmatch(other)]
    if CURRENCY.fullmatch(unit) and counts @ np.isin(amounts.unit, foreign) > counts.sum() / 5:
        raise ValueError(
            f"Column {name!r} mixes currencies, such as {unit!r} and {foreign[0]!r}. Convert the "
            "amounts to one, or put the currency in a column of its own."
        )
    is_read &= ~np.isnan(_factors(amounts, unit))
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
    if min(votes.values()) > max(1, len(cells) / 20):  # several people typed them
        return "?"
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
    factors = _factors(amounts, unit)
    by_point, by_comma = factors * amounts.by_point, factors * amounts.by_comma
    if decimal in (".", ","):
        return by_point if decimal == "." else by_comma
    is_unclear = np.abs(by_point) > np.abs(by_comma)
    is_unclear |= (np.abs(by_point) < np.abs(by_comma)) & (decimal == "?")
    if is_unclear.any():
        raise _unclear(name, cells[is_unclear.argmax()])
    return np.where(np.isnan(by_point), by_comma, by_point)
