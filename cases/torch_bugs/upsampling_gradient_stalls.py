"""Upsampling under CUDA autocast loses most of its gradient

CUDA's backward kernel adds each output pixel's gradient to its source in fp16, and a sum of ones
stops growing at 2048. Autocast later moved upsampling to fp32; the release comes from each wheel's
list of autocast ops. Upsample an fp32 tensor.
"""

import torch
from torch.nn.functional import interpolate

from ampsuite.case import CORRECT, Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.toy import trains_plainly


def fit(run: Run, dtype: torch.dtype) -> Steps:
    yield from trains_plainly(run)
    pixel = torch.ones(1, 1, 1, 1, device=run.device, requires_grad=True)
    with run.autocast():
        image = interpolate(pixel.to(dtype), (128, 128), mode="bicubic", align_corners=True)
    (gradient,) = torch.autograd.grad(image, pixel, torch.ones_like(image))
    run.note(share_of_gradient=gradient / image.numel())


def upsamples_16_bits(run: Run) -> Steps:
    yield from fit(run, dtype=run.dtype)


def upsamples_fp32(run: Run) -> Steps:
    yield from fit(run, dtype=torch.float32)


GRADIENT_LOST = symptoms.noted(
    "over half of the gradient is lost", "share_of_gradient", lambda share: share < 0.5
)

CASE = Case(
    Scenario(
        "bicubic",
        upsamples_16_bits,
        upsamples_fp32,
        cause="torch-bug",
        fix="Cast the tensor to fp32 before upsampling it.",
        expect={"1.13": GRADIENT_LOST, "2.4": CORRECT},
        needs=[needs.cuda],
        steps=12,
    ),
    sources=[
        "https://github.com/pytorch/pytorch/issues/121072",
        "https://github.com/pytorch/pytorch/issues/104157",
        "https://github.com/pytorch/pytorch/pull/121324",
    ],
)
