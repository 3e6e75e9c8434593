"""The clipping recipe gives fp32's clipped step

After `unscale_()` the norm is the true one, and `step()` applies the clipped gradients as they are.
"""

from itertools import islice

import torch
from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_

from ampsuite.case import Case, Invariant, Run
from ampsuite.models.oracle import fp32_gradients, squared_error, weights_of
from ampsuite.models.toy import sgd, smooth_regression


def clips(run: Run) -> None:
    model, batches = smooth_regression(run)
    optimizer, scaler = sgd(model, lr=1.0), run.scaler()
    for x, y in islice(batches, 3):
        true = fp32_gradients(model, squared_error, x, y)
        norm = torch.cat([gradient.flatten() for gradient in true]).norm()
        before = weights_of(model.parameters())
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        run.check_close("the norm", [clip_grad_norm_(model.parameters(), 0.1)], [norm])
        scaler.step(optimizer)
        scaler.update()
        taken = [old - new for old, new in zip(before, model.parameters(), strict=True)]
        run.check_close("the step", taken, [gradient * 0.1 / norm for gradient in true])


CASE = Case(
    Invariant("by-norm", clips),
    sources=["https://docs.pytorch.org/docs/stable/notes/amp_examples.html"],
)
