"""The recipe for several models, losses and optimizers treats each optimizer by itself

Both losses reach both models. Each optimizer skips only for its own overflow, and one `update()`
backs off once, for either or both. An optimizer that was only unscaled counts too.
"""

import itertools

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Invariant, Run
from ampsuite.models.oracle import (
    backward_with,
    fp32_gradients,
    gradients_of,
    new_weights,
    plant_overflow,
)
from ampsuite.models.toy import regression_data, sgd, smooth_mlp


def two_of_each(run: Run) -> None:
    models = nn.ModuleList([smooth_mlp(run) for _ in range(2)])
    optimizers, (x, y) = [sgd(model) for model in models], next(run.batches(*regression_data()))

    def losses(pair: nn.ModuleList) -> list[torch.Tensor]:
        a, b = pair[0](x), pair[1](x)
        return [mse_loss(2 * a + 3 * b, y), mse_loss(3 * a - 5 * b, y)]

    scaler = run.scaler(init_scale=128.0)
    for overflows in itertools.product([False, True], repeat=2):
        true, scale = (
            fp32_gradients(models, lambda reference: sum(losses(reference))),
            scaler.get_scale(),
        )
        before = [model.get_parameter("0.weight").detach().clone() for model in models]
        models.zero_grad()
        with run.autocast():
            first, second = losses(models)
        scaler.scale(first).backward(retain_graph=True)
        scaler.scale(second).backward()
        for model in itertools.compress(models, overflows):
            plant_overflow(model.get_parameter("0.bias"))
        scaler.unscale_(optimizers[0])
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        skipped = tuple(
            model.get_parameter("0.weight").equal(old)
            for model, old in zip(models, before, strict=True)
        )
        run.check("which were skipped", skipped, overflows)
        run.check("the scale", scaler.get_scale(), scale / 2 if any(overflows) else scale)
        if not any(overflows):
            run.check_close("the gradients", gradients_of(models.parameters()), true)


def unscaled_only(run: Run) -> None:
    scaler, weights = run.scaler(), new_weights(run, 2, 2, 2)
    optimizers = [torch.optim.SGD([weight], lr=0.1) for weight in weights]
    for overflowed in range(3):
        backward_with(scaler, weights)
        plant_overflow(weights[overflowed])
        scaler.step(optimizers[0])
        scaler.unscale_(optimizers[1])
        scaler.step(optimizers[2])
        scaler.update()
        run.check(
            f"the scale, with an overflow in optimizer {overflowed}",
            scaler.get_scale(),
            512.0 / 2**overflowed,
        )


CASE = Case(
    Invariant("two-of-each", two_of_each),
    Invariant("unscaled-only", unscaled_only),
    sources=["https://docs.pytorch.org/docs/stable/notes/amp_examples.html"],
)
