"""A region works alike inside torch's other modes, transforms and hooks

In each it narrows a product, can be turned off again, ends where its block ends, and leaves no cast
of a weight behind.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ampsuite.case import Case, Invariant, Run, needs

Work = Callable[[], None]


def under(mode: Callable[[], Any], work: Work) -> None:
    with mode():
        work()


def in_a_transform(transform: Any, work: Work) -> None:
    def function(x: torch.Tensor) -> torch.Tensor:
        work()
        return x.sum()

    transform(function)(torch.ones(2))


def in_a_backward_hook(device: str, work: Work) -> None:
    """A GPU's tensors have their hooks called on a thread of the GPU's own."""
    leaf = torch.ones((), device=device, requires_grad=True)
    leaf.register_hook(lambda _: work())
    (leaf * 2).backward()


def surroundings(run: Run) -> dict[str, Callable[[Work], None]]:
    modes = {
        "no_grad": torch.no_grad,
        "a default device": lambda: torch.device(run.device),
        "anomaly mode": torch.autograd.detect_anomaly,
        "saved-tensor hooks": torch.autograd.graph.save_on_cpu,
        "forward-mode autograd": torch.autograd.forward_ad.dual_level,
    }
    return {
        **{name: functools.partial(under, mode) for name, mode in modes.items()},
        "grad": functools.partial(in_a_transform, torch.func.grad),
        "vmap": functools.partial(in_a_transform, torch.vmap),
        "a backward hook": functools.partial(in_a_backward_hook, run.device),
    }


def works_alike(run: Run) -> None:
    x, weight = torch.ones(1, 1, device=run.device), torch.ones(1, 1, device=run.device)
    weight.requires_grad_()
    dtypes: list[torch.dtype] = []

    def work() -> None:
        with run.autocast():
            dtypes.append((x @ weight).dtype)
            with run.autocast(enabled=False):
                dtypes.append((x @ weight).dtype)
        dtypes.append((x @ weight).dtype)

    for name, surround in surroundings(run).items():
        dtypes.clear()
        surround(work)
        run.check(
            f"on, off and after, in {name}", dtypes, [run.dtype, torch.float32, torch.float32]
        )
        weight.data.add_(1)
        with run.autocast():
            run.check(f"the weight after {name}", (x @ weight).item(), weight.item())


CASE = Case(
    Invariant("alike", works_alike, needs=[needs.torch_from("2.0", "`torch.func`")]),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
