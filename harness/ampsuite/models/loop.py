"""The loops from torch's documentation, for cases whose fault lies elsewhere."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.nn.functional import mse_loss

from ampsuite.case.run import Run, Steps


def train(
    run: Run,
    model: Callable[..., torch.Tensor],
    batches: Iterable[list[torch.Tensor]],
    optimizer: torch.optim.Optimizer,
    scaler: Any,
    criterion: Callable[..., torch.Tensor] = mse_loss,
) -> Steps:
    for x, *targets in batches:
        optimizer.zero_grad(set_to_none=True)
        with run.autocast():
            loss = criterion(model(x), *targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def train_without_scaler(
    run: Run,
    model: Callable[..., torch.Tensor],
    batches: Iterable[list[torch.Tensor]],
    optimizer: torch.optim.Optimizer,
    criterion: Callable[..., torch.Tensor] = mse_loss,
) -> Steps:
    for x, *targets in batches:
        optimizer.zero_grad(set_to_none=True)
        with run.autocast():
            loss = criterion(model(x), *targets)
        loss.backward()
        optimizer.step()
        yield loss


def train_in_fp32(
    model: Callable[..., torch.Tensor],
    batches: Iterable[Sequence[torch.Tensor]],
    optimizer: torch.optim.Optimizer,
    criterion: Callable[..., torch.Tensor] = mse_loss,
) -> Steps:
    for x, y in batches:
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
        yield loss


def start_group_of_one(device: str) -> None:
    """FSDP needs a process group, and these failures need no second rank."""
    backend, store = "nccl" if device == "cuda" else "gloo", torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
