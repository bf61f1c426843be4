"""The transformer that makes a table fit for a distance."""

import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_count, check_option, check_weights, unchanged_on_error
from metriclearn.base import estimator_parameters
from metriclearn.tables._coding import N_INTERVALS, CategoryCode, NumberCode, Spelling

KINDS = ("number", "date", "category", "ignored")
# By default, ramps are thinned out to keep within this many features, and this many in all rows.
MOST_RAMPS, MOST_RAMP_ENTRIES = 600, 2**26
NO_FEATURES = CategoryCode(np.empty(0, dtype=object))


@estimator_parameters
class TableEncoder(TransformerMixin, BaseEstimator):
    """Turns a table with gaps, categories and dates into numbers that suit a distance.

    A number becomes ramps between its quantiles, so neither its unit nor a heavy tail matters, and
    a weight for each ramp can stretch the ranges that count. A category becomes a 0/1 feature for
    each level. A date becomes ramps, and waves for the time of year, the weekday and the time of
    day. A missing value has a feature of its own. Constant and identifier columns get no features.
    :doc:`/tables` lists the spellings that are read.

    Parameters
    ----------
    n_bins : int, optional
        The most ramps for a column. 1 gives a single feature that follows the value's rank.
        Defaults to 10, or fewer if that would give over 600 ramps, or over 2²⁶ in all rows.
    max_categories : int, default=500
        The most levels of a column that get a feature, commonest first. Other levels, and those
        that ``fit`` did not see, are 0 in all the column's features.
    kinds : dict, optional
        Maps a column's name to "number", "date", "category" or "ignored", in place of the kind
        that would be found. The columns of an array are named "x0", "x1" and so on.
    decimal : {".", ","}, optional
        The decimal mark of numbers held as text, for columns that leave it unclear, like "1,234".
    dayfirst : bool, optional
        Whether a date starts with the day, for columns that leave it unclear, like "01/02/2024".

    Attributes
    ----------
    kinds_ : dict
        Maps each column's name to "number", "date", "category" or "boolean", or if it has no
        features to "constant", "identifier" or "ignored".
    source_columns_ : ndarray of shape (n_features_out,)
        The position in X of the column that each output feature comes from.
    n_bins_ : int
        The most ramps that a column was given.
    n_features_in_ : int
        The number of columns in the fit.
    feature_names_in_ : ndarray of str
        Their names, if X had column names.

    References
    ----------
    Gorishniy, Rubachev and Babenko (2022). On embeddings for numerical features in tabular deep
    learning. Advances in Neural Information Processing Systems 35.

    Examples
    --------
    >>> import pandas as pd
    >>> from metriclearn import TableEncoder
    >>> table = pd.DataFrame({"age": [31, None, 58], "town": ["Oslo", "oslo ", "Bergen"]})
    >>> TableEncoder().fit(table).get_feature_names_out().tolist()
    ['age ramp 1', 'age missing', 'town = bergen', 'town = oslo']
    """

    _: KW_ONLY
    n_bins: int | None = None
    max_categories: int = 500
    kinds: Mapping[str, str] | None = None
    decimal: str | None = None
    dayfirst: bool | None = None

    _stored = (
        *("n_features_in_", "feature_names_in_?", "kinds_", "source_columns_", "n_bins_"),
        *("_spellings", "_codes"),
    )

    def fit(self, X: SamplesLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Find each column's kind, and its quantiles or levels.

        Parameters
        ----------
        X : pandas or polars DataFrame, or array-like of shape (n_samples, n_columns)
            The training rows. Rows with no value at all are skipped.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), optional
            The rows' weights in the quantiles. Rows of weight 0 are skipped.

        Returns
        -------
        self
            The fitted encoder.
        """
        from metriclearn.tables._reading import empty_rows, split_columns

        with unchanged_on_error(self):
            columns = split_columns(X)
            validate_data(self, X, skip_check_array=True)
            self._check_parameters()
            weights = check_weights(sample_weight, len(columns[0]), "row")
            used = (weights > 0) & ~empty_rows(columns)
            if used.sum() < 2:
                raise ValueError(f"X has {used.sum()} sample with values, and needs at least 2.")
            self._learn(columns, weights, used)
        return self

    def _check_parameters(self) -> None:
        check_count("n_bins", self.n_bins, allow_none=True)
        check_count("max_categories", self.max_categories)
        if self.decimal is not None:
            check_option("decimal", self.decimal, (".", ","))
        if self.dayfirst not in (None, True, False):
            raise ValueError(f"dayfirst must be None, True or False, not {self.dayfirst!r}.")
        if not isinstance(self.kinds, Mapping | None):
            raise ValueError(f"kinds must map column names to kinds, but is {self.kinds!r}.")
        for name, kind in (self.kinds or {}).items():
            check_option("A key of kinds", name, self._column_names())
            check_option(f"kinds[{name!r}]", kind, KINDS)

    def _column_names(self, given: ArrayLike | None = None) -> list[str]:
        return OneToOneFeatureMixin.get_feature_names_out(self, given).tolist()

    def _learn(self, columns: list[Any], weights: Array, used: Array) -> None:
        from metriclearn.tables._reading import learn_column

        names, readings, weights = self._column_names(), [], weights[used]
        for name, column in zip(names, columns, strict=True):
            asked = Spelling((self.kinds or {}).get(name, ""), self.decimal or "", self.dayfirst)
            readings.append(learn_column(column[used], name, asked))
        self._spellings = [spelling for _, spelling in readings]
        n_numeric = sum(spelling.kind in ("number", "date") for spelling in self._spellings)
        affordable = min(MOST_RAMPS, MOST_RAMP_ENTRIES // len(weights)) // max(n_numeric, 1)
        self.n_bins_ = self.n_bins or int(np.clip(affordable, 1, N_INTERVALS))

        self._codes: list[NumberCode | CategoryCode] = []
        self.kinds_ = {}
        for name, (values, spelling) in zip(names, readings, strict=True):
            code: NumberCode | CategoryCode = NO_FEATURES
            kind = spelling.kind
            if kind in ("number", "date"):
                code = NumberCode.learn(values, weights, self.n_bins_, kind == "date")
                kind = kind if code.suffixes() else "constant"
            elif kind in ("category", "boolean"):
                n_levels = len(set(values))
                if n_levels > 0.9 * len(values) and name not in (self.kinds or {}):
                    kind = "identifier"
                else:
                    code = CategoryCode.learn(values, weights, self.max_categories)
                    kind = kind if n_levels > 1 else "constant"
            self._codes.append(code)
            self.kinds_[name] = kind
        widths = [len(code.suffixes()) for code in self._codes]
        self.source_columns_ = np.repeat(np.arange(len(names)), widths)
        if not sum(widths):
            raise ValueError(
                f"No column of X can tell rows apart, since their kinds are {self.kinds_!r:.300}. "
                "If X came from a file, check the separator and the header that it was read with."
            )

    def transform(self, X: SamplesLike) -> Array:
        """Encode rows.

        Parameters
        ----------
        X : pandas or polars DataFrame, or array-like of shape (n_samples, n_columns)
            Rows with the columns of the fit, in the same order.

        Returns
        -------
        ndarray of shape (n_samples, n_features_out)
            Finite numbers.
        """
        return self._encode(X, np.float64)

    def _encode(self, X: SamplesLike, dtype: DTypeLike) -> Array:
        from metriclearn.tables._reading import read_column, split_columns

        check_is_fitted(self, "kinds_")
        columns = split_columns(X)
        validate_data(self, X, skip_check_array=True, reset=False)
        encoded = np.empty((len(columns[0]), len(self.source_columns_)), dtype)
        names = list(self.kinds_)
        for place, start, width in zip(
            *np.unique(self.source_columns_, return_index=True, return_counts=True), strict=True
        ):
            code, spelling = self._codes[place], self._spellings[place]
            values = read_column(columns[place], names[place], spelling)
            encoded[:, start : start + width] = code.features(values)
            if isinstance(code, CategoryCode):
                _warn_if_all_unseen(names[place], values, code.levels)
        return encoded

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Name each output feature after its column.

        Parameters
        ----------
        input_features : array-like of str, optional
            The columns' names. They must equal ``feature_names_in_``, if that is set.

        Returns
        -------
        ndarray of str
            Names such as "age ramp 2", "age missing" and "town = oslo".
        """
        check_is_fitted(self, "kinds_")
        named = zip(self._column_names(input_features), self._codes, strict=True)
        names = [f"{name} {suffix}" for name, code in named for suffix in code.suffixes()]
        return np.array(names, dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


def _warn_if_all_unseen(name: str, values: Array, levels: Array) -> None:
    """A few new levels are normal. Nothing but new levels suggests another way to write them."""
    filled = values[values != ""]
    distinct = set(filled)
    if len(filled) >= 10 * len(distinct) > 10 and distinct.isdisjoint(levels):
        warnings.warn(
            f"No value of column {name!r} was seen in fit, so the column has no effect. It now "
            f"holds values like {filled[0]!r:.60}, and held values like {levels[-1]!r:.60}.",
            stacklevel=2,
        )
