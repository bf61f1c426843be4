"""Solvers, which return a ``Solution``, and the optimisers whose steps they take.

They know no estimator, and never change the objective that they are given.
"""
