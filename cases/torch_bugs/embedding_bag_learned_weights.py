"""`EmbeddingBag` refuses `per_sample_weights` that a layer computed under autocast

They come out of a `Linear` in 16 bits, and the table is fp32. The kernel wants one dtype, and
autocast has no rule for it. Make the weights fp32.
"""

from collections.abc import Callable

import torch
from torch import nn

from ampsuite.case import Case, Raises, Run, Scenario, Steps
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


class GatedBag(nn.Module):
    """Each feature says how much of one item goes into the bag."""

    def __init__(self, cast: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.bag, self.cast = nn.EmbeddingBag(32, 32, mode="sum"), cast

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        items, gates = torch.arange(32, device=x.device).repeat(len(x), 1), x.tanh() / 4
        return self.bag(items, per_sample_weights=self.cast(gates))


def leaves_it_to_autocast(run: Run) -> Steps:
    model, batches = regression(run, GatedBag(cast=lambda gates: gates))
    yield from train(run, model, batches, sgd(model), run.scaler())


def casts_the_weights(run: Run) -> Steps:
    model, batches = regression(run, GatedBag(cast=lambda gates: gates.float()))
    yield from train(run, model, batches, sgd(model), run.scaler())


CASE = Case(
    Scenario(
        "gated",
        leaves_it_to_autocast,
        casts_the_weights,
        cause="torch-bug",
        fix="Call `.float()` on `per_sample_weights`.",
        expect=Raises(RuntimeError, "to have the same type|expected scalar type", "embedding_bag"),
        steps=12,
    ),
    sources=["found here"],
)
