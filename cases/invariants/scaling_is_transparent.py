"""Under a scale that is a power of two, training is the same to the bit as without a scaler

Multiplying by such a scale and dividing again loses nothing. So a twin with no scaler, which leaves
out the iterations that overflow, has to end each iteration with equal weights. Each seed draws the
weights' dtypes and layouts, and a run with idle, late and replaced weights, accumulation, clipping
and both ways to clear gradients.
"""

import math
import random
from typing import Any

import torch
from torch import nn

from ampsuite.case import Case, Invariant, Run, needs
from ampsuite.models.oracle import new_weights, odd_weights, spoil

SETTINGS: dict[str, dict[str, Any]] = {
    "SGD": {"weight_decay": 0.1},
    "Adam": {"eps": 0.1, "amsgrad": True},
    "AdamW": {"eps": 0.1},
    "Adagrad": {"eps": 0.1},
}


class Tagged(nn.Parameter):
    """Libraries subclass Parameter to mark what is sharded or quantised."""


class Trainer:
    def __init__(self, run: Run, values: list[torch.Tensor], scaler: Any, **form: bool) -> None:
        kinds = [nn.Parameter, Tagged, torch.Tensor.requires_grad_]
        self.weights = [kinds[i % 3](each.detach().clone()) for i, each in enumerate(values)]
        groups = [{"params": self.weights[:2]}, {"params": self.weights[2:-1], "lr": 0.03}]
        options = SETTINGS[run.variant] | form
        self.optimizer = getattr(torch.optim, run.variant)(groups, lr=0.1, **options)
        self.scaler, self.calls = scaler, 0
        step = self.optimizer.step

        def counted() -> None:  # on the instance, as schedulers and frameworks wrap it
            self.calls += 1
            step()

        self.optimizer.step = counted

    def replace_first_weight(self) -> None:
        """As after resizing an embedding."""
        group = self.optimizer.param_groups[0]
        state = self.optimizer.state.pop(self.weights[0], {})
        self.weights[0] = group["params"][0] = nn.Parameter(self.weights[0].detach().clone())
        self.optimizer.state[self.weights[0]] = state

    def backward(self, slopes: list[dict[int, torch.Tensor]], to_none: bool) -> None:
        self.optimizer.zero_grad(set_to_none=to_none)
        for micro_batch in slopes:
            losses = [(self.weights[i] * slope).sum() for i, slope in micro_batch.items()]
            self.scaler.scale(sum(losses)).backward()

    def step(self, clipping: str | None) -> None:
        if clipping:
            self.scaler.unscale_(self.optimizer)
            getattr(nn.utils, clipping)([w for w in self.weights if w.grad is not None], 0.5)
        self.scaler.step(self.optimizer)
        self.scaler.update()


def draw_weights(run: Run, draw: random.Random, fused: bool) -> list[torch.Tensor]:
    dtypes = [torch.float32, torch.float64]
    dtypes += [torch.bfloat16] * (needs.bf16_gradients(run) is None)
    sizes = [draw.choice([1, 5, 16, 67, 1030]) for _ in range(5)]
    weights = [new_weights(run, size, dtype=draw.choice(dtypes))[0] for size in sizes]
    weights += odd_weights(run)[: 1 if fused else None]  # fused kernels assume one memory order
    return draw.sample(weights, len(weights))


def generated_run(run: Run, seed: int, **form: bool) -> None:
    draw = random.Random(f"{run.variant} {form} {seed}")
    values = draw_weights(run, draw, "fused" in form)
    scale = draw.choice([0.25, 1, 64, 65536.0, 2.0**24])
    scaled = Trainer(run, values, run.scaler(init_scale=scale, growth_interval=2), **form)
    plain = Trainer(run, values, run.scaler(enabled=False), **form)
    held = len(values) - 1
    for step in range(14):
        if step == 6 and run.variant != "Adagrad":  # Adagrad makes its state only when it is built
            held += 1
            for each in (scaled, plain):
                each.optimizer.add_param_group({"params": each.weights[-1:]})
        if step == 9:
            scaled.replace_first_weight()
            plain.replace_first_weight()
        used = draw.sample(range(held), draw.randint(1, held))
        slopes = [{i: torch.randn_like(values[i]) for i in used} for _ in range(draw.randint(1, 2))]
        to_none, overflows = draw.random() < 0.5, draw.random() < 0.3
        clipping = draw.choice([None, None, "clip_grad_norm_", "clip_grad_value_"])
        scaled.backward(slopes, to_none)
        plain.backward(slopes, to_none)
        if overflows:
            spoil(scaled.weights[used[0]], value=draw.choice([math.inf, -math.inf, math.nan]))
        else:
            plain.step(clipping)
        scaled.calls = 0
        scaled.step(clipping)
        what = f"after step {step} of run {seed} with {form}"
        same = [a.equal(b) for a, b in zip(scaled.weights, plain.weights, strict=True)]
        run.check(f"which weights are equal {what}", same, [True] * len(same))
        if not (overflows and "fused" in form):  # a fused step may be called, and skip by itself
            run.check(f"calls {what}", scaled.calls, int(not overflows))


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
