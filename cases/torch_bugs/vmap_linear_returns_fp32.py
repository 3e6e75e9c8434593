"""`Linear` returns fp32 under `vmap` and autocast

`vmap` splits the layer into a product and a sum before autocast sees it. The product runs in 16
bits, and adding the fp32 bias promotes the result, so activations take twice the memory and differ
from the plain call's. Cast the bias yourself.
"""

import torch
from torch.nn.functional import linear

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def fit(run: Run, bias_dtype: torch.dtype) -> Steps:
    model, batches = regression(run)
    weight, bias = model[0].parameters()

    def one_sample(x: torch.Tensor) -> torch.Tensor:
        hidden = linear(x, weight, bias.to(bias_dtype))
        run.note(output_is_fp32=hidden.dtype == torch.float32)
        return model[2](hidden.relu())

    forward = torch.vmap(one_sample)
    scaler = run.scaler()
    yield from train(run, forward, batches, sgd(model), scaler)


def leaves_it_to_autocast(run: Run) -> Steps:
    yield from fit(run, bias_dtype=torch.float32)


def casts_the_bias(run: Run) -> Steps:
    yield from fit(run, bias_dtype=run.dtype)


CASE = Case(
    Scenario(
        "with-bias",
        leaves_it_to_autocast,
        casts_the_bias,
        cause="torch-bug",
        fix="Cast the bias to autocast's dtype yourself.",
        expect=symptoms.noted("the layer's output is fp32", "output_is_fp32", bool),
        needs=[needs.torch_from("2.0", "`torch.vmap`")],
        steps=12,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/192617"],
)
