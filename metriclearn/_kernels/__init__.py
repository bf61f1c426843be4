"""This package holds the compiled loops, whose callers must validate every index.

Numba's cache does not notice edits to a helper in another file, so each file stands alone.
"""
