"""Attention with `causal_lower_right` refuses mixed dtypes under autocast

The bias takes over the call, and compares the dtypes of query, key and value before autocast has
seen them. A 16-bit query and fp32 keys are refused, though they are cast under the same mask as a
tensor. Cast them yourself.
"""

import torch
from torch import nn

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


class AttendsToPrefix(nn.Module):
    """The rows of a batch are a sequence, which follows a learned prefix."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.prefix, self.dtype = nn.Parameter(torch.randn(8, 32)), dtype

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        from torch.nn.attention.bias import causal_lower_right

        keys = torch.cat([self.prefix, x.float()]).to(self.dtype)[None, None]
        mask = causal_lower_right(len(x), len(self.prefix) + len(x))
        return x + nn.functional.scaled_dot_product_attention(x[None, None], keys, keys, mask)[0, 0]


def leaves_it_to_autocast(run: Run) -> Steps:
    model, batches = regression(run, AttendsToPrefix(torch.float32))
    yield from train(run, model, batches, sgd(model), run.scaler())


def casts_by_hand(run: Run) -> Steps:
    model, batches = regression(run, AttendsToPrefix(run.dtype))
    yield from train(run, model, batches, sgd(model), run.scaler())


CASE = Case(
    Scenario(
        "fp32-keys",
        leaves_it_to_autocast,
        casts_by_hand,
        cause="torch-bug",
        fix="Cast the keys and values to the query's dtype yourself.",
        expect=Raises(ValueError, "to have the same dtype", "_validate_sdpa_input"),
        needs=[needs.torch_from("2.3", "`causal_lower_right`"), needs.cpu],
        steps=12,
    ),
    sources=["found here"],
)
