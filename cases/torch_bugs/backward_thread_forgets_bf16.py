"""A backward pass inside a bf16 region runs in fp16

CUDA's backward runs on a thread of its own. That thread was told that autocast is on, but not its
dtype, and used the default, fp16, with no scaler to guard it. The release that fixed it comes from
each wheel's `ThreadLocalState.h`. Call `backward()` outside the region.
"""

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import CORRECT, Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.toy import regression, sgd


def fit(run: Run, backward_inside: bool) -> Steps:
    model, batches = regression(run)
    optimizer = sgd(model)
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast(torch.bfloat16):
            output = model(x)
            loss = mse_loss(output, y)
        output.register_hook(lambda grad: run.note(backward_dtype=(grad.T @ grad).dtype))
        with run.autocast(torch.bfloat16, enabled=backward_inside):
            loss.backward()
        optimizer.step()
        yield loss


def goes_backward_inside(run: Run) -> Steps:
    yield from fit(run, backward_inside=True)


def goes_backward_outside(run: Run) -> Steps:
    yield from fit(run, backward_inside=False)


IN_FP16 = symptoms.noted(
    "backward's products are fp16", "backward_dtype", lambda dtype: dtype == torch.float16
)

CASE = Case(
    Scenario(
        "inside-the-region",
        goes_backward_inside,
        goes_backward_outside,
        cause="torch-bug",
        fix="Call `backward()` with autocast off, outside the region.",
        expect={"1.13": IN_FP16, "2.5": CORRECT},
        needs=[needs.cuda, needs.bf16],
        steps=12,
    ),
    sources=[
        "https://github.com/pytorch/pytorch/issues/125186",
        "https://github.com/pytorch/pytorch/issues/105682",
    ],
)
