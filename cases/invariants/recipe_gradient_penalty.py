"""The gradient penalty recipe gives fp32's second-order gradients

The first gradients are taken from the scaled loss, unscaled by hand, and differentiated again.
"""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Invariant, Run
from ampsuite.models.oracle import fp32_gradients, gradients_of
from ampsuite.models.toy import sgd, smooth_regression


def penalised(loss: torch.Tensor, gradients: Iterable[torch.Tensor]) -> torch.Tensor:
    return loss + torch.stack([gradient.pow(2).sum() for gradient in gradients]).sum().sqrt()


def penalty(run: Run) -> None:
    model, batches = smooth_regression(run)
    (x, y), scaler = next(batches), run.scaler(init_scale=128.0)

    def in_fp32(reference: nn.Module) -> torch.Tensor:
        loss = mse_loss(reference(x), y)
        return penalised(
            loss, torch.autograd.grad(loss, list(reference.parameters()), create_graph=True)
        )

    true = fp32_gradients(model, in_fp32)
    with run.autocast():
        loss = mse_loss(model(x), y)
    scaled = torch.autograd.grad(scaler.scale(loss), list(model.parameters()), create_graph=True)
    with run.autocast():
        loss = penalised(loss, [gradient / scaler.get_scale() for gradient in scaled])
    scaler.scale(loss).backward()
    scaler.step(sgd(model))
    run.check_close("the gradient", gradients_of(model.parameters()), true)


CASE = Case(
    Invariant("norm-penalty", penalty),
    sources=["https://docs.pytorch.org/docs/stable/notes/amp_examples.html"],
)
