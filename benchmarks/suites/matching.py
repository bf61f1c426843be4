"""RecordMatcher on real tables and on made-up people, against TF-IDF and Splink."""

from typing import Any

import numpy as np
import pandas as pd

from benchmarks.data import DataSets
from benchmarks.report import megabytes, seconds, table
from benchmarks.runner import run


def _splink(blocks: str, **columns: str) -> dict[str, Any]:
    kinds = {name: kind for kind, names in columns.items() for name in names.split()}
    return {"kinds": kinds, "blocks": blocks.split(", ")}


# How Splink compares each set's columns, and its blocking rules.
TWO_TABLES = {
    "fodors_zagats": _splink(
        "name_rare, phone", words="name addr", code="phone", level="city type"
    ),
    "dblp_acm": _splink("title_rare", words="title authors", level="venue year"),
    "abt_buy": _splink("name_rare", words="name description", amount="price"),
    "amazon_google": _splink("title_rare", words="title", name="manufacturer", amount="price"),
    "walmart_amazon": _splink(
        "title_rare, modelno",
        words="title",
        code="modelno",
        name="brand",
        amount="price shipweight",
    ),
}
ONE_TABLE = {
    "cora": _splink("title_rare", words="title author venue", code="pages", level="year volume"),
    "febrl3": _splink(
        "given_name, surname, postcode, date_of_birth, soc_sec_id",
        name="given_name surname address_1 suburb",
        code="postcode date_of_birth soc_sec_id",
        level="street_number state",
    ),
}
PEOPLE = _splink(
    "first last, born first, born last, born town, last street, first street, street number",
    name="first last street town",
    code="born",
    level="number",
)
N_DRAWS, N_KNOWN = 3, 200


def _problem(tables: list[pd.DataFrame], truth: np.ndarray, seed: int = 0) -> dict[str, Any]:
    known = np.random.default_rng(seed).permutation(truth)[: min(N_KNOWN, len(truth) // 2)]
    return {"tables": tables, "known": known, "truth": truth}


def _f1_by_threshold(found: pd.DataFrame, problem: dict[str, Any]) -> pd.Series:
    """Return the F1 in percent down to each probability, with the known matches left out."""
    truth, known = (problem[key] @ [2**32, 1] for key in ("truth", "known"))
    keys = found[["left", "right"]].to_numpy() @ [2**32, 1]
    is_right = pd.Series(np.isin(keys, truth), found["probability"])[~np.isin(keys, known)]
    counts = is_right.groupby(level=0).agg(["sum", "size"])[::-1].cumsum()
    return 200 * counts["sum"] / (counts["size"] + len(truth) - len(known))


def _f1(found: pd.DataFrame, problem: dict[str, Any]) -> float:
    return float(_f1_by_threshold(found[found["probability"] > 0.5], problem).iloc[-1])


def _scores(data: DataSets, name: str, settings: dict[str, Any]) -> list[float]:
    tables, truth = data.matching(name)
    problems = [_problem(tables, truth, seed) for seed in range(N_DRAWS)]
    outcomes = run("matching.ours", *problems, repeat=False, n_rounds=2).outcomes
    ours = [
        list(map(_f1, [each[key] for each in outcomes], problems)) for key in ("first", "found")
    ]
    first, unaided = problems[0], problems[0] | {"known": truth[:0]}
    asked = run("matching.ours", unaided, repeat=False, n_rounds=2)["found"]
    tf_idf = run("matching.tf_idf", first, repeat=False)["found"]
    splink = run("matching.splink", first, repeat=False, n_matches=len(truth), **settings)["found"]
    best = [_f1_by_threshold(found, first).max() for found in (splink, tf_idf)]
    return [*np.mean(ours, axis=1), _f1(asked, unaided), _f1(splink, first), *best]


def matching(data: DataSets) -> str:
    scores = {name: _scores(data, name, settings) for name, settings in TWO_TABLES.items()}
    scores["**mean**"] = list(np.mean(list(scores.values()), axis=0))
    scores |= {f"{name}, duplicates": _scores(data, name, how) for name, how in ONE_TABLE.items()}
    header = ["Set", "Known matches", "and 100 answers", "100 answers alone", "Splink"]
    header += ["Splink, best threshold", "TF-IDF, best threshold"]
    return table(header, ([name, *(f"{f1:.1f}" for f1 in row)] for name, row in scores.items()))


def made_up_people(n_rows: int) -> dict[str, Any]:
    """Two tables that share four in five people. Names follow Zipf's law, and cells have errors."""
    generator, n_people = np.random.default_rng(0), n_rows * 6 // 5
    syllables = [a + b + c for a in "bcdfghjklmnprstvwz" for b in "aeiou" for c in ("", "n", "r")]

    def names(n_distinct: int, length: int) -> np.ndarray:
        pool = ["".join(parts) for parts in generator.choice(syllables, (n_distinct, length))]
        shares = 1 / np.arange(10, n_distinct + 10)
        return generator.choice(np.array(pool, object), n_people, p=shares / shares.sum())

    def mistype(cell: str) -> str:
        place = generator.integers(len(cell))
        return cell[:place] + generator.choice(["", *"aeinrst"]) + cell[place + 1 :]

    people = pd.DataFrame({"first": names(3000, 2), "last": names(50_000, 3)})
    people["born"] = (
        np.datetime64("1940-01-01") + generator.integers(24_000, size=n_people)
    ).astype(str)
    people["number"] = generator.integers(1, 200, n_people)
    people["street"], people["town"] = names(20_000, 2) + " road", names(2000, 3)
    order = generator.permutation(n_rows)
    right = people[-n_rows:].iloc[order].reset_index(drop=True)
    for name in ("first", "last", "street", "town"):
        is_mistyped = generator.random(n_rows) < 0.2
        right.loc[is_mistyped, name] = list(map(mistype, right.loc[is_mistyped, name]))
    is_misdated = generator.random(n_rows) < 0.1
    right["born"] = right["born"].mask(is_misdated, right["born"].str[:-1] + "1")
    has_moved, address = generator.random(n_rows) < 0.1, ["number", "street", "town"]
    for name in address:
        right[name] = right[name].mask(has_moved, np.roll(right[name], 1))
    right = right.mask(generator.random(right.shape) < 0.05)
    pairs = np.column_stack([order + n_people - n_rows, np.arange(n_rows)])
    return _problem([people[:n_rows], right], pairs[pairs[:, 0] < n_rows])


def matching_scale(data: DataSets) -> str:
    problems = {"walmart_amazon": _problem(*data.matching("walmart_amazon"))}
    problems |= {f"{n_rows:,} people": made_up_people(n_rows) for n_rows in (50_000, 500_000)}
    rows, warm_up = [], made_up_people(500)
    for name, problem in problems.items():
        settings = TWO_TABLES.get(name, PEOPLE) | {"n_matches": len(problem["truth"])}
        results = [
            run("matching.ours", problem, repeat=False, warm_up=warm_up),
            run("matching.splink", problem, repeat=False, **settings),
        ]
        cells = ([seconds(r), megabytes(r), f"{_f1(r['found'], problem):.1f}"] for r in results)
        rows.append([name, *(cell for each in cells for cell in each)])
    return table(["Tables", "Seconds", "Peak MB", "F1", "Splink: seconds", "peak MB", "F1"], rows)
