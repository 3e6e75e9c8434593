"""What the cases about a GPU's capability share."""

import torch

from ampsuite.case import CORRECT, Outcome, Run, symptoms
from ampsuite.common.gpus import holds_kernels, native_precisions
from ampsuite.compat.cuda import arch_flags, has_native_bf16, startup_complaint

NOT_NATIVE = symptoms.noted(
    "the chosen precision is not native on this GPU",
    "native_on_this_gpu",
    lambda native: not native,
)
NO_KERNELS = symptoms.noted(
    "torch's own start-up check refuses the GPU",
    "warning_at_start_up",
    lambda text: text != "none",
)


def note_precision(run: Run, precision: str) -> None:
    """Records the choice, and drops AMP from the run if it is fp32."""
    if precision == "bf16":
        native = has_native_bf16()
    else:
        native = precision in native_precisions(torch.cuda.get_device_capability())
    run.note(precision=precision, native_on_this_gpu=native)
    if precision == "fp32":
        run.drop_amp()


def place(run: Run, use_gpu: bool) -> None:
    """Records what torch says of the GPU, or falls back to the CPU."""
    warning = startup_complaint() if use_gpu else None
    run.note(warning_at_start_up=warning or "none")
    if not use_gpu:
        run.device = "cpu"


def kernels_expected(run: Run) -> Outcome:
    """Builds of one release differ, so this reads the wheel's list; torch then has to agree."""
    assert run.card is not None
    return CORRECT if holds_kernels(arch_flags() or [], run.card.capability) else NO_KERNELS
