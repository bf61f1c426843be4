"""Optimisers that return a ``Solution``. They know no estimator."""
