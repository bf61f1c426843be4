"""This module writes the predictions of a kernel machine as ONNX operators, in float64."""

import numpy as np

from metriclearn._linalg import squared_norms
from metriclearn._typing import Array
from metriclearn.export._graph import Graph
from metriclearn.kernel_machine import TINY, KernelMachine


def _squared_distances(graph: Graph, X: str, points: Array) -> str:
    own = graph.apply("ReduceSumSquare", X, np.array([1], np.int64))
    return graph.apply(
        "Add", own, graph.apply("Gemm", X, -2 * points.T, squared_norms(points)[None])
    )


def add_machine(graph: Graph, X: str, machine: KernelMachine, points: Array) -> str:
    """Add the machine whose training rows are ``points``, and return the name of its scores."""
    apply, kernel = graph.apply, machine.kernel
    supports, coefficients = machine.supports, machine.coefficients.astype(np.float64)
    if is_exact := len(supports) == 1:
        squares = _squared_distances(graph, X, points[supports[0]].astype(np.float64))
    else:
        to_centres = _squared_distances(graph, X, machine.centres.astype(np.float64))
        cells = apply("ArgMin", to_centres, axis=1, keepdims=0)
        to_all = _squared_distances(graph, X, points.astype(np.float64))
        squares = apply("GatherElements", to_all, apply("Gather", supports, cells), axis=1)
    ratios = apply("Div", apply("Max", squares, np.array(TINY)), np.array(kernel.bandwidth**2))
    similarities = apply("Exp", apply("Neg", apply("Pow", ratios, np.array(kernel.exponent / 2))))
    if is_exact:
        sums = apply("MatMul", similarities, coefficients[0])
    else:
        own = apply("Gather", coefficients, cells)
        sums = apply("Einsum", similarities, own, equation="bs,bsc->bc")
    return apply("Add", sums, machine.mean.astype(np.float64))
