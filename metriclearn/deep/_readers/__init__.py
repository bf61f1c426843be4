"""Readers turn users' samples into batches. Each is a dataclass of what it learned in a fit."""
