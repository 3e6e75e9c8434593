"""`torch.func.linearize` fails on a mixed-precision model that `jvp` takes.

https://github.com/pytorch/pytorch/issues/172383
"""

import torch
from torch import nn
from verdict import judge, require_release


def program(linearized):
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8).half())
    weights, x = dict(model.named_parameters()), torch.randn(4, 8).half()
    tangents = {name: torch.ones_like(weight) for name, weight in weights.items()}

    def forward(weights):
        return torch.func.functional_call(model, weights, (x,))

    with torch.autocast("cpu", dtype=torch.float16):
        if linearized:
            result = torch.func.linearize(forward, weights)[1](tangents)
        else:
            result = torch.func.jvp(forward, (weights,), (tangents,))[1]
    assert result.isfinite().all(), "not finite"


require_release("2.3")  # fp16 layers on the CPU
judge(program, "not finite|dtype")
