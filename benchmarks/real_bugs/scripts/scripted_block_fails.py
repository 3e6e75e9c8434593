"""A scripted convolution fails on mixed dtypes inside an autocast block.

https://github.com/pytorch/pytorch/issues/140279
"""

import torch
from verdict import judge, require


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(2, 2, 3)

    def forward(self, x):
        with torch.autocast(device_type="cpu", enabled=True):
            return self.conv(x)


def program(scripted):
    (torch.jit.script(Block()) if scripted else Block())(torch.randn(1, 2, 5, 5))


require("torch.jit.script")
judge(program, "bias type")
