"""With the weights stored in bf16, those near 1 never move

Next to 1, bf16's values are a 256th or a 128th apart. Adam moves a weight by about the learning
rate, so at 0.001 the sum rounds back to 1 on every step. Smaller weights do move and the loss
falls, which hides that the norm layers never train. Keep the weights in fp32.
"""

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.toy import adam, regression


class RootMeanSquareNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(32))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.weight * x * x.square().mean(dim=1, keepdim=True).rsqrt()


def fit(run: Run, weights_dtype: torch.dtype) -> Steps:
    model, batches = regression(run, RootMeanSquareNorm())
    model.to(weights_dtype)
    optimizer = adam(model, lr=0.001)
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast(torch.bfloat16):
            loss = mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        yield loss
    run.note(share_of_norm_weights_moved=(model.get_parameter("1.weight") != 1).float().mean())


def stores_bf16_weights(run: Run) -> Steps:
    yield from fit(run, weights_dtype=torch.bfloat16)


def stores_fp32_weights(run: Run) -> Steps:
    yield from fit(run, weights_dtype=torch.float32)


CASE = Case(
    Scenario(
        "norm-weights",
        stores_bf16_weights,
        stores_fp32_weights,
        cause="precision-loss",
        fix="Keep the weights in fp32, and let autocast cast them to bf16.",
        expect=symptoms.noted(
            "the loss falls, and the norm layer's weights stay at 1",
            "share_of_norm_weights_moved",
            lambda share: share == 0,
        ),
        needs=[needs.bf16],
        steps=64,
    ),
    sources=["https://github.com/vllm-project/speculators/issues/765"],
)
