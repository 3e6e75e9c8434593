"""Audits a pretrained model on one batch, and tries its plans on three that the audit never saw.

    python benchmarks/audit_pretrained.py flan-t5-small

One model a process, since memory is the process's peak. The plans are tried with the plain torch
that the audit prints, on the CPU's own kernels. Prints a row of docs/audit.md for each precision.
"""

import argparse
import dataclasses
import importlib
import math
import resource
import sys

import torch
from audit_models import MODELS

import ampsuite
from ampsuite.diagnose.audit import wording

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
TOLERANCE = 0.01


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@torch.no_grad()
def value(loss, dtype=None):
    torch.manual_seed(0)
    with torch.autocast("cpu", dtype=dtype, enabled=dtype is not None):
        return float(loss())


def errors(model, code, losses, dtype):
    """Relative to fp32, for one batch after another."""
    exec(code, {"model": model})
    try:
        for loss, wanted in losses:
            error = abs(value(loss, dtype) - wanted) / abs(wanted)
            yield error if math.isfinite(error) else math.inf
    finally:
        for module in model.modules():
            vars(module).pop("forward", None)


def needed(model, report, found, losses):
    """How many layers of the plan the loss cannot do without, on some batch of these."""
    count = 0
    for name in found.keep_in_fp32:
        others = [each for each in found.keep_in_fp32 if each != name]
        code = wording.plain_torch(report, dataclasses.replace(found.plan, keep_in_fp32=others))
        count += any(e > TOLERANCE for e in errors(model, code, losses, DTYPES[found.name]))
    return count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    name = parser.parse_args().model
    for library in ("transformers.modeling_utils", "ampsuite.diagnose.audit.run"):
        importlib.import_module(library)
    empty = peak_memory()
    model, losses = MODELS[name]()
    torch.manual_seed(0)
    losses[0]().backward()
    model.zero_grad()
    step = peak_memory() - empty
    torch.manual_seed(0)
    report = ampsuite.audit(model, losses[0], timing_seconds=0)
    memory = (peak_memory() - empty) / step
    print(report, file=sys.stderr)
    unseen = [(loss, value(loss)) for loss in losses[1:]]
    for found in report.precisions.values():
        code = wording.plain_torch(report, found.plan)
        worst = max(errors(model, code, unseen, DTYPES[found.name]))
        kept = len(found.keep_in_fp32)
        cells = [
            *(name, found.name, found.before.fault or "safe"),
            kept if found.plan_works else "no plan",
            wording.percent(worst),
            f"{needed(model, report, found, unseen)} of {kept}" if kept else "",
            found.passes + report.twin_passes,
            f"{memory:.2f}",
        ]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
