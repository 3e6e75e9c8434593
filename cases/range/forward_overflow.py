"""Attention scores overflow fp16 before they are scaled down

`q @ k.T` is over 65504 although the result, divided by the root of the width, would fit. The scores
become inf and the softmax NaN. No loss scale helps, since the overflow is in the forward pass.
Scale the query first, or use bf16.
"""

from collections.abc import Callable

import torch
from torch import nn

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


class Attention(nn.Module):
    """Mixes a batch's rows, with keys as large as some pretrained models have."""

    def __init__(self, scores: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.scores = scores

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        keys = (400 * nn.functional.normalize(x.detach().float(), dim=1)).to(x.dtype)
        return self.scores(keys, keys).softmax(dim=1) @ x


def scales_the_scores(run: Run) -> Steps:
    model, batches = regression(run, Attention(lambda q, k: (q @ k.T) / 32**0.5))
    scaler = run.scaler()
    yield from train(run, model, batches, sgd(model), scaler)


def scales_the_query(run: Run) -> Steps:
    model, batches = regression(run, Attention(lambda q, k: (q / 32**0.5) @ k.T))
    scaler = run.scaler()
    yield from train(run, model, batches, sgd(model), scaler)


CASE = Case(
    Scenario(
        "attention-scores",
        scales_the_scores,
        scales_the_query,
        cause="forward-overflow",
        fix="Scale the query before the product instead of scaling the scores after it.",
        expect=symptoms.SCALE_COLLAPSES,
        needs=[needs.fp16],
    ),
    sources=["https://github.com/ultralytics/ultralytics/pull/24990"],
)
