"""`GRUCell` and `LSTMCell` fail under bf16 CUDA autocast

Autocast casts the cells to bf16, for which their fused CUDA kernels were not built. The release
that added them comes from the kernels in each wheel. Run the cell with autocast off.
"""

import torch
from torch import nn

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.loop import train
from ampsuite.models.toy import regression_data, sgd


def fit(run: Run, cast_the_cell: bool) -> Steps:
    cell = {"gru": nn.GRUCell, "lstm": nn.LSTMCell}[run.variant](8, 32)
    model = run.track(nn.Sequential(cell, nn.Linear(32, 1)).to(run.device))

    def forward(x: torch.Tensor) -> torch.Tensor:
        with run.autocast(torch.bfloat16, enabled=cast_the_cell):
            state = cell(x)
        with run.autocast(torch.bfloat16):
            return model[1](state[0] if run.variant == "lstm" else state).float()

    scaler = run.scaler()
    yield from train(run, forward, run.batches(*regression_data()), sgd(model), scaler)


def runs_it_in_bf16(run: Run) -> Steps:
    yield from fit(run, cast_the_cell=True)


def runs_it_in_fp32(run: Run) -> Steps:
    yield from fit(run, cast_the_cell=False)


CASE = Case(
    Scenario(
        "one-step",
        runs_it_in_bf16,
        runs_it_in_fp32,
        cause="torch-bug",
        fix="Run the cell with autocast off.",
        expect={
            "1.13": Raises(RuntimeError, "cell_cuda.* not implemented for 'BFloat16'", "forward"),
            "2.3": CORRECT,
        },
        variants=["gru", "lstm"],
        needs=[needs.cuda, needs.bf16],
    ),
    sources=[
        "https://github.com/pytorch/pytorch/issues/116763",
        "https://github.com/pytorch/pytorch/pull/116927",
    ],
)
