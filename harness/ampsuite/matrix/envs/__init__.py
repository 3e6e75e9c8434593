"""Provides a Python in which `python -m ampsuite` runs with a given torch.

    with Environments(discard=True) as environments:
        with environments.open("2.4.1") as old, environments.open(Path(".venv")) as mine:
            subprocess.run(old.command("run", "--no-report"), env=old.variables)

`environments` is the entry point. For a release, `install` builds a virtual environment with `uv`
from the lists in `requirements`, within the limits of `disk`. A user's own environment is never
written to: what it lacks goes on PYTHONPATH. So does ampsuite itself, as a copy made by `bundle`.
"""
