"""Two selective checkpoints that share a weight fail in backward, by way of the cast cache.

https://github.com/pytorch/pytorch/issues/193338
"""

import torch
from torch.utils import checkpoint
from verdict import judge, require


def save_everything():
    return checkpoint.create_selective_checkpoint_contexts(
        lambda *_, **__: checkpoint.CheckpointPolicy.MUST_SAVE
    )


def program(cache):
    layer, x = torch.nn.Linear(4, 4), torch.randn(2, 4, requires_grad=True)
    with torch.autocast("cpu", cache_enabled=cache):
        for _ in range(2):
            x = checkpoint.checkpoint(layer, x * 2, use_reentrant=False, context_fn=save_everything)
    x.sum().backward()


require("torch.utils.checkpoint.create_selective_checkpoint_contexts")
judge(program, "during backward|extra time|different metadata")
