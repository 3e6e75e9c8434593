"""A disabled autocast still refuses its dtype

`torch.autocast(..., dtype=dtype, enabled=use_amp)` is the usual way to make AMP optional. Old
releases check the dtype even when `enabled` is False: up to torch 2.0 bf16 raises on a GPU that
lacks it, and up to 2.1 fp16 raises on the CPU. Leave the dtype out when AMP is off.
"""

from typing import Any

import torch

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.loop import train_in_fp32
from ampsuite.models.toy import regression, sgd


def without_amp(run: Run, region: Any) -> Steps:
    model, batches = regression(run)
    with region:
        yield from train_in_fp32(model, batches, sgd(model))


def names_bf16(run: Run) -> Steps:
    with run.asking_about_gpu():
        region = torch.autocast("cuda", dtype=torch.bfloat16, enabled=False)
    yield from without_amp(run, region)


def names_no_cuda_dtype(run: Run) -> Steps:
    with run.asking_about_gpu():
        region = torch.autocast("cuda", enabled=False)
    yield from without_amp(run, region)


def names_fp16(run: Run) -> Steps:
    yield from without_amp(run, torch.autocast("cpu", dtype=torch.float16, enabled=False))


def names_no_cpu_dtype(run: Run) -> Steps:
    yield from without_amp(run, torch.autocast("cpu", enabled=False))


CASE = Case(
    Scenario(
        "bf16-on-v100",
        names_bf16,
        names_no_cuda_dtype,
        cause="torch-bug",
        fix="Leave `dtype` out when autocast is disabled.",
        expect={
            "1.13": Raises(RuntimeError, "does not support bfloat16", "__init__"),
            "2.1": CORRECT,
        },
        needs=[needs.cuda_build],
        card="v100",
        steps=8,
    ),
    Scenario(
        "fp16-on-cpu",
        names_fp16,
        names_no_cpu_dtype,
        cause="torch-bug",
        fix="Leave `dtype` out when autocast is disabled.",
        expect={
            "1.13": Raises(RuntimeError, "AutocastCPU only support Bfloat16", "__enter__"),
            "2.2": CORRECT,
        },
        needs=[needs.cpu],
        steps=8,
    ),
    sources=["https://github.com/pytorch/pytorch/pull/96097"],
)
