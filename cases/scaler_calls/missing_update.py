"""A hand-written skip jumps over `update()`

After `unscale_()` the scaler waits for `update()`. A `continue` on a bad gradient norm leaves it
waiting, and the next iteration's `unscale_()` raises, one step away from the fault. With no
`update()` at all, the second `step()` raises. Call `update()` on every path that unscaled.
"""

from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.toy import overflow_once, regression, sgd


def skips_without_update(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    overflow_once(model.get_parameter("0.weight"), at=5)
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if not clip_grad_norm_(model.parameters(), 10.0).isfinite():
            continue
        scaler.step(optimizer)
        scaler.update()
        yield loss


def updates_on_both_paths(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    overflow_once(model.get_parameter("0.weight"), at=5)
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if not clip_grad_norm_(model.parameters(), 10.0).isfinite():
            scaler.update()
            continue
        scaler.step(optimizer)
        scaler.update()
        yield loss


def never_updates(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        yield loss


def updates(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


CASE = Case(
    Scenario(
        "skip-path",
        skips_without_update,
        updates_on_both_paths,
        cause="missing-update",
        fix="Call `scaler.update()` before the `continue` too.",
        expect=symptoms.ALREADY_UNSCALED,
    ),
    Scenario(
        "left-out",
        never_updates,
        updates,
        cause="missing-update",
        fix="Call `scaler.update()` after `scaler.step()`.",
        expect=symptoms.ALREADY_STEPPED,
    ),
    sources=[
        "https://github.com/espnet/espnet/pull/2362",
        "https://github.com/Azure/MS-AMP/pull/45",
    ],
)
