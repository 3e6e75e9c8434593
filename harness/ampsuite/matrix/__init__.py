"""Runs the cases in several torch environments. Nothing here imports torch."""

from ampsuite.envs import Environments, Prepared, Target, Unavailable, parse_target

__all__ = ["Environments", "Prepared", "Target", "Unavailable", "parse_target"]
