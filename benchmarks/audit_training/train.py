"""Labels each setup as harmful or healthy by training it, and stores the runs in labels.json.

    python benchmarks/audit_training/train.py [SETUP...]

It uses torch alone, and nothing of the audit. Setups that have a label are skipped.
"""

import argparse
import contextlib
import functools
import json
import math
import statistics
import sys
from pathlib import Path

import torch
from setups import DTYPES, SETUPS, Setup
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

LABELS = Path(__file__).with_name("labels.json")
SEEDS = (0, 1, 2)
TEST_BATCHES = 6
aten = torch.ops.aten


class Fp16Products(TorchDispatchMode):
    """fp16 operands, an fp32 sum and an fp16 result, as on a GPU. Most CPUs' own are very slow."""

    OPS = (aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket not in self.OPS or args[0].dtype is not torch.float16:
            return op(*args, **kwargs or {})
        result = op(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs or {})
        return tree_map_only(torch.Tensor, torch.Tensor.half, result)


def autocast(precision):
    return torch.autocast("cpu", DTYPES.get(precision), enabled=precision != "fp32")


def kernels(precision):
    return Fp16Products() if precision == "fp16" else contextlib.nullcontext()


@torch.no_grad()
def evaluate(task, precision, seed):
    """What the task returns on new batches, in the precision that it trains in."""
    with torch.random.fork_rng(), kernels(precision), autocast(precision):
        torch.manual_seed(seed)
        return [task.run(batch).float() for batch in [task.draw() for _ in range(TEST_BATCHES)]]


def test_loss(task, precision):
    return float(torch.stack(evaluate(task, precision, seed=1000)).mean())


@functools.cache
def train(setup, seed, prepare=contextlib.nullcontext):
    """The test loss before and after. The seed decides the weights, batches and dropout masks."""
    task, optimizer = setup.build(seed)
    with prepare(task.model):
        return _train(setup, seed, task, optimizer)


def _train(setup, seed, task, optimizer):
    precision = setup.precision
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    before = test_loss(task, precision) if precision == "fp32" else None
    step = skipped = 0
    # A scaler skips steps until it has found its scale. In a run this short they must not count.
    while step < setup.steps and skipped < 40:
        torch.manual_seed(10**6 * (seed + 1) + step)
        batch, scale = task.draw(), scaler.get_scale()
        optimizer.zero_grad()
        with kernels(precision):
            with autocast(precision):
                loss = task.run(batch)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        skipped += scaler.get_scale() < scale
        step += scaler.get_scale() >= scale
    return before, test_loss(task, precision)


def label_training(setup, prepare=contextlib.nullcontext):
    """Harmful if it fails, or if it ends worse than fp32 on every seed, by a margin.

    The mean gap must exceed both the standard deviation of fp32's test loss between seeds, and
    10% of what fp32 gained or of the loss that it reached, whichever is less.
    The 16-bit runs are made inside `prepare(model)`.
    """
    reference = Setup(setup.task, "fp32", setup.lr, setup.steps, None, setup.optimizer)
    start, fp32 = zip(*(train(reference, seed) for seed in SEEDS), strict=True)
    runs = {"start": start, "fp32": fp32}
    gain = statistics.mean(start) - statistics.mean(fp32)
    if gain <= 0:
        sys.exit(f"it does not learn in fp32: {runs}")
    try:
        ends = [train(setup, seed, prepare)[1] for seed in SEEDS]
    except (RuntimeError, ValueError) as error:
        return {"harmful": True, **runs, "raises": str(error).splitlines()[0]}
    if not all(map(math.isfinite, ends)):
        return {"harmful": True, **runs, "16-bit": list(map(str, ends))}
    gaps = [ours - theirs for ours, theirs in zip(ends, fp32, strict=True)]
    margin = max(statistics.stdev(fp32), 0.1 * min(gain, statistics.mean(fp32)))
    return {"harmful": min(gaps) > 0 and statistics.mean(gaps) > margin, **runs, "16-bit": ends}


def label_inference(setup):
    """Harmful if an output is not finite, or if over 10% of the answers differ from fp32's."""
    outputs = []
    for precision in ("fp32", setup.precision):
        task, _ = setup.build(0, in_fp32=precision == "fp32")
        outputs.append([each for seed in SEEDS for each in evaluate(task, precision, 1000 + seed)])
    fp32, ours = (torch.cat([task.answers(each).flatten() for each in side]) for side in outputs)
    changed = float((fp32 != ours).float().mean())
    finite = all(bool(each.isfinite().all()) for each in outputs[1])
    return {"harmful": changed > 0.1 or not finite, "answers_changed": changed, "finite": finite}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SETUP")
    labels = json.loads(LABELS.read_text()) if LABELS.exists() else {}
    for name in parser.parse_args().names or SETUPS:
        if name not in labels:
            setup = SETUPS[name]
            labels[name] = label_training(setup) if setup.steps else label_inference(setup)
            print(name, labels[name], flush=True)
            rows = ",\n".join(
                f" {json.dumps(key)}: {json.dumps(row)}" for key, row in labels.items()
            )
            LABELS.write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    main()
