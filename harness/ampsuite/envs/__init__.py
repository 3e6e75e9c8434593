"""Builds torch environments, and runs child processes. Nothing here imports torch."""
