"""These functions turn class labels into pairs and triplets of row indices."""

from metriclearn.constraints._anchors import (
    stratified_counts as stratified_counts,
    stratified_rows as stratified_rows,
)
from metriclearn.constraints._answers import Answers as Answers, name_pairs as name_pairs
from metriclearn.constraints._classes import (
    ClassRanges as ClassRanges,
    group_by_class as group_by_class,
    linked_groups as linked_groups,
    order_by_content as order_by_content,
)
from metriclearn.constraints._given import PairConstraints
from metriclearn.constraints._groups import triplets_across_groups as triplets_across_groups
from metriclearn.constraints._impostors import (
    ImpostorSearch as ImpostorSearch,
    farthest_target as farthest_target,
    impostors,
    merged as merged,
)
from metriclearn.constraints._nearest import (
    nearest_pairs as nearest_pairs,
    nearest_triplets as nearest_triplets,
)
from metriclearn.constraints._sampling import (
    NO_TWO_ALIKE as NO_TWO_ALIKE,
    default_count as default_count,
    pairs_from_labels,
    sample_dissimilar as sample_dissimilar,
    sample_negatives as sample_negatives,
    sample_pairs as sample_pairs,
    triplets_from_labels,
)
from metriclearn.constraints._targets import (
    SmallClassWarning as SmallClassWarning,
    check_class_sizes as check_class_sizes,
    find_targets as find_targets,
    remote_targets as remote_targets,
    target_neighbors,
)

__all__ = [
    "PairConstraints",
    "impostors",
    "pairs_from_labels",
    "target_neighbors",
    "triplets_from_labels",
]
