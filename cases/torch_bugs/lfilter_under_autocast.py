"""torchaudio's `lfilter` and biquads fail under autocast

The filter starts with a convolution, which autocast runs in 16 bits even for an fp32 waveform. The
recursive kernel that follows takes only fp32 and fp64. Filter with autocast off.
"""

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def highpass(signal: torch.Tensor) -> torch.Tensor:
    from torchaudio.functional import highpass_biquad

    return highpass_biquad(signal.float().T / 8, sample_rate=16000, cutoff_freq=400.0) * 8


def filters_under_autocast(run: Run) -> Steps:
    def criterion(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return mse_loss(highpass(output), highpass(target))

    model, batches = regression(run)
    scaler = run.scaler()
    yield from train(run, model, batches, sgd(model), scaler, criterion)


def filters_in_fp32(run: Run) -> Steps:
    def criterion(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        with torch.autocast(run.device, enabled=False):
            return mse_loss(highpass(output), highpass(target))

    model, batches = regression(run)
    scaler = run.scaler()
    yield from train(run, model, batches, sgd(model), scaler, criterion)


CASE = Case(
    Scenario(
        "filtered-loss",
        filters_under_autocast,
        filters_in_fp32,
        cause="torch-bug",
        fix="Run the filter with autocast off.",
        expect=Raises(RuntimeError, "kFloat32|ScalarType::Float|lfilter_core_loop", "__call__"),
        needs=[needs.torchaudio, needs.torch_from("2.0", "the filter's kernel", only_on="cuda")],
        steps=12,
    ),
    sources=["https://github.com/pytorch/audio/issues/3880"],
)
