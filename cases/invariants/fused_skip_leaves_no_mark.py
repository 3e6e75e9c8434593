"""A fused optimizer that skips its very first steps ends as if they had never been

A fused optimizer is called even on an overflow, and counts the step before it knows. It has to take
that back, also while its state is new. The oracle here is Adam's formula, written out.
"""

import itertools

import torch

from ampsuite.case import Case, Invariant, Run, needs
from ampsuite.case.needs import scales_bf16
from ampsuite.models.oracle import backward_with, new_weights, plant_overflow, weights_of


def skips_first(run: Run) -> None:
    for lr in (0.1, torch.tensor(0.1, device=run.device)):
        weights, scaler = new_weights(run, 5, 40), run.scaler()
        optimizer = getattr(torch.optim, run.variant)(
            weights, lr=lr, eps=0.01, weight_decay=0.2, fused=True
        )
        expected = torch.cat(weights).detach().double()
        mean, square, count = torch.zeros_like(expected), torch.zeros_like(expected), 0
        for overflow in (True, True, False, False, True, False):
            gradient = torch.cat(backward_with(scaler, weights)).double()
            if overflow:
                plant_overflow(weights[1])
            else:
                count += 1
                if run.variant == "Adam":
                    gradient += 0.2 * expected
                else:
                    expected *= 1 - 0.1 * 0.2
                mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
                expected -= (
                    0.1 * mean / (1 - 0.9**count) / ((square / (1 - 0.999**count)).sqrt() + 0.01)
                )
            scaler.step(optimizer)
            scaler.update()
            states = [optimizer.state[weight] for weight in weights]
            run.check("step counts", [int(state["step"]) for state in states], [count, count])
            run.check("weights", torch.cat(weights).detach().double(), expected, atol=1e-5)
            run.check(
                "second moments",
                torch.cat([s["exp_avg_sq"] for s in states]).double(),
                square,
                rtol=1e-3,
            )
        backward_with(run.scaler(enabled=False), weights)
        optimizer.step()
        run.check(
            "a plain step afterwards counts", int(optimizer.state[weights[0]]["step"]), count + 1
        )


def mixed_dtypes(run: Run) -> None:
    """Each dtype is a kernel call of its own, which has to hear of the scale and the overflow."""
    dtypes = (torch.float32, torch.float64, torch.float16)
    weights = [new_weights(run, 70, dtype=dtype)[0] for dtype in dtypes]
    optimizer = getattr(torch.optim, run.variant)(weights, 0.5, eps=1.0, weight_decay=0, fused=True)
    scaler, expected = run.scaler(), weights_of(weights)
    for overflowed in (*weights, None):
        slopes = backward_with(scaler, weights)
        if overflowed is None:
            expected = [w - 0.5 * g / (g.abs() + 1) for w, g in zip(expected, slopes, strict=True)]
        else:
            plant_overflow(overflowed)
        scaler.step(optimizer)
        scaler.update()
        run.check("weights", weights_of(weights), expected, atol=0.01 if overflowed is None else 0)


def sixteen_bit_weights(run: Run) -> None:
    """The scale and the step count stay in fp32, where neither would fit the weights' dtype."""
    dtypes = [torch.float16] + [torch.bfloat16] * scales_bf16(run)
    for dtype, scale in itertools.product(dtypes, (259.0, 2.0**17)):
        (weight,) = new_weights(run, 64, dtype=dtype)
        scaler = run.scaler(init_scale=scale)
        optimizer = getattr(torch.optim, run.variant)([weight], eps=1.0, fused=True)
        scaler.scale(weight)
        weight.grad = torch.linspace(1000, 2000, 64).to(weight)
        true = weight.grad.double() / scale
        scaler.step(optimizer)
        run.check(f"{dtype} gradients over {scale}", weight.grad.double(), true, rtol=2**-8)
        optimizer.state[weight]["step"].fill_(70_001)
        optimizer.load_state_dict(optimizer.state_dict())
        run.check("a loaded step count", optimizer.state[weight]["step"].item(), 70_001.0)


def has_the_kernel(run: Run) -> str | None:
    return needs.fused(run.variant)(run) or needs.torch_from("2.1", "a tensor learning rate")(run)


CASE = Case(
    Invariant("first-steps", skips_first, variants=["Adam", "AdamW"], needs=[has_the_kernel]),
    Invariant("mixed-dtypes", mixed_dtypes, variants=["Adam", "AdamW"], needs=[has_the_kernel]),
    Invariant("16-bit", sixteen_bit_weights, variants=["Adam", "AdamW"], needs=[has_the_kernel]),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
