"""`AdaptiveLogSoftmaxWithLoss` fails under autocast

It makes its result in the dtype of its input, and copies log-probabilities into that in place,
where autocast does not cast. On the CPU those are 16-bit, so an fp32 input fails. The report is of
CUDA, where they are fp32 and a 16-bit input fails. Run the layer in fp32, with autocast off.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.loop import train
from ampsuite.models.toy import regression_data, sgd


def fit(run: Run, score: Callable[..., torch.Tensor]) -> Steps:
    inputs, values = regression_data()
    words = torch.bucketize(values.flatten(), torch.tensor([0.0, 1.0]))
    head = run.track(nn.AdaptiveLogSoftmaxWithLoss(8, 3, cutoffs=[1], div_value=1.0))
    batches = run.batches(inputs, words)
    optimizer = sgd(head, lr=1.0)
    scaler = run.scaler()
    yield from train(run, nn.Identity(), batches, optimizer, scaler, partial(score, head))


def scores_under_autocast(run: Run) -> Steps:
    def score(head: nn.Module, features: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return head(features, target).loss

    yield from fit(run, score)


def scores_in_fp32(run: Run) -> Steps:
    def score(head: nn.Module, features: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=False):
            return head(features.float(), target).loss

    yield from fit(run, score)


CASE = Case(
    Scenario(
        "fp32-features",
        scores_under_autocast,
        scores_in_fp32,
        cause="torch-bug",
        fix="Call the layer with autocast off, on fp32 features.",
        expect=Raises(RuntimeError, "self and source expected to have the same dtype", "forward"),
        needs=[needs.cpu],
        steps=12,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/44724"],
)
