"""fp16 autocast nested in bf16 raises on a layer that both use

The cache of cast weights is keyed by the weight alone, not by the dtype. The inner region is handed
the outer one's bf16 copy, and its fp16 input does not match. Turn the cache off inside.
"""

from typing import Any

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.toy import regression, sgd


def fit(run: Run, **inner: Any) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast(torch.bfloat16):
            coarse = model(x)
            with run.autocast(torch.float16, **inner):
                fine = model(x)
        loss = mse_loss((coarse.float() + fine.float()) / 2, y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def shares_the_cache(run: Run) -> Steps:
    yield from fit(run)


def turns_the_cache_off(run: Run) -> Steps:
    yield from fit(run, cache_enabled=False)


CASE = Case(
    Scenario(
        "shared-layer",
        shares_the_cache,
        turns_the_cache_off,
        cause="stale-autocast-cache",
        fix="Pass `cache_enabled=False` to the inner autocast region.",
        expect=symptoms.mixed_dtypes("forward"),
        needs=[needs.bf16, needs.torch_from("2.2", "fp16 autocast", only_on="cpu")],
        steps=12,
    ),
    sources=["found here"],
)
