"""A compiled model follows autocast as the eager one does

Its output has autocast's dtype inside a region and fp32 outside, and its gradients are fp32's.
"""

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Invariant, Run, needs
from ampsuite.compat.state import forget_compiled_code
from ampsuite.models.oracle import fp32_gradients, gradients_of, squared_error
from ampsuite.models.toy import sgd, smooth_regression


def compiled(run: Run) -> None:
    (model, batches) = smooth_regression(run)
    scaler = run.scaler()
    x, y = next(batches)
    true = fp32_gradients(model, squared_error, x, y)
    forget_compiled_code()
    fast = torch.compile(model, backend=run.variant, fullgraph=True)
    with run.autocast():
        output = fast(x)
        loss = mse_loss(output, y)
    run.check("dtype inside the region", output.dtype, run.dtype)
    run.check("dtype outside it", fast(x).dtype, torch.float32)
    scaler.scale(loss).backward()
    scaler.step(sgd(model))
    run.check_close("the gradient", gradients_of(model.parameters()), true)


CASE = Case(
    Invariant("traced", compiled, variants=["aot_eager"]),
    Invariant(
        "generated",
        compiled,
        variants=["inductor"],
        needs=[needs.compiler, needs.Library("setuptools")],
        slow=True,
    ),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
    needs=[needs.torch_from("2.0", "`torch.compile`")],
)
