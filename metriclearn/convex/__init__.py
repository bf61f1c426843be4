"""Conic models. They share no formula with the objectives, so agreement is evidence."""
