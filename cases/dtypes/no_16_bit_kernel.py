"""An op or a library has no kernel for a 16-bit result

Autocast hands back bf16, and the code passes that on to something that only has fp32: NumPy, a
matrix inverse, a Fourier transform, a distance. All operands agree, so no other cast helps. Call
`.float()` first.
"""

from collections.abc import Callable

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps, needs
from ampsuite.compat.api import at_least
from ampsuite.models.toy import regression, sgd


def fit(run: Run, measure: Callable[[torch.Tensor], object]) -> Steps:
    model, batches = regression(run)
    optimizer = sgd(model)
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast(torch.bfloat16):
            prediction = model(x)
            loss = mse_loss(prediction, y)
        loss.backward()
        optimizer.step()
        measure(prediction.detach())
        yield loss


def distances_in_bf16(run: Run) -> Steps:
    yield from fit(run, measure=lambda prediction: torch.pdist(prediction))


def distances_in_fp32(run: Run) -> Steps:
    yield from fit(run, measure=lambda prediction: torch.pdist(prediction.float()))


def converts_bf16(run: Run) -> Steps:
    yield from fit(run, measure=lambda prediction: prediction.cpu().numpy())


def converts_fp32(run: Run) -> Steps:
    yield from fit(run, measure=lambda prediction: prediction.float().cpu().numpy())


def inverts_bf16(run: Run) -> Steps:
    yield from fit(run, measure=lambda output: torch.linalg.inv(output[:4, 0].diag()))


def inverts_fp32(run: Run) -> Steps:
    yield from fit(run, measure=lambda output: torch.linalg.inv(output[:4, 0].diag().float()))


def transforms_bf16(run: Run) -> Steps:
    yield from fit(run, measure=lambda prediction: torch.fft.rfft(prediction, dim=0))


def transforms_fp32(run: Run) -> Steps:
    yield from fit(run, measure=lambda prediction: torch.fft.rfft(prediction.float(), dim=0))


def runs_the_devices_own_fft(run: Run) -> str | None:
    if run.emulated and at_least("2.14"):
        return "CUDA's FFT takes bf16 from torch 2.14, and the emulation runs the CPU's"
    return None


FFT_REFUSED = Raises(RuntimeError, "Unsupported dtype BFloat16", "<lambda>")

CASE = Case(
    Scenario(
        "distances",
        distances_in_bf16,
        distances_in_fp32,
        cause="no-16-bit-kernel",
        fix="Call `.float()` on the tensor before `torch.pdist`.",
        expect=Raises(RuntimeError, "not implemented for 'BFloat16'", "<lambda>"),
        steps=12,
    ),
    Scenario(
        "numpy",
        converts_bf16,
        converts_fp32,
        cause="no-16-bit-kernel",
        fix="Call `.float()` on the tensor before `.numpy()`.",
        expect=Raises(TypeError, "Got unsupported ScalarType BFloat16", "<lambda>"),
        steps=12,
    ),
    Scenario(
        "inverse",
        inverts_bf16,
        inverts_fp32,
        cause="no-16-bit-kernel",
        fix="Call `.float()` on the matrix before inverting it.",
        expect=Raises(RuntimeError, "Low precision dtypes not supported", "<lambda>"),
        steps=12,
    ),
    Scenario(
        "fft",
        transforms_bf16,
        transforms_fp32,
        cause="no-16-bit-kernel",
        fix="Call `.float()` on the tensor before the FFT.",
        expect=FFT_REFUSED,
        on_cuda={"1.13": FFT_REFUSED, "2.14": CORRECT},
        needs=[runs_the_devices_own_fft],
        steps=12,
    ),
    needs=[needs.bf16],
    sources=["https://github.com/Lightning-AI/pytorch-lightning/issues/18233"],
)
