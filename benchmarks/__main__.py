"""``python -m benchmarks [--data FOLDER] [SUITE ...]`` rewrites the tables in docs/results."""

import argparse
from pathlib import Path

from benchmarks.data import DataSets
from benchmarks.report import RESULTS
from benchmarks.suites import (
    accuracy,
    clustering,
    faces,
    lmnn,
    matching,
    mmc,
    networks,
    no_learning,
    recognition,
    search,
    stores,
    tables,
)

SUITES = {
    suite.__name__: suite
    for suite in (
        *(lmnn.lmnn_speed, lmnn.lmnn_text, lmnn.lmnn_scale),
        *(mmc.mmc_speed, clustering.clustering),
        *(accuracy.accuracy, accuracy.kernel_scale),
        no_learning.few_pairs,
        *(networks.networks, networks.few_examples, networks.formulae, networks.auxiliary_targets),
        *(tables.table_errors, tables.table_fits, tables.table_kinds, tables.table_scale),
        *(faces.face_pairs, faces.face_door),
        search.search_accuracy,
        *(matching.matching, matching.matching_scale),
        *(stores.hnsw_gallery, recognition.false_accepts),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of .npz files (default: OpenML)")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    RESULTS.mkdir(exist_ok=True)
    for name in arguments.suites or SUITES:
        print(name, flush=True)
        markdown = SUITES[name](DataSets(arguments.data))
        (RESULTS / f"{name}.md").write_text(markdown)
        print(markdown, flush=True)


if __name__ == "__main__":
    main()
