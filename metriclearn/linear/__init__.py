"""Learners of a linear map, one file each."""
