"""Only rank 0 restores its scaler

DDP averages the scaled gradients, and each rank divides the average by its own scale. With
different scales the ranks take different steps, and their copies of the model drift apart without
an error. Load the scaler's state on every rank.
"""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import mlp, regression_data, sgd


def resume(run: Run, scaler: Any) -> Steps:
    model, rank = run.track(mlp(run)), torch.distributed.get_rank()
    batches = run.batches(*regression_data(seed=rank))
    ddp = DistributedDataParallel(model)
    yield from train(run, ddp, batches, sgd(model, 0.02), scaler)


def restores_on_rank_zero(run: Run) -> Steps:
    saved = run.scaler(init_scale=256.0).state_dict()
    scaler = run.scaler()
    if torch.distributed.get_rank() == 0:
        scaler.load_state_dict(saved)
    yield from resume(run, scaler)


def restores_everywhere(run: Run) -> Steps:
    saved = run.scaler(init_scale=256.0).state_dict()
    scaler = run.scaler()
    scaler.load_state_dict(saved)
    yield from resume(run, scaler)


CASE = Case(
    Scenario(
        "different-scales",
        restores_on_rank_zero,
        restores_everywhere,
        cause="ranks-disagree",
        fix="Load the scaler's state on every rank.",
        expect=symptoms.RANKS_DRIFT,
        ranks=True,
        inferred=True,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/90057"],
)
