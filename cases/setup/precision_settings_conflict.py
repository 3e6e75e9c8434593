"""One setting loads the model in bf16, and another asks for fp16 autocast

A model's configuration and a trainer's flag are set apart. Products are then fp16, while what
autocast leaves alone, such as an embedding, stays bf16. An op that takes the wider of its operands
knows no wider of these two, and refuses. Name one 16-bit dtype everywhere.

The op here is `cat`, for which only the CPU's autocast has such a rule, so this runs on the CPU.
"""

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.toy import regression, sgd


def fit(run: Run, autocast_dtype: torch.dtype) -> Steps:
    model, batches = regression(run)
    table = nn.Embedding(1, 32).requires_grad_(False).to(run.device, torch.bfloat16)
    optimizer = sgd(model)
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast(autocast_dtype):
            tokens = torch.cat([table.weight, model[0](x)])
            loss = mse_loss(model[2](tokens.relu())[1:], y)
        loss.backward()
        optimizer.step()
        yield loss


def asks_for_fp16(run: Run) -> Steps:
    yield from fit(run, autocast_dtype=torch.float16)


def asks_for_bf16(run: Run) -> Steps:
    yield from fit(run, autocast_dtype=torch.bfloat16)


CASE = Case(
    Scenario(
        "two-16-bit-dtypes",
        asks_for_fp16,
        asks_for_bf16,
        cause="precision-settings-conflict",
        fix="Ask autocast for bf16, the dtype that the model was loaded in.",
        expect=Raises(RuntimeError, "Unexpected floating ScalarType", "fit"),
        needs=[needs.cpu, needs.fp16, needs.bf16],
        steps=12,
    ),
)
