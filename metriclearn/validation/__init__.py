"""Validation inside a fit: which rows belong together, how they are split, and who wins.

A *unit* is a set of rows that are not independent of each other, such as the visits of one patient
or the copies of one row. ``units`` is an array that gives each row the number of its unit. No split
parts a unit, and a standard error counts each unit once.
"""

from metriclearn.validation._comparison import (
    assured_gain as assured_gain,
    clearly_best as clearly_best,
    standard_error as standard_error,
)
from metriclearn.validation._copies import find_copies as find_copies
from metriclearn.validation._splits import (
    Split as Split,
    hold_out as hold_out,
    hold_out_members as hold_out_members,
    make_folds as make_folds,
    splits_from as splits_from,
    time_folds as time_folds,
)
from metriclearn.validation._units import (
    distinct_rows as distinct_rows,
    find_units as find_units,
    join_groups as join_groups,
    join_units as join_units,
    pair_units as pair_units,
    read_groups as read_groups,
)
