"""Autocast does not cast for attention on jagged nested tensors.

https://github.com/pytorch/pytorch/pull/132835
"""

import torch
from verdict import judge, require_release


def program(mixed):
    parts = [torch.randn(length, 2, 8) for length in (3, 5)]
    keys = torch.nested.nested_tensor(parts, layout=torch.jagged)
    query = keys.to(torch.bfloat16) if mixed else keys
    query, keys = query.transpose(1, 2), keys.transpose(1, 2)
    with torch.autocast("cpu", enabled=mixed):
        torch.nn.functional.scaled_dot_product_attention(query, keys, keys)


require_release("2.3")  # jagged attention on the CPU
judge(program, "same dtype")
