"""Autocast casts a weight once in a region, and forgets it when the outermost region ends

A cast that outlived its region would serve old weights. One that was never kept would cost time and
memory. Whether a forward saw the old or the new value of a changed weight tells which happened.
"""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from ampsuite.case import Case, Invariant, Run
from ampsuite.models.oracle import fp32_gradients, gradient_of, gradients_of
from ampsuite.models.toy import regression_data


def sees_the_change(
    run: Run,
    between: Callable[[], Any] = lambda: None,
    leaf: bool = True,
    cache: bool | None = None,
) -> bool:
    weight = torch.ones(2, 2, device=run.device, requires_grad=leaf)
    x = torch.ones(1, 2, device=run.device)
    with run.autocast(cache_enabled=cache):
        x @ weight
        weight.data.mul_(2)
        between()
        return (x @ weight)[0, 0].item() == 4


def within_a_region(run: Run) -> None:
    inner_region = run.autocast()(lambda: None)
    run.check("the cast is reused", sees_the_change(run), False)
    run.check("also after an inner region", sees_the_change(run, inner_region), False)
    run.check("not with the cache off", sees_the_change(run, cache=False), True)
    run.check("not for a buffer", sees_the_change(run, leaf=False), True)


def between_regions(run: Run) -> None:
    weight, x = (
        torch.ones(2, 2, device=run.device, requires_grad=True),
        torch.ones(1, 2, device=run.device),
    )

    def plain() -> None:
        with run.autocast():
            x @ weight

    def by_exception(kind: type[BaseException]) -> None:
        with contextlib.suppress(kind), run.autocast():
            x @ weight
            raise kind

    def nested(enabled: bool = True, cache: bool | None = None) -> None:
        outer = run.autocast(enabled=enabled, cache_enabled=cache)
        with outer, run.autocast(cache_enabled=True):
            x @ weight

    def with_an_inner_pause() -> None:
        with run.autocast():
            x @ weight
            with run.autocast(enabled=False):
                x @ weight

    ways = {
        "a plain region": plain,
        "an exception": lambda: by_exception(ValueError),
        "an early exit": lambda: by_exception(GeneratorExit),
        "a decorated call": run.autocast()(lambda: x @ weight),
        "nested regions": nested,
        "a region inside a disabled one": lambda: nested(enabled=False),
        "a region inside an uncached one": lambda: nested(cache=False),
        "an inner pause": with_an_inner_pause,
        "no_grad": torch.no_grad()(plain),
    }
    for name, way in ways.items():
        way()
        weight.data.add_(1)
        with run.autocast():
            output = x @ weight
        run.check(f"the weight after {name}", output[0, 0].item(), 2 * weight[0, 0].item())
        run.check(f"the graph after {name}", output.requires_grad, True)


def on_another_thread(run: Run) -> None:
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: within_a_region(run)).result()
        thread.submit(lambda: between_regions(run)).result()


def shared_weights(run: Run) -> None:
    layer, x = nn.Linear(8, 8).to(run.device), regression_data()[0].to(run.device)
    true = fp32_gradients(layer, lambda reference: reference(reference(x).tanh()).square().mean())
    with run.autocast():
        loss = layer(layer(x).tanh()).float().square().mean()
    (loss * 1024).backward()
    run.check("dtypes", [layer.weight.dtype, gradient_of(layer.weight).dtype], [torch.float32] * 2)
    run.check_close(
        "the gradient of both uses",
        [each / 1024 for each in gradients_of(layer.parameters())],
        true,
    )


CASE = Case(
    Invariant("within-a-region", within_a_region),
    Invariant("between-regions", between_regions),
    Invariant("another-thread", on_another_thread),
    Invariant("shared-weights", shared_weights),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
