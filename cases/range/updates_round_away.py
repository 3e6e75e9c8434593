"""An average of the weights that is kept in bf16 never moves

bf16 has 8 bits of precision, so adding less than a 256th of a value changes nothing. An average
with a decay of 0.9999 adds far less. Training is healthy, and the averaged model stays as it was
initialised. Keep it in fp32.
"""

import torch

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def keep_average(run: Run, dtype: torch.dtype) -> Steps:
    model, batches = regression(run)
    average = model.get_parameter("2.weight").detach().to(dtype, copy=True)
    start = average.clone()
    for loss in train(run, model, batches, sgd(model), run.scaler()):
        average += 1e-5 * (model.get_parameter("2.weight").detach().to(dtype) - average)
        yield loss
    run.note(share_of_average_moved=(average != start).float().mean())


def averages_in_bf16(run: Run) -> Steps:
    yield from keep_average(run, dtype=torch.bfloat16)


def averages_in_fp32(run: Run) -> Steps:
    yield from keep_average(run, dtype=torch.float32)


CASE = Case(
    Scenario(
        "ema",
        averages_in_bf16,
        averages_in_fp32,
        cause="underflow",
        fix="Keep the average in fp32.",
        expect=symptoms.noted(
            "the average stays where it began", "share_of_average_moved", lambda share: share < 0.1
        ),
    ),
    sources=["https://github.com/d8ahazard/sd_dreambooth_extension/pull/1417"],
)
