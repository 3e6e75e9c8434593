"""Position angles are computed in bf16, and neighbours become equal

Rotary and sinusoidal encodings multiply positions by frequencies with a matmul, which autocast runs
in bf16. Beyond 256, bf16 cannot tell neighbouring integers apart. Nothing overflows; the model just
cannot see where it is. Turn autocast off for that product.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import sgd


class Encoding(nn.Module):
    frequencies: torch.Tensor

    def __init__(self, around_product: Callable[[], Any]) -> None:
        super().__init__()
        self.around_product = around_product
        self.register_buffer("frequencies", 0.5 ** torch.arange(4.0).unsqueeze(0))

    def forward(self, positions: torch.Tensor) -> torch.Tensor:
        with self.around_product():
            angles = positions @ self.frequencies
        return torch.cat([angles.sin(), angles.cos()], dim=1)


def learn(run: Run, encoding: Encoding) -> Steps:
    model = run.track(nn.Sequential(encoding, nn.Linear(8, 1)).to(run.device))
    positions = torch.arange(4096.0, 4224.0).unsqueeze(1)
    run.dtype = torch.bfloat16 if run.scaling else run.dtype
    batches = run.batches(positions, positions.sin())
    yield from train(run, model, batches, sgd(model, lr=0.2), run.scaler(enabled=False))


def multiplies_under_autocast(run: Run) -> Steps:
    yield from learn(run, Encoding(contextlib.nullcontext))


def multiplies_in_fp32(run: Run) -> Steps:
    yield from learn(run, Encoding(lambda: torch.autocast(run.device, enabled=False)))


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
