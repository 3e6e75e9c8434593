"""Fused AdamW fails after `ShardedGradScaler.unscale_`

FSDP's scaler makes its overflow flag with shape [1], where the plain scaler's has none. After
`unscale_`, as for clipping, fused AdamW is handed that flag and cannot subtract it from its step
counts. Use the unfused optimizer.

The report has a flag of the wrong shape under FSDP. That `unscale_` made it is inferred.
"""

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.loop import start_group_of_one
from ampsuite.models.toy import regression


def fit(run: Run, fused: bool) -> Steps:
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    start_group_of_one(run.device)
    model, batches = regression(run)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused)
    scaler = ShardedGradScaler(run.device, init_scale=1024.0, enabled=run.scaling)
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        yield loss


def uses_fused_adamw(run: Run) -> Steps:
    yield from fit(run, fused=True)


def uses_plain_adamw(run: Run) -> Steps:
    yield from fit(run, fused=False)


CASE = Case(
    Scenario(
        "after-unscale",
        uses_fused_adamw,
        uses_plain_adamw,
        cause="torch-bug",
        fix="Build AdamW with `fused=False`.",
        expect=Raises(RuntimeError, "doesn't match the broadcast shape", "_fused_adamw?"),
        needs=[needs.torch_from("2.4", "fused AdamW with a sharded scaler on any device")],
        inferred=True,
        steps=12,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/140514"],
)
