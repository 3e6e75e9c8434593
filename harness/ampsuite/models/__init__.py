"""The models, data and training loops that cases share.

Stand-alone scripts copy these functions as they stand, so each is written to be read by someone who
has never seen ampsuite. Defaults are the small sizes that scenarios use, and only the `timed_`
functions know the sizes that throughput is measured at.
"""
