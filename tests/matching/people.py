"""Made-up people, and records of them with typing errors and gaps."""

import numpy as np
import pandas as pd

SYLLABLES = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]


def people(n_rows, seed=0):
    generator = np.random.default_rng(seed)

    def words(n_distinct, length):
        pool = ["".join(parts) for parts in generator.choice(SYLLABLES, (n_distinct, length))]
        return generator.choice(pool, n_rows)

    born = np.datetime64("1950-01-01") + generator.integers(18_000, size=n_rows)
    columns = {"first": words(60, 3), "last": words(200, 4), "town": words(25, 4)}
    return pd.DataFrame(columns | {"born": born.astype(str), "shoe": generator.choice(4, n_rows)})


def retyped(table, seed=1):
    generator, table = np.random.default_rng(seed), table.copy()
    for name in ("first", "last", "town"):
        draws = generator.random(len(table))
        table[name] = table[name].mask(draws < 0.25, table[name].str.slice_replace(2, 3, "x"))
        table[name] = table[name].mask(draws < 0.05)
    return table.assign(shoe=generator.choice(4, len(table)))


def pairs_of(matches):
    return set(zip(matches["left"], matches["right"], strict=True))


def f1(matches, truth):
    found, truth = pairs_of(matches), set(map(tuple, truth))
    return 2 * len(found & truth) / (len(found) + len(truth))


EVERYONE = people(300)
# The tables share 150 people, and each has 75 of its own.
LEFT, RIGHT = EVERYONE[:225], retyped(EVERYONE)[75:]
TRUTH = np.column_stack([np.arange(75, 225), np.arange(150)])
KNOWN = TRUTH[:30]
