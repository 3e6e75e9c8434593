"""Fused SGD on the CPU leaves 16-bit weights unchanged

From torch 2.4 to 2.13 the vectorised part of the CPU's fused SGD kernel never stores its result for
fp16 or bf16 parameters. A tensor of 64 elements has no other part, so none of them moves. Use the
unfused optimizer.
"""

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import CORRECT, Case, Run, Scenario, Steps, needs, symptoms

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def fit(run: Run, fused: bool) -> Steps:
    dtype = DTYPES[run.variant] if run.scaling else torch.float32
    weight = run.track(torch.zeros(64, dtype=dtype, requires_grad=True))
    optimizer = torch.optim.SGD([weight], lr=4.0, fused=fused)
    for _ in range(run.steps):
        optimizer.zero_grad()
        loss = mse_loss(weight.float(), torch.linspace(-1, 1, 64))
        loss.backward()
        optimizer.step()
        yield loss


def uses_fused_sgd(run: Run) -> Steps:
    yield from fit(run, fused=True)


def uses_plain_sgd(run: Run) -> Steps:
    yield from fit(run, fused=False)


CASE = Case(
    Scenario(
        "64-weights",
        uses_fused_sgd,
        uses_plain_sgd,
        cause="torch-bug",
        fix="Build SGD with `fused=False`.",
        expect={"2.4": symptoms.NO_WEIGHT_MOVES, "2.14": CORRECT},
        variants=list(DTYPES),
        needs=[needs.cpu, needs.fused("SGD")],
        steps=16,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/191763"],
)
