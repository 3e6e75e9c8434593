"""Activation checkpointing changes no gradient under autocast

The recompute runs in the first pass's dtype, so the gradients equal those without it, bit for bit.
"""

import functools
import itertools
import math
from typing import Any

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

from ampsuite.case import Case, Invariant, Run
from ampsuite.case.needs import has_bf16
from ampsuite.compat.api import autocast_state
from ampsuite.models.oracle import gradients_of, narrow_dtypes
from ampsuite.models.toy import regression


def recomputes(run: Run) -> None:
    for dtype in narrow_dtypes(run):
        model, batches = regression(run, nn.Linear(32, 32), nn.Dropout(0.2), nn.Tanh())
        (x, y) = next(batches)
        scaler = run.scaler()
        gradients = []
        for checkpointed in (False, True):
            model.zero_grad(set_to_none=True)
            torch.manual_seed(0)
            with run.autocast(dtype):
                hidden = model[0](x)
                if checkpointed:
                    output = checkpoint(model[1:], hidden, use_reentrant=run.variant == "reentrant")
                else:
                    output = model[1:](hidden)
                loss = mse_loss(output, y)
            scaler.scale(loss).backward()
            gradients.append(gradients_of(model.parameters()))
        run.check(f"gradients in {dtype}", gradients[1], gradients[0])


def several_regions(run: Run) -> None:
    """Each block keeps its own region, an fp32 part stays fp32, and an overflow gets through."""
    call = functools.partial(checkpoint, use_reentrant=run.variant == "reentrant")

    def block(x: torch.Tensor) -> torch.Tensor:
        with run.autocast(enabled=False):
            x = x.float() @ x.float()
        return (x @ x).tanh()

    x = (torch.randn(4, 4) / 2).to(run.device).requires_grad_()
    for factor in (1.0, math.inf):
        gradients: list[torch.Tensor | None] = []
        for function in (block, functools.partial(call, block)):
            x.grad, hidden = None, x * 1
            for enabled in (True, False, True, False):
                with run.autocast(enabled=enabled):
                    hidden = function(hidden.float())
            (hidden.sum() * factor).backward()
            gradients.append(x.grad)
        run.check(f"the gradient times {factor}", gradients[1], gradients[0])


def restores_the_region(run: Run) -> None:
    """Whatever surrounds the backward pass, however often it runs, and however it is called."""
    seen, reentrant = [], run.variant == "reentrant"

    def block(x: torch.Tensor) -> torch.Tensor:
        state = (*autocast_state(run.device), torch.is_autocast_cache_enabled())
        seen.append((*state, x.dtype, x.sum().item()))
        return (x @ x).tanh()

    call = functools.partial(checkpoint, use_reentrant=reentrant)
    ways = {
        "plain": lambda x: call(block, x),
        "no random state": lambda x: call(block, x, preserve_rng_state=False),
        "nested": lambda x: call(lambda y: call(block, y * 1).tanh(), x),
    }
    if not reentrant:
        ways["by keyword"] = lambda x: call(block, x=x)
        ways["by closure"] = lambda x: call(lambda: block(x))
    regions: list[dict[str, Any]] = [{}, {"enabled": False}, {"cache_enabled": False}]
    regions += [{"dtype": torch.bfloat16}] * has_bf16(run)
    for (name, way), forward, backward in itertools.product(ways.items(), regions, regions):
        seen.clear()
        x = torch.randn(2, 2).to(run.device).requires_grad_()
        with run.autocast(**forward):
            output = way(x)
        for _ in range(2):
            with run.autocast(**backward):
                output.sum().backward(retain_graph=True)
        run.check(f"recomputes of {forward} under {backward}, {name}", set(seen[1:]), {seen[0]})


VARIANTS = ["reentrant", "non-reentrant"]

CASE = Case(
    Invariant("same-gradients", recomputes, variants=VARIANTS),
    Invariant("several-regions", several_regions, variants=VARIANTS),
    Invariant("same-region", restores_the_region, variants=VARIANTS),
    sources=["https://github.com/pytorch/pytorch/issues/37730"],
)
