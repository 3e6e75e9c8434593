"""Turns what torch does into the events that the checks judge.

`forward`, `backward` and `steps` wrap torch's functions through `spying`, and publish the events
that `run` declares. They keep two records: the `ledger` of what happened to each gradient, and the
`op_log` of the current iteration. `overhead` limits what all this may cost.
"""
