"""Compares the audit's verdicts with the labels that training gave.

    python benchmarks/audit_training/score.py [--only held-out] [SETUP...]

Each setup is audited as a user would do it: at its first weights, on one batch, with its optimizer.
"""

import argparse
import collections
import json

from setups import PARTS, SETUPS
from train import LABELS, label_training

from ampsuite.diagnose.audit.api import Audit


def audit_of(setup, seed, with_optimizer):
    task, optimizer = setup.build(seed)
    batch, optimizer = task.draw(), optimizer if with_optimizer else None
    return Audit(task.model, lambda: task.run(batch), optimizer, setup.precision, False, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SETUP")
    parser.add_argument("--only", choices=sorted(set(PARTS.values())))
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the batch")
    parser.add_argument("--no-optimizer", action="store_true", help="do not show it to the audit")
    parser.add_argument("--plans", action="store_true", help="also train with each plan")
    options = parser.parse_args()
    labels, counts = json.loads(LABELS.read_text()), collections.Counter()
    for name in options.names or SETUPS:
        part, setup = PARTS[name], SETUPS[name]
        if options.only not in (None, part):
            continue
        audit = audit_of(setup, options.seed, not options.no_optimizer)
        found = audit.judge()[setup.precision]
        label = "harmful" if labels[name]["harmful"] else "healthy"
        is_right = found.safe != labels[name]["harmful"]
        counts[part, label] += 1
        counts[part, label, "right"] += is_right
        row = [name, part, label, found.before.fault or "safe", "right" if is_right else "WRONG"]
        if options.plans and setup.steps and not found.safe:
            row.append(with_the_plan(setup, audit.finish()[setup.precision]))
        print(f"| {' | '.join(row)} |", flush=True)
    for part, label in sorted(key for key in counts if len(key) == 2):
        print(f"{part}, {label}: {counts[part, label, 'right']} of {counts[part, label]} right")


def with_the_plan(setup, found):
    if not found.plan_works:
        return "no plan"
    label = label_training(setup, found.apply)
    return f"{'STILL HARMFUL' if label['harmful'] else 'healthy'} with {found.plan}"


if __name__ == "__main__":
    main()
