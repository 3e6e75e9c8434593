"""Merges records over time. The gate, the table and the site all read them through here.

`merge.History` reads records and groups them by environment, which is one torch build on one kind
of hardware. Each group becomes a `timeline.Timeline`: the results that are current, and those that
were lost along the way. `sweeps` does the same for the sweep's findings, and `throughput` for
speed. `paired_ratios` answers how much slower one environment is than another. `problems` says why
a run gave no full answer.
"""
