"""Position angles are computed in bf16, and neighbours become equal

Rotary and sinusoidal encodings multiply positions by frequencies with a matmul, which autocast runs
in bf16. Beyond 256, bf16 cannot tell neighbouring integers apart. Nothing overflows; the model just
cannot see where it is. Turn autocast off for that product.
"""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.toy import sgd


def learn(run: Run, angles_of: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Steps:
    head = run.track(nn.Linear(8, 1).to(run.device))
    optimizer = sgd(head, lr=0.2)
    frequencies = 0.5 ** torch.arange(4.0).unsqueeze(0).to(run.device)
    positions = torch.arange(4096.0, 4224.0).unsqueeze(1)
    for x, y in run.batches(positions, positions.sin()):
        optimizer.zero_grad()
        with run.autocast(torch.bfloat16):
            angles = angles_of(x, frequencies)
            loss = mse_loss(head(torch.cat([angles.sin(), angles.cos()], dim=1)), y)
        loss.backward()
        optimizer.step()
        yield loss


def multiplies_under_autocast(run: Run) -> Steps:
    def angles_of(positions: torch.Tensor, frequencies: torch.Tensor) -> torch.Tensor:
        return positions @ frequencies

    yield from learn(run, angles_of)


def multiplies_in_fp32(run: Run) -> Steps:
    def angles_of(positions: torch.Tensor, frequencies: torch.Tensor) -> torch.Tensor:
        with torch.autocast(run.device, enabled=False):
            return positions @ frequencies

    yield from learn(run, angles_of)


CASE = Case(
    Scenario(
        "positions",
        multiplies_under_autocast,
        multiplies_in_fp32,
        cause="precision-loss",
        fix="Compute the position angles with autocast off.",
        expect=symptoms.loss_worse_by(10),
        needs=[needs.bf16],
    ),
    sources=["https://github.com/huggingface/transformers/pull/29285"],
)
