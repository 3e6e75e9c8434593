"""A frozen `TransformerEncoder` fails under CPU autocast

In eval mode and under `no_grad` the encoder takes a fused fast path. That path steps aside for
CUDA's autocast but does not ask about the CPU's, and ends up mixing dtypes. Torch 2.6 fixed the
plain case; with a padding mask it still fails. Run the frozen encoder with autocast off.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ampsuite.case import CORRECT, Case, Outcome, Run, Scenario, Steps, needs, symptoms
from ampsuite.compat.api import at_least
from ampsuite.models.loop import train
from ampsuite.models.toy import regression_data, sgd


class Frozen(nn.Module):
    def __init__(self, padded: bool, around_encoder: Callable[[], Any]) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 1).eval(), nn.Linear(8, 1)
        self.padded, self.around_encoder = padded, around_encoder

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = torch.stack([x, x, x], dim=1)
        padding = torch.tensor([False, False, True]).expand(len(x), 3) if self.padded else None
        with torch.no_grad(), self.around_encoder():
            features = self.encoder(tokens, src_key_padding_mask=padding)
        return self.head(features[:, 0])


def fit(run: Run, around_encoder: Callable[[], Any]) -> Steps:
    model = run.track(Frozen(run.variant == "padded", around_encoder))
    scaler = run.scaler()
    yield from train(run, model, run.batches(*regression_data()), sgd(model.head), scaler)


def encodes_under_autocast(run: Run) -> Steps:
    yield from fit(run, around_encoder=contextlib.nullcontext)


def encodes_in_fp32(run: Run) -> Steps:
    yield from fit(run, around_encoder=lambda: torch.autocast("cpu", enabled=False))


def expected(run: Run) -> Outcome:
    return (
        CORRECT if run.variant == "plain" and at_least("2.6") else symptoms.mixed_dtypes("forward")
    )


CASE = Case(
    Scenario(
        "eval",
        encodes_under_autocast,
        encodes_in_fp32,
        cause="torch-bug",
        fix="Run the frozen encoder with autocast off.",
        expect=expected,
        variants=["plain", "padded"],
        needs=[needs.cpu],
        steps=12,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/132613"],
)
