"""A compiled backward pass runs an fp32 block in 16 bits

`torch.compile` traces backward under the autocast state that it was called in, and forgets any
`autocast(enabled=False)` block inside. The block's forward is fp32, but its gradients are rounded
to 16 bits, and in fp16 they can overflow. Open the outer region inside the compiled function.
"""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.compat.state import forget_compiled_code
from ampsuite.models.toy import regression, sgd, trains_plainly


def with_fp32_head(model: nn.Sequential, x: torch.Tensor) -> torch.Tensor:
    hidden = model[0](x).relu()
    with torch.autocast(x.device.type, enabled=False):
        return model[2](hidden.float())


def fit(run: Run, forward: Callable[..., torch.Tensor]) -> Steps:
    forget_compiled_code()
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    model.get_parameter("2.weight").register_hook(
        lambda gradient: run.note(gradient_rounded=(gradient == gradient.to(run.dtype)).all())
    )
    for x, y in batches:
        optimizer.zero_grad()
        loss = mse_loss(forward(model, x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def compiles_inside_the_region(run: Run) -> Steps:
    region = torch.autocast(run.device, dtype=run.dtype)
    yield from fit(run, region(torch.compile(with_fp32_head, backend="aot_eager")))


def compiles_the_region(run: Run) -> Steps:
    device, dtype = run.device, run.dtype

    def forward(model: nn.Sequential, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, dtype=dtype):
            return with_fp32_head(model, x)

    yield from fit(run, torch.compile(forward, backend="aot_eager"))


CASE = Case(
    Scenario(
        "fp32-head",
        compiles_inside_the_region,
        compiles_the_region,
        cause="compiled-backward-autocast",
        fix="Open the outer autocast region inside the compiled function.",
        expect=symptoms.noted(
            "the fp32 layer's gradient is rounded to 16 bits", "gradient_rounded", bool
        ),
        twin=trains_plainly,
        needs=[needs.torch_from("2.0", "`torch.compile`")],
        steps=12,
    ),
    sources=[
        "https://github.com/pytorch/pytorch/issues/179804",
        "https://github.com/pytorch/pytorch/issues/153044",
    ],
)
