"""This module works out what follows from yes-or-no answers about pairs of rows."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order

from metriclearn._typing import Array
from metriclearn.constraints._classes import linked_groups

_MOST_NAMED = 20


def name_pairs(pairs: Array) -> str:
    """Spell pairs of row positions for an error message."""
    named = ", ".join(f"({first}, {second})" for first, second in pairs[:_MOST_NAMED])
    return named if len(pairs) <= _MOST_NAMED else f"{named} and {len(pairs) - _MOST_NAMED} more"


class Answers:
    """The closure of answers to the question "are these two rows the same?".

    Rows that a chain of "same" answers links form a group. A "different" answer holds for the whole
    groups of its two rows. Time and memory are linear in the numbers of rows and answers.

    Parameters
    ----------
    pairs : ndarray of int, of shape (m, 2)
        Row positions that have been validated. There may be none, and they may repeat.
    same : ndarray of bool, of shape (m,)
        The answers.
    n_rows : int
        The number of rows.
    n_right : int, optional
        The number of rows in a second table. The second column of any ``pairs`` then counts in that
        table, and its rows follow those of the first in ``groups``.

    Attributes
    ----------
    groups : ndarray of int, of shape (n_rows,) or (n_rows + n_right,)
        Each row's group, from 0 to ``n_groups - 1``. A row with no "same" answer is alone in one.
    n_groups : int
        The number of groups.
    apart : ndarray of int, of shape (n_apart, 2)
        Each pair of groups that are known to differ, once, with the lower number first.

    Raises
    ------
    ValueError
        If a "different" answer contradicts a chain of "same" answers. It names those pairs.

    Examples
    --------
    >>> answers = Answers(np.array([[0, 1], [1, 2], [2, 3]]), np.array([True, True, False]), 5)
    >>> answers.implied(np.array([[0, 2], [3, 0], [0, 4]])).tolist()
    [1, -1, 0]
    """

    def __init__(self, pairs: Array, same: Array, n_rows: int, n_right: int | None = None) -> None:
        self.pairs, self.same = np.asarray(pairs, np.intp).reshape(-1, 2), np.asarray(same, bool)
        self._offsets = np.array([0, 0 if n_right is None else n_rows])
        links = self.pairs[self.same] + self._offsets
        self.groups = linked_groups(links, n_rows + (n_right or 0)).astype(np.intp)
        self.n_groups = int(self.groups.max(initial=-1)) + 1
        different = self.pairs[~self.same]
        ends = self.groups_of(different)
        if len(broken := different[ends[:, 0] == ends[:, 1]]):
            chain = self.chain(*(broken[0] + self._offsets))
            reason = f"the answer 'same' for {name_pairs(chain)} links them"
            raise ValueError(
                f"The answers contradict each other: the pair {name_pairs(broken[:1])} is marked "
                f"as different, but {reason if len(chain) else 'that is one row'}. Correct or "
                "remove one of these answers."
                + (f" Also check {name_pairs(broken[1:])}." if len(broken) > 1 else "")
            )
        self.apart = np.unique(ends, axis=0)

    def groups_of(self, pairs: Array) -> Array:
        """Return the two groups of each pair of rows, with the lower number first."""
        return np.sort(self.groups[pairs + self._offsets], axis=1)

    def implied(self, pairs: Array) -> Array:
        """Return 1 for each pair that must be the same, -1 if it must differ, and 0 if it is open.

        Two open pairs with equal :meth:`groups_of` are the same question.
        """
        ends, digits = self.groups_of(pairs), np.array([self.n_groups, 1])
        return (ends[:, 0] == ends[:, 1]).astype(int) - np.isin(ends @ digits, self.apart @ digits)

    def chain(self, start: int, end: int) -> Array:
        """Return the fewest "same" pairs that link two positions of ``groups`` in one group."""
        given = self.pairs[self.same]
        links, size = given + self._offsets, len(self.groups)
        graph = sparse.csr_array((np.ones(len(links)), tuple(links.T)), shape=(size, size))
        _, next_rows = breadth_first_order(graph, end, directed=False)
        numbers = {frozenset(link): number for number, link in enumerate(links.tolist())}
        steps = []
        while start != end:
            steps.append(numbers[frozenset((start, next_rows[start]))])
            start = next_rows[start]
        return given[steps]
