"""Weights that were loaded in fp16 cannot be trained with a scaler"""

import torch

from ampsuite.case import Case, Raises, Scenario, needs


def fine_tune(run, dtype):
    model = run.track(torch.nn.Linear(8, 1).to(run.device, dtype))
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.05), run.scaler()
    inputs = torch.randn(64, 8)
    for x, y in run.batches(inputs, inputs.sum(1, keepdim=True)):
        optimizer.zero_grad()
        with run.autocast():
            loss = torch.nn.functional.mse_loss(model(x).float(), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


CASE = Case(
    Scenario(
        "loaded-in-fp16",
        broken=lambda run: fine_tune(run, torch.float16),
        fixed=lambda run: fine_tune(run, torch.float32),
        cause="fp16-params",
        fix="Load the weights in fp32.",
        expect=Raises(ValueError, "Attempting to unscale FP16 gradients"),
        needs=[needs.fp16],
    )
)
