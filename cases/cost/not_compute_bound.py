"""In a small model, autocast adds more ops than it speeds up

Every weight and bias is cast on the way forward, and its gradient on the way back. Where the
products are small, a step's time goes to launching ops, and the casts add to it. The case
counts the ops in the autograd graph and times nothing: `ampsuite audit` times your own model.
"""

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.toy import regression, sgd


def ops_behind(loss: torch.Tensor) -> list[str]:
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each] if node else []
    return [type(node).__name__ for node in nodes]


def fit(run: Run, enabled: bool) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast(enabled=enabled):
            loss = mse_loss(model(x), y)
        ops = ops_behind(loss)
        run.note(casts_per_product=ops.count("ToCopyBackward0") / ops.count("AddmmBackward0"))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def uses_autocast(run: Run) -> Steps:
    yield from fit(run, enabled=True)


def stays_in_fp32(run: Run) -> Steps:
    yield from fit(run, enabled=False)


CASE = Case(
    Scenario(
        "small-layers",
        uses_autocast,
        stays_in_fp32,
        cause="not-compute-bound",
        fix="Turn autocast off: for layers this small, the casts outnumber the products.",
        expect=symptoms.noted(
            "each small product brings at least two casts",
            "casts_per_product",
            lambda casts: casts >= 2,
        ),
        inferred=True,
        steps=12,
    ),
    sources=["https://github.com/NVIDIA/apex/issues/297"],
)
