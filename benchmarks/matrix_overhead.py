"""What `ampsuite matrix` costs over the same runs made by hand. Target: at most 1.1 times.

    python benchmarks/matrix_overhead.py --torch 2.4.1,2.16.0 [-k EXPR]

The environments are built, and their bytecode written, before anything is timed. By hand is one
`ampsuite run --no-report` for each release and one `ampsuite report`. The order alternates.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ampsuite.common.releases import release_names
from ampsuite.matrix.envs.environments import Environments, Prepared

TARGET = 1.1
CONTROLLER = (sys.executable, "-m", "ampsuite")


def call(command: Sequence[str], out: str, variables: Mapping[str, str] | None = None) -> None:
    finished = subprocess.run(command, env=variables, cwd=out, capture_output=True, text=True)
    if finished.returncode not in (0, 1):
        sys.exit(f"{' '.join(command)} failed:\n{finished.stdout}{finished.stderr}")


def by_hand(environments: Sequence[Prepared], options: Sequence[str], out: str) -> None:
    for each in environments:
        call(each.command("run", "--no-report", f"--out={out}", *options), out, each.variables)
    call([*CONTROLLER, "report", str(Path(out, "runs")), f"--out={out}"], out)


def by_matrix(releases: str, options: Sequence[str], out: str) -> None:
    call([*CONTROLLER, "matrix", "--torch", releases, f"--out={out}", *options], out)


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(work: Callable[[str], None]) -> tuple[float, float]:
    """Seconds on the clock and on the processor. The second minds a busy machine less."""
    with tempfile.TemporaryDirectory() as out:
        clock, processor = time.perf_counter(), processor_seconds()
        work(out)
        return time.perf_counter() - clock, processor_seconds() - processor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", default="2.4.1,2.16.0")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("-k", default="", help="fewer cases, which makes the target harder")
    arguments = parser.parse_args()
    options = ["--no-throughput", *(["-k", arguments.k] if arguments.k else [])]

    prepared = []
    with Environments() as environments:
        for release in release_names(arguments.torch):
            with environments.open(release) as kept:
                prepared.append(kept)
    ways: dict[str, Callable[[str], None]] = {
        "hand": lambda out: by_hand(prepared, options, out),
        "matrix": lambda out: by_matrix(arguments.torch, options, out),
    }
    timed(ways["hand"])
    clock_ratios, processor_ratios = [], []
    for number in range(arguments.rounds):
        seconds = {name: timed(ways[name]) for name in sorted(ways, reverse=bool(number % 2))}
        print(
            f"by hand {seconds['hand'][0]:.1f} s, matrix {seconds['matrix'][0]:.1f} s", flush=True
        )
        clock_ratios.append(seconds["matrix"][0] / seconds["hand"][0])
        processor_ratios.append(seconds["matrix"][1] / seconds["hand"][1])
    for name, ratios in (("clock", clock_ratios), ("processor", processor_ratios)):
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
        print(f"matrix over by hand, {name}: {statistics.median(ratios):.3f} ({spread})")
    sys.exit(statistics.median(clock_ratios) > TARGET)


if __name__ == "__main__":
    main()
