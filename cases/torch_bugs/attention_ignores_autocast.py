"""The self-attention fast path ignores CPU autocast

In eval mode, `MultiheadAttention` takes a fused path when query, key and value are one tensor. Up
to torch 2.1 autocast does not cast for that path as a whole, only for some ops inside it, and it
fails on mixed dtypes. Passing a copy as the query avoids the path.
"""

from collections.abc import Callable

import torch
from torch import nn

from ampsuite.case import CORRECT, Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train_without_scaler
from ampsuite.models.toy import regression, sgd


def fit(run: Run, query_from: Callable[[torch.Tensor], torch.Tensor]) -> Steps:
    model, batches = regression(run)
    yield from train_without_scaler(run, model, batches, sgd(model))
    attention, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 4, 8)
    with torch.no_grad(), run.autocast():
        run.note(output_dtype=attention(query_from(x), x, x, need_weights=False)[0].dtype)


def passes_one_tensor(run: Run) -> Steps:
    yield from fit(run, query_from=lambda x: x)


def passes_a_copy(run: Run) -> Steps:
    yield from fit(run, query_from=torch.clone)


CASE = Case(
    Scenario(
        "eval",
        passes_one_tensor,
        passes_a_copy,
        cause="torch-bug",
        fix="Pass a copy of the tensor as the query, which avoids the fast path.",
        expect={
            "1.13": symptoms.mixed_dtypes("forward"),
            "2.2": CORRECT,
        },
        needs=[needs.cpu],
        steps=8,
    ),
    sources=["https://github.com/pytorch/pytorch/pull/107674"],
)
