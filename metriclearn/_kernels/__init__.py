"""Compiled loops. They check no index, so callers validate first.

Numba's cache does not notice edits to a helper in another file, so each file stands alone.
"""
