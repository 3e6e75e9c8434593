"""Builds torch environments, and runs child processes. Nothing here imports torch.

    with Environments(discard=True) as environments:
        with environments.open("2.4.1") as old, environments.open(Path(".venv")) as mine:
            subprocess.run(old.command("run", "--no-report"), env=old.variables)

`parse_target` turns a command-line word into either kind of target. `open` raises `Unavailable`,
with the cause, where an environment cannot be had.
"""
