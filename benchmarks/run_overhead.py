"""What the harness adds to the imports and the case bodies, as a ratio in one run.

    python benchmarks/run_overhead.py [PAIRS]

The bare side imports torch's libraries and the cases, and runs every form to its end. The other is
`ampsuite run` in one process, with verdicts, record and report. Both leave out the ranks.
"""

import contextlib
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time


def bare() -> None:
    import torch
    import torchaudio  # noqa: F401
    import torchvision  # noqa: F401

    from ampsuite.runner.execute import function_and_run, new_run, roles_of, why_unsupported
    from ampsuite.runner.loading import all_trials
    from ampsuite.runner.observe import prepared

    torch.set_num_threads(1)
    for trial in all_trials():
        if trial.spec.ranks or trial.spec.slow or why_unsupported(trial, new_run(trial, "cpu")):
            continue
        for name in roles_of(trial):
            form, run = function_and_run(trial, name, "cpu")
            with prepared(run), contextlib.suppress(Exception):
                list(form(run) or [])


def timed(command: list[str]) -> tuple[float, float]:
    """Seconds on the clock, and of CPU."""
    started, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return time.perf_counter() - started, cpu


def main(pairs: int) -> None:
    seconds: dict[str, list[tuple[float, float]]] = {"bare": [], "harness": []}
    for _ in range(pairs):
        with tempfile.TemporaryDirectory() as out:
            harness = ["-m", "ampsuite", "run", "-n0", "--device=cpu", "--no-throughput"]
            commands = {
                "bare": [__file__, "--bare"],
                "harness": [*harness, "-m", "not ranks", f"--out={out}"],
            }
            for side in random.sample(list(commands), 2):
                seconds[side].append(timed([sys.executable, *commands[side]]))
    for index, clock in enumerate(("wall", "CPU")):
        base, full = (statistics.median(each[index] for each in seconds[side]) for side in seconds)
        print(f"{clock}: bare {base:.1f} s, harness {full:.1f} s, ratio {full / base:.3f}")


if __name__ == "__main__":
    if sys.argv[1:] == ["--bare"]:
        bare()
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 3)
