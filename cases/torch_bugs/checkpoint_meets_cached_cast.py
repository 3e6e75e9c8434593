"""A checkpoint recomputes other tensors than it saved, after a `no_grad` pass

The `no_grad` pass leaves weights without a graph in autocast's cache. The checkpointed pass uses
them, and saves only what the input's gradient needs. Its recomputation casts the weights anew and
saves more, so the two no longer match. Where their shapes happen to agree, nothing raises and the
gradients are wrong. Turn the cache off.

The report has this error under autocast. That a `no_grad` pass set it off is inferred.
"""

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps
from ampsuite.models.toy import regression, sgd


def fit(run: Run, cache_enabled: bool) -> Steps:
    block = nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 32))
    model, batches = regression(run, block)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast(cache_enabled=cache_enabled):
            hidden = model[0](x)
            with torch.no_grad():
                block(hidden)
            loss = mse_loss(model[3](checkpoint(block, hidden, use_reentrant=False)), y)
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
        "non-reentrant",
        keeps_the_cache,
        turns_the_cache_off,
        cause="torch-bug",
        fix="Pass `cache_enabled=False` to autocast.",
        expect={
            "1.13": Raises(RuntimeError, "list index out of range", "backward"),
            "2.0": Raises(IndexError, "list index out of range", "inner_pack"),
            "2.1": Raises(RuntimeError, "different metadata", "check_recomputed_tensors_match"),
            "2.11": CORRECT,
        },
        inferred=True,
        steps=12,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/141896"],
)
