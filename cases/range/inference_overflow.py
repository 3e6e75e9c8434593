"""A model that was trained in fp32 overflows when it is served in fp16

A norm layer hides how large its input is, so nothing in training keeps that below 65504. In fp16 it
is inf, and the output NaN. An image of NaN is saved as black, and sampling refuses NaN
probabilities. No scaler is involved. Serve that part in fp32 or bf16.
"""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.toy import regression, regression_data, sgd


def train_then_serve(run: Run, in_fp16: bool, use: Callable[[torch.Tensor], object]) -> Steps:
    model, batches = regression(run, nn.LayerNorm(32))
    nn.init.normal_(
        model.get_parameter("0.weight"), std=20_000
    )  # as large as a pretrained model's activations
    optimizer = sgd(model, lr=0.02)
    for x, y in batches:
        optimizer.zero_grad()
        loss = mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        yield loss
    with torch.no_grad(), torch.autocast(run.device, dtype=torch.float16, enabled=in_fp16):
        output = model(regression_data()[0].to(run.device)).float().cpu()
    run.note(share_of_output_that_is_nan=output.isnan().float().mean())
    use(output)


def as_pixels(output: torch.Tensor) -> torch.Tensor:
    return (255 * output.sigmoid()).to(torch.uint8)


def sample(output: torch.Tensor) -> torch.Tensor:
    return torch.multinomial(output.flatten().softmax(0), 1)


def draws_in_fp16(run: Run) -> Steps:
    yield from train_then_serve(run, in_fp16=True, use=as_pixels)


def draws_in_fp32(run: Run) -> Steps:
    yield from train_then_serve(run, in_fp16=False, use=as_pixels)


def samples_in_fp16(run: Run) -> Steps:
    yield from train_then_serve(run, in_fp16=True, use=sample)


def samples_in_fp32(run: Run) -> Steps:
    yield from train_then_serve(run, in_fp16=False, use=sample)


CASE = Case(
    Scenario(
        "black-image",
        draws_in_fp16,
        draws_in_fp32,
        cause="forward-overflow",
        fix="Serve the model in fp32, with autocast off.",
        expect=symptoms.noted(
            "nothing raises, and most of the output is NaN",
            "share_of_output_that_is_nan",
            lambda share: share > 0.5,
        ),
    ),
    Scenario(
        "sampling",
        samples_in_fp16,
        samples_in_fp32,
        cause="forward-overflow",
        fix="Serve the model in fp32, with autocast off.",
        expect=Raises(RuntimeError, "probability tensor contains either", "sample"),
    ),
    needs=[needs.fp16],
    sources=["https://github.com/hao-ai-lab/FastVideo/issues/107"],
)
