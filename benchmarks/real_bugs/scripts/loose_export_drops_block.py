"""Non-strict export leaves an autocast block out of its graph.

https://github.com/pytorch/pytorch/pull/137495
"""

import torch
from verdict import judge, require_release


def program(amp):
    class Block(torch.nn.Module):
        def forward(self, x):
            with torch.autocast("cpu", enabled=amp):
                return x @ x

    x = torch.ones(2, 2)
    exported = torch.export.export(Block(), (x,), strict=False).module()
    assert exported(x).dtype == Block()(x).dtype, "another dtype"


require_release("2.2")  # `strict`
judge(program, "another dtype")
