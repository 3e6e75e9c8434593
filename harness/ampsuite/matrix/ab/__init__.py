"""Paired throughput comparison of two torch environments."""
