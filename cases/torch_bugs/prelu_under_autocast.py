"""`PReLU` fails under CPU autocast

Torch 2.0 rewrote the op to require equal dtypes, and the CPU's autocast did not cast for it until
2.1. Hand it an fp32 input.
"""

from torch import nn

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.loop import train_without_scaler
from ampsuite.models.toy import regression, sgd


def feeds_it_16_bits(run: Run) -> Steps:
    model, batches = regression(run, nn.PReLU())
    yield from train_without_scaler(run, model, batches, sgd(model))


def feeds_it_fp32(run: Run) -> Steps:
    model, batches = regression(run, nn.PReLU())
    model[1].register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    yield from train_without_scaler(run, model, batches, sgd(model))


CASE = Case(
    Scenario(
        "after-linear",
        feeds_it_16_bits,
        feeds_it_fp32,
        cause="torch-bug",
        fix="Cast the input of `PReLU` to fp32.",
        expect={
            "1.13": CORRECT,
            "2.0": Raises(RuntimeError, "prelu: Type promoting not supported", "forward"),
            "2.1": CORRECT,
        },
        needs=[needs.cpu],
        steps=12,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/95365"],
)
