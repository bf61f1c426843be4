"""Conic models. They share no formula with the objectives, so agreement is evidence."""

from metriclearn.convex._clarabel import check_size as check_size
