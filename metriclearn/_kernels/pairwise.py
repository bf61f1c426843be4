"""This loop turns a tile of inner products from BLAS into distances."""

import numpy as np

from metriclearn._kernels._compile import kernel
from metriclearn._typing import Array


@kernel
def finish_tile(
    products: Array, A: Array, B: Array, norms_a: Array, norms_b: Array, trusted: float
) -> None:
    """Replace the inner products of centred rows by squared distances.

    A result below ``trusted`` times the two squared norms has lost digits to cancellation, and is
    measured again from the uncentred rows ``A`` and ``B``.
    """
    for a in range(products.shape[0]):
        n_doubtful = 0
        for b in range(products.shape[1]):
            norms = norms_a[a] + norms_b[b]
            products[a, b] = norms - 2 * products[a, b]
            n_doubtful += products[a, b] < trusted * norms
        for b in range(products.shape[1] if n_doubtful else 0):
            if products[a, b] < trusted * (norms_a[a] + norms_b[b]):
                total = 0.0
                for column in range(A.shape[1]):
                    difference = np.float64(A[a, column]) - np.float64(B[b, column])
                    total += difference * difference
                products[a, b] = total
