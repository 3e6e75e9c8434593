"""With sharded parameters, one rank skips a step that the other takes

When each rank's optimizer holds only its own shard, each scaler sees only its own overflows. One
rank skips and halves its scale, the other does neither, and from then on the gradients that they
average are scaled differently. Share the overflow between the ranks before the step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, Symptom
from ampsuite.models.oracle import gradient_of
from ampsuite.models.toy import mlp, overflow_once, regression_data, sgd


def sharded(run: Run, share: Callable[[torch.Tensor], Any]) -> Steps:
    model, rank = run.track(mlp(run)), torch.distributed.get_rank()
    shards = [model[0], model[2]]
    optimizer = sgd(shards[rank])
    scaler = run.scaler(enabled=True)
    overflow_once(model.get_parameter("0.weight"), at=3)
    for x, y in run.batches(*regression_data(seed=rank)):
        model.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        for weight in model.parameters():
            torch.distributed.all_reduce(gradient_of(weight).div_(2))
        own = [gradient_of(weight) for weight in shards[rank].parameters()]
        overflow = 0 * torch.stack([gradient.sum() for gradient in own]).sum()
        share(overflow)
        own[-1] += overflow
        scaler.step(optimizer)
        scaler.update()
        for owner, shard in enumerate(shards):
            for weight in shard.parameters():
                torch.distributed.broadcast(weight.data, owner)
        yield loss


def checks_its_own_shard(run: Run) -> Steps:
    yield from sharded(run, share=lambda overflow: None)


def shares_the_overflow(run: Run) -> Steps:
    yield from sharded(run, share=torch.distributed.all_reduce)


CASE = Case(
    Scenario(
        "own-shard",
        checks_its_own_shard,
        shares_the_overflow,
        cause="ranks-disagree",
        fix="All-reduce the overflow flag before the step, so that every rank skips together.",
        expect=Symptom(
            "half a step is applied, and the ranks end on different scales",
            lambda broken, _: broken.peer is not None and broken.scales != broken.peer.scales,
            in_scale=True,
        ),
        ranks=True,
        steps=12,
    ),
    sources=["https://github.com/facebookresearch/fairscale/pull/179"],
)
