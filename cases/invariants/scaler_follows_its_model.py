"""The scaler follows a reference model through generated runs

Each seed draws the scaler's settings and a run of clean steps, overflows, early unscaling, changed
settings, scales set by hand, and checkpoints of every kind. After each iteration the scale, the
growth counter and the weights must equal those of a scaler in plain Python beside plain SGD.
"""

import copy
import pickle
import random

import torch

from ampsuite.case import Case, Invariant, Run
from ampsuite.compat.api import growth_counter
from ampsuite.models.oracle import backward_with, gradient_of, new_weights, weights_of


def generated_run(run: Run) -> None:
    draw = random.Random(run.variant)
    growth, backoff = draw.choice([1.5, 2.0, 3.0]), draw.choice([0.25, 0.5, 0.6])
    rule = {"growth_factor": growth, "backoff_factor": backoff}
    rule["growth_interval"] = draw.randint(1, 5)
    scale, clean_steps = draw.choice([2.0**-6, 3.0, 1000.0, 2.0**16, 2.0**40]), 0
    scaler = run.scaler(init_scale=scale, **rule)
    used = run.scaler(growth_interval=99)
    weights = new_weights(run, 1, 3, 40, 7)
    used.scale(weights[0])
    optimizers = [torch.optim.SGD([{"params": [w]} for w in weights[i::2]], lr=0.1) for i in (0, 1)]
    expected, overflows_left = weights_of(weights), 0
    for step in range(120):
        slopes = backward_with(scaler, weights)
        run.check(f"gradient {step}", weights[2].grad, slopes[2] * scale, rtol=1e-5)
        overflows_left = overflows_left or draw.choice([0] * 12 + [1, 1, 4])
        overflowed = draw.sample(range(4), draw.choice([1, 1, 2])) if overflows_left else []
        overflows_left = max(0, overflows_left - 1)
        for index in overflowed:
            place = draw.randrange(len(weights[index]))
            gradient_of(weights[index])[place] = draw.choice([torch.inf, -torch.inf, torch.nan])
        for number in draw.sample(range(2), 2):
            if draw.random() < 0.5:
                scaler.unscale_(optimizers[number])
            scaler.step(optimizers[number])
            if all(index % 2 != number for index in overflowed):
                for index in (number, number + 2):
                    expected[index] -= 0.1 * slopes[index]
        if draw.random() < 0.05:
            scale = draw.choice([0.5, 96.0, 2.0**20])
            scaler.update(scale)
        else:
            scaler.update()
            grows = not overflowed and clean_steps + 1 == rule["growth_interval"]
            scale *= rule["backoff_factor"] if overflowed else rule["growth_factor"] if grows else 1
            clean_steps = 0 if overflowed or grows else clean_steps + 1
        if draw.random() < 0.1:
            values = [draw.choice([1.5, 2.0, 4.0]), draw.choice([0.125, 0.5, 0.75])]
            values.append(clean_steps + draw.randint(1, 4))
            name, value = draw.choice(list(zip(rule, values, strict=True)))
            getattr(scaler, f"set_{name}")(value)
            rule[name] = value
        how = draw.choice(["new", "used", "pickle", "copy"]) if draw.random() < 0.15 else None
        if how in ("pickle", "copy"):
            scaler = copy.deepcopy(scaler) if how == "copy" else pickle.loads(pickle.dumps(scaler))
        elif how:
            other = used if how == "used" else run.scaler(init_scale=7.0, growth_factor=9.0)
            other.load_state_dict(scaler.state_dict())
            scaler, used = other, scaler
        run.check(f"scale {step}", scaler.get_scale(), scale, rtol=1e-5)
        run.check(f"growth counter {step}", growth_counter(scaler), clean_steps)
        run.check(f"weights {step}", weights, expected, atol=1e-4)


CASE = Case(
    Invariant("seed", generated_run, variants=["1", "2", "3", "4", "5", "6"]),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
