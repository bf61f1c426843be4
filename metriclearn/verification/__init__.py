"""Verification (are these two samples the same?) and identification (who is this?)."""
