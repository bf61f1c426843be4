"""Readers turn what users pass into batches. Each is a dataclass of what it learned in a fit."""
