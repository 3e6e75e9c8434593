"""`MultiheadAttention` refuses an fp32 mask under CPU autocast

In torch 2.0 and 2.1 the CPU's autocast does not cover `scaled_dot_product_attention`, so a 16-bit
query meets the usual fp32 causal mask. Pass a boolean mask.
"""

import torch
from torch import nn

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.loop import train_without_scaler
from ampsuite.models.toy import regression, sgd


class Attend(nn.Module):
    def __init__(self, mask: torch.Tensor) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 2)
        self.register_buffer("mask", mask)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.unsqueeze(1)
        return (
            x + self.attention(rows, rows, rows, attn_mask=self.mask, need_weights=False)[0][:, 0]
        )


def future() -> torch.Tensor:
    return torch.ones(32, 32).triu(1)


def passes_a_float_mask(run: Run) -> Steps:
    model, batches = regression(run, Attend(future() * -1e4))
    yield from train_without_scaler(run, model, batches, sgd(model))


def passes_a_boolean_mask(run: Run) -> Steps:
    model, batches = regression(run, Attend(future().bool()))
    yield from train_without_scaler(run, model, batches, sgd(model))


CASE = Case(
    Scenario(
        "causal-mask",
        passes_a_float_mask,
        passes_a_boolean_mask,
        cause="torch-bug",
        fix="Pass a boolean mask instead of a float one.",
        expect={
            "1.13": CORRECT,
            "2.0": Raises(
                RuntimeError, "Expected attn_mask dtype to be bool", "multi_head_attention_forward"
            ),
            "2.2": CORRECT,
        },
        needs=[needs.cpu],
        steps=12,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/99012"],
)
