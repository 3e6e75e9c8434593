"""A selective checkpoint fails in backward if its weight's cast was cached

A weight that was used earlier in the region is not cast again. The recomputation starts with an
empty cache and does cast it, and from torch 2.13 the checkpoint refuses an op that it never
recorded. Turn the cache off.
"""

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.toy import regression, sgd


def fit(run: Run, cache_enabled: bool) -> Steps:
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    def saving_products() -> tuple:
        return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

    shared = nn.Sequential(nn.Linear(32, 32), nn.Tanh())
    model, batches = regression(run, shared)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast(cache_enabled=cache_enabled):
            hidden = shared(model[0](x))
            hidden = checkpoint(shared, hidden, use_reentrant=False, context_fn=saving_products)
            loss = mse_loss(model[3](hidden), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def keeps_the_cache(run: Run) -> Steps:
    yield from fit(run, cache_enabled=True)


def turns_the_cache_off(run: Run) -> Steps:
    yield from fit(run, cache_enabled=False)


CASE = Case(
    Scenario(
        "shared-layer",
        keeps_the_cache,
        turns_the_cache_off,
        cause="torch-bug",
        fix="Pass `cache_enabled=False` to autocast.",
        expect={
            "2.5": CORRECT,
            "2.13": Raises(RuntimeError, "not found in storage", "__torch_dispatch__"),
        },
        needs=[needs.torch_from("2.5", "selective checkpoints")],
        steps=12,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/193338"],
)
