"""The weights are already non-finite when training resumes

A checkpoint was stored in fp16 to save space, and a weight beyond 65504 became inf. Loading
succeeds, and every step after it is skipped. Store fp32 or bf16, and check a checkpoint before you
trust it: `ampsuite inspect` does.
"""

import torch
from torch import nn

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.case.model import save_and_load
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


class Gain(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.millionths = nn.Parameter(torch.full((32,), 1e6))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * (self.millionths / 1e6)


def resume(run: Run, stored_as: torch.dtype) -> Steps:
    model, batches = regression(run, Gain())
    saved = save_and_load({name: each.to(stored_as) for name, each in model.state_dict().items()})
    model.load_state_dict(saved)
    scaler = run.scaler()
    yield from train(run, run.track(model), batches, sgd(model), scaler)


def stores_fp16(run: Run) -> Steps:
    yield from resume(run, stored_as=torch.float16)


def stores_fp32(run: Run) -> Steps:
    yield from resume(run, stored_as=torch.float32)


CASE = Case(
    Scenario(
        "stored-in-fp16",
        stores_fp16,
        stores_fp32,
        cause="nonfinite-weights",
        fix="Store the checkpoint in fp32.",
        expect=symptoms.SCALE_COLLAPSES,
    ),
    sources=["found here"],
)
