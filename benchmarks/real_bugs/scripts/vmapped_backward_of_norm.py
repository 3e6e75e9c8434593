"""`vmap` of `autograd.grad` fails on a norm layer that ran under autocast.

https://github.com/pytorch/pytorch/issues/184890
"""

import torch
from torch import nn
from verdict import judge, require


def program(amp):
    model = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))
    with torch.autocast("cpu", enabled=amp):
        output = model(torch.randn(5, 3)).flatten()
    rows = torch.eye(5).to(output.dtype)
    torch.vmap(lambda row: torch.autograd.grad(output, list(model.parameters()), row))(rows)


require("torch.vmap")
judge(program, "expected scalar type")
