"""FSDP2's mixed precision breaks if its first forward pass ran with frozen weights.

https://github.com/pytorch/pytorch/issues/186998
"""

import torch
from torch import distributed
from verdict import judge, require_release


def program(frozen_at_first):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    layer, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    fully_shard(layer, mesh=distributed.init_device_mesh("cpu", (1,)), mp_policy=policy)
    layer.requires_grad_(not frozen_at_first)
    layer(x)
    layer.reshard()
    layer.requires_grad_(True)
    layer(x).sum().backward()


require_release("2.7")  # `fully_shard` on the CPU
distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
judge(program, "assign a gradient with dtype")
