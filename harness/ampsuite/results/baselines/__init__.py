"""The findings that the sweep is known to make, so that only new ones fail a run.

`known/` holds the baselines that ship with ampsuite. `known_findings` reads and updates them, and
judges a sweep against them.
"""
