"""Runs the cases in several torch environments. Nothing here imports torch."""
