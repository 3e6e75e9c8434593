"""The checks, grouped by the kind of fault.

A check subclasses `Check`, overrides the events that it needs, and calls `self.run.report`. A
pattern is a finding only where it does harm, so a report can carry a `holds` condition that is
evaluated at the end of the run. `session.py` lists the checks. `replay`, `nonfinite_origin` and
`dtype_errors` hold no check: they are the analyses that several checks call.
"""
