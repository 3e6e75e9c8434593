"""bf16 parameters under a scaler

bf16 has fp32's range, so it needs no scaler, and CUDA's unscale kernel does not take it. The CPU's
does, and fake CUDA tensors run no kernel, so only a GPU can show this. Turn the scaler off.
"""

import torch

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs
from ampsuite.compat.api import UNSCALING_FUNCTION
from ampsuite.models.loop import train
from ampsuite.models.plain import trains_plainly
from ampsuite.models.toy import regression, sgd


def scales_bf16(run: Run) -> Steps:
    model, batches = regression(run)
    model.to(torch.bfloat16)
    scaler = run.scaler()
    run.dtype = torch.bfloat16
    yield from train(run, run.track(model), batches, sgd(model), scaler)


def has_no_scaler(run: Run) -> Steps:
    model, batches = regression(run)
    model.to(torch.bfloat16)
    scaler = run.scaler(enabled=False)
    run.dtype = torch.bfloat16
    yield from train(run, run.track(model), batches, sgd(model), scaler)


CASE = Case(
    Scenario(
        "bf16-model",
        scales_bf16,
        has_no_scaler,
        cause="bf16-with-scaler",
        fix="Disable the scaler: bf16 does not need one.",
        expect=Raises(
            RuntimeError, "unscale_cuda.* not implemented for 'BFloat16'", UNSCALING_FUNCTION
        ),
        twin=trains_plainly,
        needs=[needs.cuda, needs.bf16],
    ),
    sources=["https://github.com/decoderesearch/SAELens/pull/723"],
)
