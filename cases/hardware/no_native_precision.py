"""bf16 is chosen for a GPU that has none

GPUs before the A100 have no bf16 arithmetic. Up to torch 2.2 autocast refuses. From 2.3 it accepts
them and emulates bf16 slowly, and `is_bf16_supported()` says yes. Choose from the capability: bf16
from 8.0, fp16 from 5.3, and fp32 before that.
"""

import torch

from ampsuite.case import (
    ANY_CARD,
    CORRECT,
    Case,
    Outcome,
    Raises,
    Run,
    Scenario,
    Steps,
    needs,
)
from ampsuite.compat.api import at_least
from ampsuite.models.gpus import NOT_NATIVE, is_native, train_in


def learn(run: Run, precision: str) -> Steps:
    with run.asking_about_gpu():
        if precision == "bf16" and not at_least("2.3"):  # later ones try a kernel, on a real GPU
            torch.autocast("cuda", dtype=torch.bfloat16)
        run.note(precision=precision, native_on_this_gpu=is_native(precision))
    yield from train_in(run, precision)


def always_bf16(run: Run) -> Steps:
    precision = "bf16"
    yield from learn(run, precision)


def by_capability(run: Run) -> Steps:
    with run.asking_about_gpu():
        capability = torch.cuda.get_device_capability()
    precision = "bf16" if capability >= (8, 0) else "fp16" if capability >= (5, 3) else "fp32"
    yield from learn(run, precision)


def expected(run: Run) -> Outcome:
    if run.card and run.card.capability >= (8, 0):
        return CORRECT
    if at_least("2.3"):
        return NOT_NATIVE
    return Raises(RuntimeError, "Current CUDA Device does not support bfloat16", "__init__")


CASE = Case(
    Scenario(
        "bf16",
        always_bf16,
        by_capability,
        cause="no-native-precision",
        fix="Choose the precision from the GPU's capability: bf16 from 8.0, fp16 from 5.3, and "
        "fp32 before that.",
        expect=expected,
        needs=[needs.cuda_build],
        card=ANY_CARD,
        steps=8,
    ),
    sources=["https://github.com/karpathy/nanoGPT/pull/277"],
)
