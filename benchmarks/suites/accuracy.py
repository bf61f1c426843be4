"""The 3-NN error of each library's defaults."""

import numpy as np

from benchmarks.data import ACCURACY_SETS, DataSets
from benchmarks.judges import knn_error
from benchmarks.report import rounded, table
from benchmarks.runner import run

CONTESTANTS = {
    "`LMNN()`": ("linear.ours", {"learner": "LMNN"}),
    "`MMC()`": ("linear.ours", {"learner": "MMC"}),
    "scaler + PyLMNN": ("peers.pylmnn", {"scale": True}),
    "scaler + scikit-learn NCA": ("linear.sklearn_nca", {"scale": True}),
}


def accuracy(data: DataSets) -> str:
    splits = {name: data.small_splits(name) for name in ACCURACY_SETS if data.has(name)}
    every_split = [split for name in splits for split in splits[name]]
    problems = [split.training for split in every_split]
    maps, times = [[np.eye(split.X.shape[1]) for split in every_split]], [""]
    for contestant, options in CONTESTANTS.values():
        outcomes = run(contestant, *problems, repeat=False, **options).outcomes
        maps.append([outcome["L"] for outcome in outcomes])
        times.append(rounded(sum(outcome["seconds"] for outcome in outcomes)))
    errors = np.array([list(map(knn_error, column, every_split)) for column in maps])
    owners = np.array([name for name in splits for _ in splits[name]])
    means = {name: errors[:, owners == name].mean(axis=1) for name in splits}
    means["**mean**"] = np.mean(list(means.values()), axis=0)
    rows = [[name, *(f"{error:.2f}" for error in row)] for name, row in means.items()]
    return table(["Set", "Euclidean", *CONTESTANTS], [*rows, ["seconds in all", *times]])
