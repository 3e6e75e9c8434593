"""Work across several torch environments. The controlling process never imports torch.

`envs` provides a Python for each release, or uses one that the user has. `cells` says what to run
in each: `ampsuite run`, and then a paired timing against a reference release. `run` works through
them on this machine and `slurm` on a cluster, and `resume` lets both continue after an
interruption. `nightly` plans and judges the scheduled workflow. `ab` times two environments against
each other, and `bisect` searches the releases for a change.
"""
