"""Under a scale that is a power of two, training is the same to the bit as without a scaler

Multiplying by such a scale and dividing again loses nothing. So a copy with no scaler, which leaves
out the iterations that overflow, has to end each iteration with equal weights. Each seed draws the
weights' dtypes and layouts, and a run with idle, late and replaced weights, accumulation, clipping
and both ways to clear gradients.
"""

import random
from typing import Any
from unittest.mock import Mock

import torch
from torch import nn

from ampsuite.case import Case, Invariant, Run, needs
from ampsuite.case.needs import scales_bf16
from ampsuite.models.oracle import odd_weights, plant_overflow

SETTINGS: dict[str, dict[str, Any]] = {
    "SGD": {"weight_decay": 0.1},
    "Adam": {"eps": 0.1, "amsgrad": True},
    "AdamW": {"eps": 0.1},
    "Adagrad": {"eps": 0.1},
}


class Tagged(nn.Parameter):
    """Libraries subclass Parameter to mark what is sharded or quantised."""


def build(run: Run, values: list[torch.Tensor], **kernel: bool) -> tuple[list[Any], Any]:
    kinds = [nn.Parameter, Tagged, torch.Tensor.requires_grad_]
    weights = [kinds[i % 3](each.detach().clone()) for i, each in enumerate(values)]
    groups = [{"params": weights[:2]}, {"params": weights[2:-1], "lr": 0.03}]
    optimizer = getattr(torch.optim, run.variant)(groups, lr=0.1, **SETTINGS[run.variant], **kernel)
    optimizer.step = Mock(wraps=optimizer.step)  # on the instance, as schedulers wrap it
    return weights, optimizer


def draw_weights(run: Run, draw: random.Random, fused: bool) -> list[torch.Tensor]:
    dtypes = [torch.float32, torch.float64] + [torch.bfloat16] * scales_bf16(run)
    sizes = [draw.choice([1, 5, 16, 67, 1030]) for _ in range(5)]
    weights = [torch.randn(size, dtype=draw.choice(dtypes)).to(run.device) for size in sizes]
    odd = odd_weights(run)
    weights += odd[:1] if fused else odd  # fused kernels assume one memory order
    return draw.sample(weights, len(weights))


def generated_run(run: Run, seed: int, **kernel: bool) -> None:
    draw = random.Random(f"{run.variant} {kernel} {seed}")
    values = draw_weights(run, draw, "fused" in kernel)
    scale = draw.choice([0.25, 1, 64, 65536.0, 2.0**24])
    off = run.scaler(enabled=False)
    on = run.scaler(init_scale=scale, growth_interval=2)
    plain, scaled = (build(run, values, **kernel) for _ in range(2))
    grows = run.variant != "Adagrad"  # Adagrad makes its state only when it is built
    for step in range(14):
        held = len(values) if grows and step >= 6 else len(values) - 1
        used = draw.sample(range(held), draw.randint(1, held))
        slopes = [{i: torch.randn_like(values[i]) for i in used} for _ in range(draw.randint(1, 2))]
        to_none, overflows = draw.random() < 0.5, draw.random() < 0.3
        clipping = draw.choice([None, None, "clip_grad_norm_", "clip_grad_value_"])
        for (weights, optimizer), scaler in ((plain, off), (scaled, on)):
            if grows and step == 6:
                optimizer.add_param_group({"params": weights[-1:]})
            if step == 9:  # as after resizing an embedding
                group, state = optimizer.param_groups[0], optimizer.state.pop(weights[0], {})
                weights[0] = group["params"][0] = nn.Parameter(weights[0].detach().clone())
                optimizer.state[weights[0]] = state
            optimizer.zero_grad(set_to_none=to_none)
            optimizer.step.reset_mock()
            for part in slopes:
                scaler.scale(sum((weights[i] * part[i]).sum() for i in used)).backward()
            if overflows and scaler is off:
                continue
            if overflows:
                plant_overflow(
                    weights[used[0]], value=draw.choice([torch.inf, -torch.inf, torch.nan])
                )
            if clipping:
                scaler.unscale_(optimizer)
                getattr(nn.utils, clipping)([w for w in weights if w.grad is not None], 0.5)
            scaler.step(optimizer)
            scaler.update()
        what = f"after step {step} of run {seed} with {kernel}"
        run.check(f"weights {what}", all(map(torch.equal, scaled[0], plain[0])), True)
        if not (overflows and "fused" in kernel):  # a fused step may be called, and skip by itself
            run.check(f"calls {what}", scaled[1].step.call_count, int(not overflows))


def unfused(run: Run) -> None:
    for seed in range(4):
        generated_run(run, seed, foreach=bool(seed % 2))


def fused(run: Run) -> None:
    for seed in range(4):
        generated_run(run, seed, fused=True)


def has_the_kernel(run: Run) -> str | None:
    return needs.fused(run.variant)(run) or needs.torch_from("2.1", "a sound fused step")(run)


CASE = Case(
    Invariant("for-loop-and-foreach", unfused, variants=list(SETTINGS)),
    Invariant("fused", fused, variants=list(SETTINGS), needs=[has_the_kernel]),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
