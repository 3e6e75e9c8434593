"""Quantization-aware training fails under autocast

`prepare_qat` puts an observer after each layer. Its fused kernel keeps a running range in fp32, and
refuses the layer's 16-bit output, which autocast has no rule to cast. Hand the observer fp32.
"""

import torch
from torch import nn

from ampsuite.case import Case, Raises, Run, Scenario, Steps
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def fit(run: Run, observed_dtype: torch.dtype) -> Steps:
    from torch.ao.quantization import FusedMovingAvgObsFakeQuantize

    observer = FusedMovingAvgObsFakeQuantize()
    observer.register_forward_pre_hook(lambda module, inputs: inputs[0].to(observed_dtype))
    model, batches = regression(run, nn.Tanh(), observer)
    yield from train(run, model, batches, sgd(model), run.scaler())


def observes_16_bits(run: Run) -> Steps:
    yield from fit(run, observed_dtype=run.dtype)


def observes_fp32(run: Run) -> Steps:
    yield from fit(run, observed_dtype=torch.float32)


CASE = Case(
    Scenario(
        "fused-observer",
        observes_16_bits,
        observes_fp32,
        cause="torch-bug",
        fix="Cast the observer's input to fp32.",
        expect=Raises(RuntimeError, "expected scalar type|not implemented for", "forward"),
        steps=12,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/94371"],
)
