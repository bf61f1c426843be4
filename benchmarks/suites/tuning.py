"""The learners that choose their own parameters, beside the defaults that they replace."""

import time
import warnings

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from benchmarks.data import ACCURACY_SETS, WARM_UP, DataSets, Split
from benchmarks.judges import knn_error
from benchmarks.report import table
from benchmarks.suites.accuracy import FURTHER_SETS, Lead, further_splits
from metriclearn import LMNN, LMNNCV, MMC, MMCCV

LEARNERS = (LMNN, LMNNCV, MMC, MMCCV)
FEW_ROWS = 200


def _with_few_rows(split: Split) -> Split:
    X, _, y, _ = train_test_split(
        split.X, split.y, train_size=FEW_ROWS, stratify=split.y, random_state=0
    )
    return split._replace(X=X, y=y)


def _measure(splits: list[Split]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean error of scaling and then of each learner, and each learner's CPU seconds."""
    errors, seconds = np.zeros(1 + len(LEARNERS)), np.zeros(len(LEARNERS))
    for split in splits:
        errors[0] += knn_error(np.diag(1 / StandardScaler().fit(split.X).scale_), split)
        for place, learner in enumerate(LEARNERS):
            model = learner(n_jobs=1, random_state=0 if learner in (MMC, MMCCV) else None)
            started = time.process_time()
            with warnings.catch_warnings(action="ignore"):
                model.fit(split.X, split.y)
            seconds[place] += time.process_time() - started
            errors[1 + place] += knn_error(model.components_, split)
    return errors / len(splits), seconds


def _cells(errors: np.ndarray, seconds: np.ndarray) -> list[str]:
    times = (f"{seconds[tuned] / seconds[tuned - 1]:.1f}×" for tuned in (1, 3))
    return [*(f"{error:.2f}" for error in errors), *times]


def tuning(data: DataSets) -> str:
    sets = {name: data.small_splits(name) for name in ACCURACY_SETS if data.has(name)}
    sets |= {name: [split for split, _ in further_splits(data, name)] for name in FURTHER_SETS}
    cut = [[_with_few_rows(s) for s in own] for own in sets.values() if len(own[0].y) > FEW_ROWS]
    LMNN().fit(**WARM_UP)
    groups = {
        f"these {len(sets)} sets": [_measure(splits) for splits in sets.values()],
        f"{len(cut)} of them, cut to {FEW_ROWS} training rows": [_measure(own) for own in cut],
    }
    whole = next(iter(groups.values()))
    rows = [[name, *_cells(*measured)] for name, measured in zip(sets, whole, strict=True)]
    for title, measured in groups.items():
        errors, seconds = map(np.array, zip(*measured, strict=True))
        rows.append([f"**mean, {title}**", *_cells(errors.mean(axis=0), seconds.sum(axis=0))])
        leads = [
            Lead.over_sets([Lead(gain, 0) for gain in errors[:, tuned - 1] - errors[:, tuned]])
            for tuned in (2, 4)
        ]
        lmnn, mmc = (f"{e.mean:+.2f} ± {e.standard_error:.2f}, {e.verdict}" for e in leads)
        rows.append(["**lead over the plain learner**", "", "", lmnn, "", mmc, "", ""])
    names = [f"`{learner.__name__}()`" for learner in LEARNERS]
    return table(["Error %", "scaled Euclidean", *names, "Time, LMNNCV", "Time, MMCCV"], rows)
