"""What the invariants hold torch against: weights with known gradients, and an fp32 reference."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ampsuite.case.needs import has_bf16
from ampsuite.case.run import Run


def narrow_dtypes(run: Run) -> list[torch.dtype]:
    return [run.dtype, torch.bfloat16] if has_bf16(run) else [run.dtype]


def new_weights(run: Run, *sizes: int, dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    return [torch.randn(size, dtype=dtype).to(run.device).requires_grad_() for size in sizes]


def odd_weights(run: Run) -> list[torch.Tensor]:
    """A scalar, a transposed matrix and a channels-last kernel."""
    scalar, matrix = torch.randn(()), torch.randn(4, 5).T
    kernel = torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last)
    return [each.to(run.device).requires_grad_() for each in (scalar, matrix, kernel)]


def share_one_buffer(weights: list[torch.Tensor]) -> None:
    """Makes the gradients of these vectors views of one bucket, as DDP does."""
    bucket = torch.cat(gradients_of(weights))
    views = bucket.split([len(each) for each in weights])
    for weight, view in zip(weights, views, strict=True):
        weight.grad = view


def backward_with(scaler: Any, weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """A scaled backward pass on a linear loss, whose true gradients are known and returned."""
    pairs = [(weight, torch.randn_like(weight)) for weight in weights]
    for weight, _ in pairs:
        weight.grad = None
    scaler.scale(sum((weight * slope).sum() for weight, slope in pairs)).backward()
    return [slope for _, slope in pairs]


def gradient_of(weight: torch.Tensor) -> torch.Tensor:
    assert weight.grad is not None, "a weight has no gradient"
    return weight.grad


def plant_overflow(weight: torch.Tensor, index: int = -1, value: float = math.inf) -> None:
    """One element of the gradient overflows."""
    gradient_of(weight).as_strided([weight.numel()], [1])[index] = value


def weights_of(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [weight.detach().clone() for weight in weights]


def gradients_of(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [gradient_of(weight).clone() for weight in weights]


def fp32_gradients(
    model: torch.nn.Module, loss_of: Callable[..., Any], *batch: torch.Tensor
) -> list[torch.Tensor]:
    """The gradients that a copy of the model gets in fp32, with no scaler and no autocast."""
    reference = copy.deepcopy(model)
    reference.zero_grad(set_to_none=True)
    loss_of(reference, *batch).backward()
    return gradients_of(reference.parameters())


def squared_error(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.mse_loss(model(x), y)
