"""Lets a form meet CUDA's rules where there is no GPU, and marks the result as emulated."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from ampsuite.case.run import Run
from ampsuite.compat.cuda import answering_as, on_fake_cuda


def as_on_cuda(run: Run, function: Callable[..., Any], *tensors: torch.Tensor) -> Any:
    """Calls `function`. Off a GPU, CUDA's autocast first sees the same call on fake tensors."""
    if run.device != "cuda" and run.dtype != torch.float32:
        run.emulated = True
        on_fake_cuda(function, *tensors)
    return function(*tensors)


def asking_about_gpu(run: Run) -> contextlib.AbstractContextManager[None]:
    """Inside, torch.cuda describes the scenario's GPU, be it real or a profile."""
    if run.real_gpu or run.card is None:
        return contextlib.nullcontext()
    return answering_as(run.card.name, run.card.capability)
