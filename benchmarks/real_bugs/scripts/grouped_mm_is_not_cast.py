"""Autocast does not cast the operands of the grouped matmul.

https://github.com/pytorch/pytorch/issues/174763
"""

import torch
from verdict import judge, require


def program(mixed):
    tokens = torch.randn(16, 16, dtype=torch.float32 if mixed else torch.bfloat16)
    experts = torch.randn(2, 16, 32, dtype=torch.bfloat16)
    ends = torch.tensor([8, 16], dtype=torch.int32)
    with torch.autocast("cpu"):
        torch.nn.functional.grouped_mm(tokens, experts, offs=ends)


require("torch.nn.functional.grouped_mm")
judge(program, "same dtype")
