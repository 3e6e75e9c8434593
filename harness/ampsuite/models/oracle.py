"""What the invariants hold torch against: known gradients, and a scaler in plain Python."""

import copy
import math
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ampsuite.case.run import Run

_FP32_MAX = 3.4028234663852886e38


def _fp32(value: float) -> float:
    return math.inf if value > _FP32_MAX else struct.unpack("f", struct.pack("f", value))[0]


@dataclass
class ScalerModel:
    """GradScaler's documented rule."""

    scale: float
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    clean_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.clean_steps = 0 if overflowed else self.clean_steps + 1
        if overflowed:
            self.scale = _fp32(self.scale * self.backoff_factor)
        elif self.clean_steps == self.growth_interval:
            self.scale, self.clean_steps = _fp32(self.scale * self.growth_factor), 0


def new_weights(run: Run, *sizes: int, dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    return [torch.randn(size, dtype=dtype).to(run.device).requires_grad_() for size in sizes]


def odd_weights(run: Run) -> list[torch.Tensor]:
    """A scalar, a transposed matrix and a channels-last kernel."""
    shaped = [
        torch.randn(()),
        torch.randn(4, 5).T,
        torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
    ]
    return [each.to(run.device).requires_grad_() for each in shaped]


def share_one_buffer(weights: list[torch.Tensor]) -> None:
    """Makes the gradients of these vectors views of one bucket, as DDP does."""
    bucket = torch.cat(gradients_of(weights))
    for weight, view in zip(weights, bucket.split([len(each) for each in weights]), strict=True):
        weight.grad = view


def backward_with(scaler: Any, weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """A scaled backward pass on a linear loss, whose true gradients are known and returned."""
    weights = list(weights)
    slopes = [torch.randn_like(weight) for weight in weights]
    for weight in weights:
        weight.grad = None
    loss = sum((weight * slope).sum() for weight, slope in zip(weights, slopes, strict=True))
    scaler.scale(loss).backward()
    return slopes


def gradient_of(weight: torch.Tensor) -> torch.Tensor:
    assert weight.grad is not None, "a weight has no gradient"
    return weight.grad


def spoil(weight: torch.Tensor, index: int = -1, value: float = math.inf) -> None:
    """One element of the gradient overflows."""
    gradient_of(weight).as_strided([weight.numel()], [1])[index] = value


def weights_of(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [weight.detach().clone() for weight in weights]


def gradients_of(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [gradient_of(weight).clone() for weight in weights]


def plain_twin(
    model: torch.nn.Module, loss_of: Callable[..., Any], *batch: torch.Tensor
) -> list[torch.Tensor]:
    """The gradients that a copy of the model gets in fp32, with no scaler and no autocast."""
    twin = copy.deepcopy(model)
    twin.zero_grad(set_to_none=True)
    loss_of(twin, *batch).backward()
    return gradients_of(twin.parameters())


def squared_error(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.mse_loss(model(x), y)
