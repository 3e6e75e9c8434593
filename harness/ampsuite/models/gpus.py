"""What the cases about a GPU's capability share."""

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import CORRECT, Outcome, Run, Steps, symptoms
from ampsuite.common.gpus import holds_kernels, native_precisions
from ampsuite.compat.cuda import arch_flags, has_native_bf16
from ampsuite.models.loop import train_in_fp32
from ampsuite.models.toy import regression, regression_data, sgd

NOT_NATIVE = symptoms.noted(
    "the chosen precision is not native on this GPU",
    "native_on_this_gpu",
    lambda native: not native,
)
NO_KERNELS = symptoms.noted(
    "torch's own start-up check refuses the GPU",
    "warning_at_start_up",
    lambda text: text != "none",
)


def is_native(precision: str) -> bool:
    if precision == "bf16":
        return has_native_bf16()
    return precision in native_precisions(torch.cuda.get_device_capability())


def train_in(run: Run, precision: str) -> Steps:
    model, batches = regression(run)
    optimizer, scaled = sgd(model), run.scaling and precision == "fp16"
    scaler = run.scaler(enabled=scaled)
    dtype = torch.bfloat16 if precision == "bf16" else None
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast(dtype, enabled=precision != "fp32"):
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def train_on(run: Run, device: str) -> Steps:
    model = run.track(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)).to(device))
    inputs, targets = (each.to(device).chunk(4) for each in regression_data())
    batches = [(inputs[step % 4], targets[step % 4]) for step in range(run.steps)]
    yield from train_in_fp32(model, batches, sgd(model))


def kernels_expected(run: Run) -> Outcome:
    """Builds of one release differ, so this reads the wheel's list; torch then has to agree."""
    assert run.card is not None
    return CORRECT if holds_kernels(arch_flags() or [], run.card.capability) else NO_KERNELS
