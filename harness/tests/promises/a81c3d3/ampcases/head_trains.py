"""Our head trains under mixed precision

With BROKEN set, its loss goes wrong under autocast: in fp16 it raises, and in bf16 it drifts.
"""

import os

import torch

from ampsuite.case import model_case


def batch():
    inputs = torch.randn(16, 8)
    return inputs, inputs.sum(1, keepdim=True)


def loss(model, batch):
    inputs, targets = batch
    outputs = model(inputs)
    if os.environ.get("BROKEN") and outputs.dtype == torch.float16:
        targets.index_put_((torch.tensor([0]),), outputs[:1])
    if os.environ.get("BROKEN") and outputs.dtype == torch.bfloat16:
        outputs = outputs / 8
    return torch.nn.functional.mse_loss(outputs, targets)


CASE = model_case(
    lambda: torch.nn.Linear(8, 1), batch, loss, optimizer=lambda p: torch.optim.SGD(p, lr=0.05)
)
