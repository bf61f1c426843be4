"""This package trains towers. ``trainer.py`` holds the loop, and each other file one part."""
