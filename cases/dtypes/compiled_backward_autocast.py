"""A compiled model skips steps that the eager one takes

The head runs in an `autocast(enabled=False)` block, so its gradients have fp32's range.
`torch.compile` traces their computation under the outer fp16 region instead, where they overflow.
The loss is finite all along. Open the outer region inside the compiled function.
"""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, Symptom, needs
from ampsuite.compat.state import forget_compiled_code
from ampsuite.models.toy import adam, regression


def with_fp32_head(model: nn.Sequential, x: torch.Tensor) -> torch.Tensor:
    hidden = model[0](x).relu()
    with torch.autocast(x.device.type, enabled=False):
        return model[2](hidden.float())


def tune_head(run: Run, forward: Callable[..., torch.Tensor]) -> Steps:
    forget_compiled_code()
    model, batches = regression(run)
    model[0].requires_grad_(False)
    optimizer = adam(model[2], lr=0.03)
    scaler = run.scaler(init_scale=65536.0)
    for x, y in batches:
        optimizer.zero_grad()
        loss = mse_loss(forward(model, x), y, reduction="sum")
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def compiles_inside_the_region(run: Run) -> Steps:
    region = torch.autocast(run.device, dtype=torch.float16)
    yield from tune_head(run, region(torch.compile(with_fp32_head, backend="aot_eager")))


def compiles_the_region(run: Run) -> Steps:
    device = run.device

    def forward(model: nn.Sequential, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, dtype=torch.float16):
            return with_fp32_head(model, x)

    yield from tune_head(run, torch.compile(forward, backend="aot_eager"))


def runs_eagerly(run: Run) -> Steps:
    yield from tune_head(run, with_fp32_head)


CASE = Case(
    Scenario(
        "skipped-steps",
        compiles_inside_the_region,
        compiles_the_region,
        cause="compiled-backward-autocast",
        fix="Open the outer autocast region inside the compiled function.",
        expect=Symptom(
            "the loss is finite, yet step after step is skipped",
            lambda broken, fixed: broken.finite and broken.skipped >= 4 and fixed.skipped == 0,
            in_scale=True,
        ),
        twin=runs_eagerly,
        needs=[needs.fp16, needs.torch_from("2.0", "`torch.compile`")],
        steps=16,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/153044"],
)
