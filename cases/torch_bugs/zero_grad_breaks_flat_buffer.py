"""`zero_grad()` sets gradients to None, and cuts a flat buffer loose

Some libraries keep all weights and all gradients in two flat tensors, and optimize those. Backward
writes into views of the flat gradient. From torch 2.0 `zero_grad()` drops that tensor instead of
zeroing it, and the scaler finds no gradient. Pass `set_to_none=False`.
"""

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import CORRECT, Case, Run, Scenario, Steps, symptoms
from ampsuite.models.toy import regression


def flatten(model: nn.Module) -> torch.Tensor:
    flat = nn.utils.parameters_to_vector(model.parameters()).detach().requires_grad_()
    flat.grad = torch.zeros_like(flat)
    sizes = [weight.numel() for weight in model.parameters()]
    parts = zip(model.parameters(), flat.data.split(sizes), flat.grad.split(sizes), strict=True)
    for weight, values, gradient in parts:
        weight.data, weight.grad = values.view_as(weight), gradient.view_as(weight)
    return flat


def fit(run: Run, **clearing: bool) -> Steps:
    model, batches = regression(run)
    optimizer = torch.optim.SGD([flatten(model)], lr=0.05)
    scaler = run.scaler()
    for x, y in batches:
        optimizer.zero_grad(**clearing)
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def takes_the_default(run: Run) -> Steps:
    yield from fit(run)


def keeps_the_tensor(run: Run) -> Steps:
    yield from fit(run, set_to_none=False)


CASE = Case(
    Scenario(
        "flat-parameters",
        takes_the_default,
        keeps_the_tensor,
        cause="optimizer-params-replaced",
        fix="Call `zero_grad(set_to_none=False)`.",
        expect={"1.13": CORRECT, "2.0": symptoms.NO_CHECKS_FOR_OPTIMIZER},
        inferred=True,
        steps=12,
    ),
    sources=["https://github.com/JDAI-CV/fast-reid/issues/700"],
)
