"""These functions compute distances and exact neighbours, Euclidean or under a matrix."""

from metriclearn.distances._flat_index import (
    FlatIndex as FlatIndex,
    cheapest_bound as cheapest_bound,
    flat_index_for as flat_index_for,
    read_only as read_only,
)
from metriclearn.distances._inputs import check_operands as check_operands
from metriclearn.distances._neighbors import (
    nearest_first as nearest_first,
    nearest_neighbors,
    own_rows as own_rows,
    search_neighbors as search_neighbors,
)
from metriclearn.distances._pair_list import PairList as PairList, starts_of as starts_of
from metriclearn.distances._pairwise import paired_distances, pairwise_distances
from metriclearn.distances._points import (
    Points as Points,
    WeightedPairs as WeightedPairs,
    make_points as make_points,
)
from metriclearn.distances._ranking import (
    document_blocks as document_blocks,
    highest_scores as highest_scores,
    inner_products as inner_products,
    query_blocks as query_blocks,
)
from metriclearn.distances._scatter import (
    Scatter as Scatter,
    differences as differences,
    identical_rows as identical_rows,
    pair_lengths as pair_lengths,
    pair_scatter as pair_scatter,
    squared_differences as squared_differences,
    within_scatter as within_scatter,
)
from metriclearn.distances._segments import Segment as Segment, search_segments as search_segments
from metriclearn.distances._tree_index import TreeIndex as TreeIndex, fastest_index as fastest_index
from metriclearn.distances._wide_rows import WideRows as WideRows

__all__ = ["nearest_neighbors", "paired_distances", "pairwise_distances"]
