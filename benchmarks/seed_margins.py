"""How much room each case has: its verdict on several seeds, and the share of its tolerance used.

    python benchmarks/seed_margins.py [WORD ...] [--seeds 6] [--device cpu]

A GPU rounds differently from a CPU, as another seed does. A case that is red on some seed, or uses
more than half of its tolerance, would be red on some GPU. Exits 1 if there is one.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "harness"))

import torch

from ampsuite.runner.execute import attempt
from ampsuite.runner.loading import all_trials

MOST_USED = 0.5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the ids that hold one of these")
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    ran, tight, most = 0, 0, 0.0
    for trial in all_trials():
        if trial.spec.slow or not any(word in trial.id for word in options.words or [""]):
            continue
        made = [attempt(trial, options.device, seed=seed) for seed in range(options.seeds)]
        if made[0].unsupported:
            continue
        red = {seed: r for seed, each in enumerate(made) if not (r := each.result()).ok}
        used = [a.criterion.share_used(a.traces["fixed"]) for a in made if "reference" in a.traces]
        ran, most = ran + 1, max([most, *used])
        if red or max(used, default=0) > MOST_USED:
            tight += 1
            print(trial.id, *(f"{share:.0%}" for share in used), flush=True)
            for seed, result in red.items():
                print(f"  seed {seed}: {result.verdict}: {result.message[:200]}")
    print(f"{ran} scenarios on {options.seeds} seeds: {tight} lack room; at most {most:.0%} used")
    return int(tight > 0 or not ran)


if __name__ == "__main__":
    sys.exit(main())
