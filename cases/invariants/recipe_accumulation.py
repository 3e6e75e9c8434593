"""The accumulation recipe gives the gradient of the whole batch

The scale holds still across micro-batches, however short the growth interval, and an overflow in
any one of them skips the step.
"""

from torch.nn.functional import mse_loss

from ampsuite.case import Case, Invariant, Run
from ampsuite.models.oracle import fp32_gradients, gradients_of, squared_error, weights_of
from ampsuite.models.toy import overflow_once, regression_data, sgd, smooth_mlp


def accumulates(run: Run) -> None:
    model, (x, y) = smooth_mlp(run), (each.to(run.device) for each in regression_data())
    optimizer = sgd(model)
    scaler = run.scaler(growth_interval=1)
    overflow_once(model.get_parameter("0.weight"), at=5)
    for overflows, scale in ((False, 2048.0), (True, 1024.0), (False, 2048.0)):
        true, before = fp32_gradients(model, squared_error, x, y), weights_of(model.parameters())
        optimizer.zero_grad()
        for inputs, targets in zip(x.chunk(4), y.chunk(4), strict=True):
            with run.autocast():
                loss = mse_loss(model(inputs), targets) / 4
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        run.check("the scale", scaler.get_scale(), scale)
        if overflows:
            run.check("weights after an overflow", weights_of(model.parameters()), before)
        else:
            run.check_close("the gradient", gradients_of(model.parameters()), true)


CASE = Case(
    Invariant("four-micro-batches", accumulates),
    sources=["https://docs.pytorch.org/docs/stable/notes/amp_examples.html"],
)
