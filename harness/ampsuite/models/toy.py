"""A regression that a small network learns in a few steps.

`regression` repeats the three lines of `mlp` and `regression_data`, so that the many scripts that
use it carry one helper instead of three.
"""

from collections.abc import Iterator
from itertools import count

import torch
from torch import nn

from ampsuite.case.run import Run, Steps
from ampsuite.models.loop import train

Batches = Iterator[list[torch.Tensor]]


def regression_data(seed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(128, 8, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs @ torch.linspace(-0.6, 0.6, 8).unsqueeze(1)


def mlp(run: Run) -> nn.Sequential:
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)).to(run.device)


def smooth_mlp(run: Run) -> nn.Sequential:
    """For comparing gradients: rounding can flip a ReLU, which changes one by far more."""
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(run.device)


def regression(run: Run, *middle: nn.Module) -> tuple[nn.Sequential, Batches]:
    """A small network, and the batches of a linear function for it to learn."""
    model = nn.Sequential(nn.Linear(8, 32), *middle, nn.ReLU(), nn.Linear(32, 1)).to(run.device)
    x = torch.randn(128, 8, generator=torch.Generator().manual_seed(0))
    return run.track(model), run.batches(x, x @ torch.linspace(-0.6, 0.6, 8).unsqueeze(1))


def smooth_regression(run: Run) -> tuple[nn.Sequential, Batches]:
    return run.track(smooth_mlp(run)), run.batches(*regression_data())


def sgd(model: nn.Module, lr: float = 0.05) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=lr)


def adam(model: nn.Module, lr: float = 0.01) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), lr=lr)


def trains_plainly(run: Run) -> Steps:
    """With nothing added: the reference for scenarios that are costly, or that need 16 bits."""
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    yield from train(run, model, batches, optimizer, scaler)


def overflow_once(weight: torch.Tensor, at: int) -> None:
    """Makes this weight's gradient infinite in one backward pass, as a rare overflow would."""
    passes = count()
    weight.register_hook(lambda grad: grad + torch.inf if next(passes) == at else grad)
