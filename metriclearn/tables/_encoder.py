"""The transformer that makes a table fit for a distance."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_count, check_weights, unchanged_on_error
from metriclearn.base import estimator_parameters
from metriclearn.kernel_machine import holds_classes, read_classes, read_numbers
from metriclearn.tables._coding import N_INTERVALS, CategoryCode, NumberCode
from metriclearn.tables._frames import as_frame, empty_rows, has_labels
from metriclearn.tables._reading import learn_format
from metriclearn.tables._text_coding import TextCode, score_targets

# By default, ramps are thinned out to keep within this many features, and this many in all rows.
MOST_RAMPS, MOST_RAMP_ENTRIES = 600, 2**26
NO_FEATURES = CategoryCode(np.empty(0, dtype=object))


@estimator_parameters
class TableEncoder(TransformerMixin, BaseEstimator):
    """Turns a table with gaps, categories, dates and text into numbers for a distance.

    A number becomes ramps between its quantiles, so neither its unit nor a heavy tail matters, and
    a weight for each ramp can stretch the ranges that count. A category becomes a 0/1 feature for
    each level. A date becomes ramps, and waves for the time of year, the weekday and the time of
    day. A text becomes topics, and with y also cross-fitted scores of the target. A missing value
    has a feature of its own. Constant and identifier columns get no features. See :doc:`/columns`.

    Parameters
    ----------
    n_bins : int, optional
        The most ramps for a column. 1 gives a single feature that follows the value's rank.
        Defaults to 10, or fewer if that would give over 600 ramps, or over 2²⁶ in all rows.
    max_categories : int, default=500
        The most levels of a column that get a feature, commonest first. Other levels, and those
        that ``fit`` did not see, are 0 in all the column's features.
    n_topics : int, default=32
        The most leading directions of a text column's vectors that become features.
    text_encoder : transformer, optional
        Turns a list of strings into vectors, as :class:`Pretrained` does. The default is TF-IDF on
        words and their parts.
    kinds : dict, optional
        Maps a column's name to "number", "date", "category", "text" or "ignored", in place of the
        kind that would be found. The columns of an array are named "x0", "x1" and so on.
    decimal : {".", ","}, optional
        The decimal mark of numbers held as text, for columns that leave it unclear, like "1,234".
    dayfirst : bool, optional
        Whether a date starts with the day, for columns that leave it unclear, like "01/02/2024".
    yearfirst : bool, default=False
        Whether a date of three short numbers, like "24-03-01", starts with the year.

    Attributes
    ----------
    kinds_ : dict
        Maps each column's name to "number", "date", "category", "text" or "boolean", or if it has
        no features to "constant", "identifier" or "ignored".
    format_ : object
        How each column is written. Its ``read(X)`` returns a frame of the values as they are read.
    source_columns_ : ndarray of shape (n_features_out,)
        The position in X of the column that each output feature comes from.
    text_encoder_ : transformer or None
        The fitted clone of ``text_encoder``, if there is any text.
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
    n_topics: int = 32
    text_encoder: Any = None
    kinds: Mapping[str, str] | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    yearfirst: bool = False

    _stored = (
        *("n_features_in_", "feature_names_in_?", "kinds_", "source_columns_", "n_bins_"),
        *("format_", "text_encoder_", "_codes"),
    )

    def fit(self, X: SamplesLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Find each column's kind, and its quantiles or levels.

        Parameters
        ----------
        X : data frame, list of dicts, or array-like of shape (n_samples, n_columns)
            The training rows. Rows with no value at all are skipped.
        y : array-like of shape (n_samples,), optional
            Classes or numbers. Only text columns use them.
        sample_weight : array-like of shape (n_samples,), optional
            The rows' weights in the quantiles. Rows of weight 0 are skipped.

        Returns
        -------
        self
            The fitted encoder.
        """
        return self._fit(X, sample_weight, None, lambda: self._read_y(y, len(as_frame(X))))

    def _read_y(self, y: Any, n_rows: int) -> tuple[Array, bool] | None:
        if y is None:
            return None
        if holds_classes(y):
            return read_classes(y, n_rows)[1], True
        return read_numbers(y, n_rows).reshape(n_rows, -1), False

    def _fit(
        self,
        X: SamplesLike,
        sample_weight: ArrayLike | None,
        groups: Array | None,
        read_y: Callable[[], tuple[Array, bool] | None],
    ) -> Self:
        """Fit. With ``groups``, a level or a word counts only if several groups have it.

        ``read_y`` gives a column for each output, and says whether they are classes.
        """
        with unchanged_on_error(self):
            check_count("n_bins", self.n_bins, allow_none=True)
            check_count("max_categories", self.max_categories)
            check_count("n_topics", self.n_topics)
            if not (self.text_encoder is None or hasattr(self.text_encoder, "transform")):
                raise ValueError(
                    "text_encoder must be None or a transformer of strings, such as "
                    f"Pretrained(name), not {self.text_encoder!r:.80}."
                )
            frame = as_frame(X)
            weights = check_weights(sample_weight, len(frame), "row")
            used = (weights > 0) & ~empty_rows(frame)
            if used.sum() < 2:
                raise ValueError(f"X has {used.sum()} sample with values, and needs at least 2.")
            self.format_, readings = learn_format(
                frame if has_labels(X) else X, rows=used, kinds=self.kinds, **self._format_options()
            )
            validate_data(self, frame, skip_check_array=True)
            named = zip(self.format_.spellings, readings, strict=True)
            texts = [values for spelling, values in named if spelling.kind == "text"]
            self.text_encoder_ = targets = None
            if texts and self.text_encoder is not None:
                self.text_encoder_ = clone(self.text_encoder).fit(sorted(set().union(*texts)))
            if texts and (outputs := read_y()):
                targets = score_targets(outputs[0][used], outputs[1])
            self._learn(readings, weights[used], targets, None if groups is None else groups[used])
        return self

    def _format_options(self) -> dict[str, Any]:
        return {"decimal": self.decimal, "dayfirst": self.dayfirst, "yearfirst": self.yearfirst}

    def _learn(
        self, readings: list[Array], weights: Array, targets: Array | None, groups: Array | None
    ) -> None:
        kinds = self.format_.kinds
        n_numeric = sum(kind in ("number", "date") for kind in kinds.values())
        affordable = min(MOST_RAMPS, MOST_RAMP_ENTRIES // len(weights)) // max(n_numeric, 1)
        self.n_bins_ = self.n_bins or int(np.clip(affordable, 1, N_INTERVALS))

        self._codes: list[NumberCode | CategoryCode | TextCode] = []
        self.kinds_ = {}
        for (name, kind), values in zip(kinds.items(), readings, strict=True):
            code: NumberCode | CategoryCode | TextCode = NO_FEATURES
            if kind in ("number", "date"):
                code = NumberCode.learn(values, weights, self.n_bins_, kind == "date")
                kind = kind if code.suffixes() else "constant"
            elif kind in ("category", "boolean"):
                code = CategoryCode.learn(values, weights, self.max_categories, groups)
                kind = kind if len(set(values)) > 1 else "constant"
            elif kind == "text":
                options = self.n_topics, self.text_encoder_
                code = TextCode.learn(values, weights, targets, groups, *options) or NO_FEATURES
                kind = kind if code.suffixes() else "identifier"
            self._codes.append(code)
            self.kinds_[name] = kind
        widths = [len(code.suffixes()) for code in self._codes]
        self.source_columns_ = np.repeat(np.arange(len(kinds)), widths)
        if not sum(widths):
            raise ValueError(
                f"No column of X can tell rows apart, since their kinds are {self.kinds_!r:.300}. "
                "If X came from a file, check the separator and the header that it was read with."
            )

    def transform(self, X: SamplesLike) -> Array:
        """Encode rows.

        Parameters
        ----------
        X : data frame, list of dicts, or array-like of shape (n_samples, n_columns)
            Rows with the columns of the fit. Those of a frame are matched by name.

        Returns
        -------
        ndarray of shape (n_samples, n_features_out)
            Finite numbers.
        """
        return self._encode(X, np.float64)[0]

    def _encode(
        self, X: SamplesLike, dtype: DTypeLike, owner: str = "TableEncoder"
    ) -> tuple[Array, Array]:
        """Return the features, and each column's ``NumberCode.locate``, or NaN if it has none."""
        check_is_fitted(self, "kinds_")
        columns = list(self.format_.align(X, owner).items())
        encoded = np.empty((len(columns[0][1]), len(self.source_columns_)), dtype)
        locations = np.full((len(encoded), len(columns)), np.nan, np.float32)
        for place, start, width in zip(
            *np.unique(self.source_columns_, return_index=True, return_counts=True), strict=True
        ):
            code, (name, column) = self._codes[place], columns[place]
            values = self.format_.spellings[place].read(column, name)
            encoded[:, start : start + width] = (
                code.features(values, self.text_encoder_)
                if isinstance(code, TextCode)
                else code.features(values)
            )
            if isinstance(code, CategoryCode):
                _warn_if_all_unseen(name, values, code.levels)
            elif isinstance(code, NumberCode) and code.n_ramps:
                locations[:, place] = code.locate(values)
        return encoded, locations

    def _without_edits(self, X: SamplesLike, encoded: Array) -> Array:
        """Give the encoded rows of a fit the same features where their texts are edits."""
        texts = [(at, code) for at, code in enumerate(self._codes) if isinstance(code, TextCode)]
        if not texts:
            return encoded
        columns, unedited = list(self.format_.align(X, "TableEncoder").items()), encoded.copy()
        for place, code in texts:
            values = self.format_.spellings[place].read(*columns[place][::-1])
            part = slice(*np.searchsorted(self.source_columns_, [place, place + 1]))
            unedited[:, part] = encoded[code.first_edits(values), part]
        return unedited

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Name each output feature after its column.

        Parameters
        ----------
        input_features : array-like of str, optional
            The columns' names. They must equal ``feature_names_in_``, if that is set.

        Returns
        -------
        ndarray of str
            Names such as "age ramp 2", "age missing", "town = oslo" and "review topic 3".
        """
        check_is_fitted(self, "kinds_")
        columns = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        named = zip(columns, self._codes, strict=True)
        names = [f"{name} {suffix}" for name, code in named for suffix in code.suffixes()]
        return np.array(names, dtype=object)

    def _export_state(self, parameters: Any, state: Any) -> tuple[Any, Any]:
        """A clone leaves out the weights, which ``text_encoder_`` already holds."""
        return parameters | {"text_encoder": clone(self.text_encoder, safe=False)}, state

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
