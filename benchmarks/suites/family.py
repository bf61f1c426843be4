"""The other classical learners beside metric-learn's, and NCA beside scikit-learn's."""

from typing import Any

import numpy as np

from benchmarks.data import ACCURACY_SETS, WARM_UP, DataSets, gaussian_classes
from benchmarks.judges import knn_error
from benchmarks.report import megabytes, rounded, table
from benchmarks.runner import run

LEARNERS = ("ITML", "LSML", "SCML", "MLKR", "NCA", "LFDA", "RCA", "SDML", "Covariance")


def _cap(learner: str) -> int:
    """metric-learn's ITML takes minutes on most sets."""
    return 15 if learner == "ITML" else 60


def _peer_outcomes(learner: str, problems: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A fit that is stopped ends its process, so the next problem starts a new one."""
    outcomes: list[dict[str, Any]] = []
    cap = _cap(learner)
    while left := problems[len(outcomes) :]:
        done = run("peers.metric_learn_defaults", *left, cap=cap, repeat=False, learner=learner)
        stopped = [{"L": None, "seconds": cap, "added": 0}] * (len(done.outcomes) < len(left))
        outcomes += done.outcomes + stopped
    return outcomes


def family(data: DataSets) -> str:
    splits = [data.small_splits(name)[0] for name in ACCURACY_SETS if data.has(name)]
    problems, rows = [split.training for split in splits], []
    for learner in LEARNERS:
        ours = run(
            "linear.ours", *problems, repeat=False, warm_up=WARM_UP, learner=learner
        ).outcomes
        peer = _peer_outcomes(learner, problems)
        fitted = [index for index, outcome in enumerate(peer) if outcome["L"] is not None]
        n_stopped = sum(outcome["seconds"] == _cap(learner) for outcome in peer)

        def error(outcomes: list[dict[str, Any]], chosen: Any) -> str:
            errors = [knn_error(outcomes[index]["L"], splits[index]) for index in chosen]
            return f"{np.mean(errors):.2f}" if errors else "none"

        times = [sum(outcome["seconds"] for outcome in side) for side in (ours, peer)]
        ratio = "over " * bool(n_stopped) + rounded(times[1] / times[0]) + "×"
        memory = (f"{max(outcome['added'] for outcome in side):,.0f}" for side in (ours, peer))
        rows.append(
            [
                learner,
                error(ours, range(len(splits))),
                f"{len(fitted)} / {n_stopped} / {len(splits) - len(fitted) - n_stopped}",
                f"{error(ours, fitted)} / {error(peer, fitted)}",
                " / ".join(map(rounded, times)),
                ratio if fitted else "",
                " / ".join(memory),
            ]
        )
        print(*rows[-1], flush=True)
    header = ["Learner", "Error %", "Peer fitted / stopped / failed", "Error % where it fitted"]
    return table([*header, "Seconds", "Ratio", "Most MB added"], rows)


def nca(data: DataSets) -> str:
    problem = gaussian_classes(9000, 27, 0.5)
    results = {
        "metriclearn": run("linear.ours", problem, warm_up=WARM_UP, learner="NCA", max_iter=8),
        "scikit-learn": run("linear.sklearn_nca", problem, max_iter=8),
    }
    each = {library: result.seconds / result["n_iter_"] for library, result in results.items()}
    rows = [
        [
            library,
            rounded(each[library]),
            f"{each[library] / each['metriclearn']:.1f}×",
            megabytes(result),
        ]
        for library, result in results.items()
    ]
    return table(["Library", "Seconds per iteration", "Ratio", "Peak MB"], rows)
