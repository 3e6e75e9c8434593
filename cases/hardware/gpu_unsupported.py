"""The wheel holds no kernels for the GPU

`torch.cuda.is_available()` asks the driver, not the wheel. A build that has dropped the GPU, or
predates it, says yes, and fails at the first kernel. Compare `get_arch_list()` with the GPU's
capability. The cure is a build that fits; the fixed version falls back to the CPU until then.
"""

import torch

from ampsuite.case import ANY_CARD, Case, Run, Scenario, Steps, needs
from ampsuite.common.gpus import holds_kernels
from ampsuite.compat.cuda import startup_complaint
from ampsuite.models.gpus import kernels_expected, train_on


def asks_the_driver(run: Run) -> Steps:
    with run.asking_about_gpu():
        use_gpu = torch.cuda.is_available()
        run.note(warning_at_start_up=(use_gpu and startup_complaint()) or "none")
    yield from train_on(run, run.device if use_gpu else "cpu")


def asks_the_wheel(run: Run) -> Steps:
    with run.asking_about_gpu():
        use_gpu = holds_kernels(torch.cuda.get_arch_list(), torch.cuda.get_device_capability())
        run.note(warning_at_start_up=(use_gpu and startup_complaint()) or "none")
    yield from train_on(run, run.device if use_gpu else "cpu")


CASE = Case(
    Scenario(
        "start-up-check",
        asks_the_driver,
        asks_the_wheel,
        cause="gpu-unsupported",
        fix="Check `torch.cuda.get_arch_list()` against the GPU's capability, and use the CPU "
        "until you have a build that supports it.",
        expect=kernels_expected,
        needs=[needs.cuda_build],
        card=ANY_CARD,
        steps=8,
    ),
    sources=["found here"],
)
