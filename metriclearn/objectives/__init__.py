"""Losses, penalties and the objectives that join them, in whitened coordinates.

The matrix is M = LᵀL, and L is called its factor. Nothing here knows a solver.
"""
