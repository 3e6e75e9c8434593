"""Under DDP the ranks share gradients, overflows and the scale

The gradient is that of both ranks' data together, with or without `no_sync`, and an overflow on one
rank makes both skip.
"""

import contextlib
import math

import torch
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from ampsuite.case import Case, Invariant, Run
from ampsuite.models.oracle import fp32_gradients, gradients_of, squared_error, weights_of
from ampsuite.models.toy import regression_data, sgd, smooth_mlp


def agree(run: Run) -> None:
    rank, model = torch.distributed.get_rank(), smooth_mlp(run)
    ddp, optimizer, scaler = (
        DistributedDataParallel(model),
        sgd(model),
        run.scaler(growth_interval=2),
    )
    x, y = (each.to(run.device) for each in regression_data())
    for step, scale in enumerate([1024.0, 2048.0, 1024.0, 1024.0, 2048.0]):
        true, before = fp32_gradients(model, squared_error, x, y), weights_of(model.parameters())
        optimizer.zero_grad()
        for part, syncing in ((rank, ddp.no_sync()), (rank + 2, contextlib.nullcontext())):
            with syncing:
                with run.autocast():
                    loss = mse_loss(ddp(x.chunk(4)[part]), y.chunk(4)[part]) / 2
                scaler.scale(loss * math.inf if (step, part) == (2, 1) else loss).backward()
        scaler.step(optimizer)
        scaler.update()
        run.check(f"the scale after step {step}", scaler.get_scale(), scale)
        if step == 2:
            run.check("weights after rank 1 overflowed", weights_of(model.parameters()), before)
        else:
            run.check_close("the gradient", gradients_of(model.parameters()), true)


CASE = Case(
    Invariant("two-ranks", agree, ranks=True),
    sources=["https://docs.pytorch.org/docs/stable/notes/amp_examples.html"],
)
