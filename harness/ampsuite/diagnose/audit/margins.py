"""Where it is close: headroom and error by layer, underflow, and the loss scales that work."""

import math

import torch

from ampsuite.diagnose.audit import sketches
from ampsuite.diagnose.audit.passes import DTYPES
from ampsuite.diagnose.audit.places import is_inside
from ampsuite.diagnose.audit.results import LARGEST, Fp32Plan, GradientRange, LayerRange
from ampsuite.diagnose.audit.suspects import errors_by_call, errors_by_layer
from ampsuite.diagnose.audit.trials import HIGHEST_EXPONENT, PlanRun, PrecisionBench
from ampsuite.diagnose.audit.watching import SeenPass

_LOWEST_EXPONENT = -24
_ROUNDINGS_THAT_SHOW = 4  # an error of this many epsilons is more than one layer's rounding
_HARMLESS_GRADIENT_ERROR = 0.01


def layer_ranges(
    bench: PrecisionBench, before: PlanRun, final: PlanRun, plan: Fp32Plan
) -> list[LayerRange]:
    """In the order in which they finish, with the worst of all batches."""
    twins = [batch.reference for batch in bench.batches]
    dtype, modules = DTYPES[bench.precision], dict(bench.rig.model.named_modules())
    errors, planned = _errors(before, twins), _errors(final, twins) if plan else {}
    narrow = _highest([seen.peaks for seen in final.passes])
    wide = _highest([each.peaks for each in twins])
    outputs = _highest([{n: s.peak} for each in twins for (n, _), s in each.layers.items()])
    gradients = _highest(
        [{n: s.peak} for each in twins for (n, _), s in each.layer_gradients.items()]
    )
    overflowed = {each.at.module for each in final.worst[0].overflows if not final.holds}
    layers = []
    for name in dict.fromkeys(name for each in twins for name in each.modules):
        is_kept = any(name == each or is_inside(name, each) for each in plan.keep_in_fp32)
        at_risk = wide.get(name) if is_kept or name in overflowed else narrow.get(name)
        counts = [c for each in twins for (n, _), c in each.layer_exponents.items() if n == name]
        layers.append(
            LayerRange(
                name=name,
                kind=type(modules[name]).__name__,
                peak=at_risk or outputs.get(name, 0.0),
                headroom=LARGEST[bench.precision] / at_risk if at_risk else None,
                error=errors.get(name),
                planned_error=planned.get(name),
                gradient_peak=gradients.get(name),
                underflow=_underflow(counts, dtype, 1.0) if counts else None,
            )
        )
    return layers


def _errors(attempt: PlanRun, twins: list[SeenPass]) -> dict[str | None, float]:
    pairs = zip(attempt.passes, twins, strict=False)
    return _highest([errors_by_layer(seen.layers, each.layers) for seen, each in pairs])


def _highest(
    tables: list[dict[str, float]] | list[dict[str | None, float]],
) -> dict[str | None, float]:
    highest: dict[str | None, float] = {}
    for table in tables:
        for name, value in table.items():
            highest[name] = max(value, highest.get(name, 0.0))
    return highest


def where_error_grows(before: PlanRun, dtype: torch.dtype) -> str | None:
    seen, reference = before.worst
    limit = _ROUNDINGS_THAT_SHOW * torch.finfo(dtype).eps
    errors = errors_by_call(seen.layers, reference.layers)
    return next((name for name, error in errors if error > limit), None)


def gradient_range(
    bench: PrecisionBench, final: PlanRun, plan: Fp32Plan, passes: int
) -> GradientRange | None:
    """It spends at most `passes` on the scales."""
    if not any(batch.reference.gradients for batch in bench.batches):
        return None
    dtype = DTYPES[bench.precision]
    counts = []
    for seen, batch in zip(final.passes, bench.batches, strict=False):
        for spot, each in batch.reference.layer_exponents.items():
            counts += [each] * (spot in seen.layers and seen.layers[spot].dtype is dtype)
        for name, each in batch.reference.weight_exponents.items():
            counts += [each] * (name.rpartition(".")[0] in seen.peaks)
    unscaled = _underflow(counts, dtype, 1.0)
    if not (bench.scales and final.holds and any(seen.backward_peak for seen in final.passes)):
        return GradientRange(unscaled, _underflow(counts, dtype, final.agreement.loss_scale))
    lowest, highest = _working_exponents(bench, final, plan, bench.passes + passes)
    scaled = _underflow(counts, dtype, 2.0**highest)
    return GradientRange(unscaled, scaled, 2.0**lowest, 2.0**highest)


def _underflow(counts: list[torch.Tensor], dtype: torch.dtype, scale: float) -> float:
    return sketches.underflow(torch.stack(counts).sum(0), dtype, scale) if counts else 0.0


def _working_exponents(
    bench: PrecisionBench, final: PlanRun, plan: Fp32Plan, until: int
) -> tuple[int, int]:
    """A scale works if it does not double the error of the gradient."""
    allowed = max(2 * (final.agreement.gradient_error or 0), _HARMLESS_GRADIENT_ERROR)

    def works(exponent: int) -> bool:
        if bench.passes >= until:
            return False
        found = bench.at_scale(plan, exponent)
        return found.holds and (found.agreement.gradient_error or 0) <= allowed

    # Backward is linear in the scale, so its peak tells the highest.
    top = min(final.exponent + final.room, HIGHEST_EXPONENT)
    highest = top if top > final.exponent and works(top) else final.exponent
    fails, lowest = 0, final.exponent
    if lowest > 0 and works(0):
        lowest = 0
    while lowest - fails > 1:
        middle = (fails + lowest) // 2
        fails, lowest = (fails, middle) if works(middle) else (middle, lowest)
    return lowest, highest


def scale_below_one(bench: PrecisionBench, before: PlanRun) -> float | None:
    """torch's scaler has no floor, so it may get by where backward overflows at a scale of 1."""
    if before.agreement.fault != "backward-overflow" or not bench.scales:
        return None
    probe = bench.at_scale(Fp32Plan(), _LOWEST_EXPONENT)
    exponent = min(probe.exponent + probe.room - 1, -1)
    if probe.agreement.fault == "backward-overflow" or exponent < _LOWEST_EXPONENT:
        return None
    return math.ldexp(1, exponent) if bench.at_scale(Fp32Plan(), exponent).holds else None
