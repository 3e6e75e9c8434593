"""An audit in sentences, for the terminal, the page and the JSON alike."""

import linecache
import math
from collections.abc import Iterator, Sequence

from ampsuite.diagnose.audit.results import (
    LOSS_TOLERANCE,
    AuditReport,
    Closeness,
    CodeLine,
    Fp32Plan,
    Overflow,
    PrecisionAudit,
    StepCost,
)

_SCALER_STARTS_AT = 65536
_TIGHT = 2  # a headroom that another batch may use up
_LITTLE_LEFT = 0.1  # of the arithmetic in 16 bits
_NOT_MEASURED = {
    "not-asked": "Time and memory were not measured.",
    "emulated": "Emulated, so there is no figure for time or memory.",
    "no-plan": "Time and memory were not measured, since the step fails.",
    "too-slow": "Time and memory were not measured: raise --timing-seconds to wait for that.",
}
_KEEPING = """\
import functools
import torch

def widen(x):
    if type(x) in (tuple, list):
        return type(x)(map(widen, x))
    if type(x) is dict:
        return {{key: widen(item) for key, item in x.items()}}
    return x.float() if getattr(x, "dtype", None) in (torch.half, torch.bfloat16) else x

def in_fp32(forward, *args, **kwargs):
    with torch.autocast("{device}", enabled=False):
        return forward(*widen(args), **widen(kwargs))

for name in {names}:
    layer = model.get_submodule(name){widen_weights}
    layer.forward = functools.partial(in_fp32, layer.forward)"""


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    if not math.isfinite(share):
        return "not finite"
    if 0 < share < 1e-5:
        return "<0.001%"
    return f"{100 * share:,.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"


def power(scale: float) -> str:
    return "1" if scale == 1 else f"2**{round(math.log2(scale))}"


def layer(name: str | None) -> str:
    return "the loss" if name is None else name or "the model's own forward"


def _count(things: Sequence[object], noun: str) -> str:
    return f"{len(things)} {noun}{'s' * (len(things) != 1)}"


def source(line: CodeLine) -> str:
    return f"{line}  {linecache.getline(line.file, line.line).strip()}".strip()


def overflow(found: Overflow) -> str:
    op = f"the backward of {found.op}" if found.backward else found.op
    return f"{op.replace('to_copy', 'a cast')} in {layer(found.at.module)} ({found.at})"


def setting(report: AuditReport) -> str:
    batches = "1 batch" if report.batches == 1 else f"{report.batches} batches"
    work = "forward and backward" if report.has_backward else "forward only"
    where = {
        "gpu": report.device,
        "cpu": "the CPU, under its own cast policy",
        "emulated": "the CPU, under CUDA's cast policy (emulated)",
    }[report.evidence]
    return f"{report.model}: {batches}, {work}, torch {report.torch} on {where}"


def _fault(seen: Closeness) -> str:
    return {
        "raises": f"it raises at {seen.raised_at}",
        "overflow": "the forward pass overflows",
        "loss": f"the loss is {number(seen.loss)}, against {number(seen.twin_loss)} in fp32",
        "outputs": f"the outputs are off by {percent(seen.output_error)}",
        "coarse-targets": f"rounding is {percent(seen.target_rounding)} of the targets' spread",
        "backward-overflow": "backward overflows, even with no loss scale",
        "lost-gradients": f"the gradient vanishes for {_count(seen.lost_gradients, 'weight')}",
        "gradients": f"the gradients are off by {percent(seen.gradient_error)}",
    }[str(seen.fault)]


def _remedy(plan: Fp32Plan) -> str:
    modules = _count(plan.keep_in_fp32, "layer")
    parts = ["the whole model" if "" in plan.keep_in_fp32 else modules] * bool(plan.keep_in_fp32)
    lines = {str(each) for each in plan.lines}
    return " and ".join(parts + [_count(list(lines), "line")] * bool(lines)) + " in fp32"


def verdict(found: PrecisionAudit) -> str:
    if found.safe:
        return "safe as it stands."
    if found.before.fault == "unavailable":
        return "not audited: this torch has no such autocast on this device."
    if not found.plan_works:
        return f"not safe: {_fault(found.before)}. No plan mends that."
    return f"not safe: {_fault(found.before)}. Safe with {_remedy(_practical(found))}."


def _practical(found: PrecisionAudit) -> Fp32Plan:
    return found.narrower if found.narrower and "" in found.keep_in_fp32 else found.plan


def _leaves_little(found: PrecisionAudit) -> bool:
    if found.safe or found.cost is None or _practical(found) is found.narrower:
        return False
    return found.cost.share_in_16_bits < _LITTLE_LEFT


def recommendation(report: AuditReport) -> str:
    usable = [e for e in report.precisions.values() if e.plan_works and not _leaves_little(e)]
    if not usable:
        has_plan = any(each.plan_works for each in report.precisions.values())
        return "Stay in fp32" + (": a safe plan leaves too little in 16 bits." if has_plan else ".")

    def drawbacks(found: PrecisionAudit) -> tuple[bool, ...]:
        lacking = report.evidence == "gpu" and not (found.cost and found.cost.native)
        # bf16 needs no scaler and has range to spare. With no backward, fp16's finer steps win.
        is_fp16 = found.name == "fp16"
        needs_care = is_fp16 and (report.has_backward or _is_tight(found))
        return lacking, not found.safe, _only_just_holds(found), needs_care, not is_fp16

    best = min(usable, key=drawbacks)
    advice = f"Use {best.name}" + ("" if best.safe else f" with {_remedy(_practical(best))}")
    if best.gradients and best.gradients.lowest_scale:
        starts_low = best.gradients.lowest_scale > _SCALER_STARTS_AT
        start = f"(init_scale={power(best.gradients.lowest_scale)})" * starts_low
        advice += f", {'with' if best.safe else 'and'} a GradScaler{start}"
    if best.cost and (best.cost.native is False or _is_slower(best.cost)):
        advice += ", but expect no speed from it on this hardware"
    return f"{advice}."


def _only_just_holds(found: PrecisionAudit) -> bool:
    error = (found.after or found.before).loss_error or 0
    return found.plan_works and LOSS_TOLERANCE / 2 < error <= LOSS_TOLERANCE


def _is_slower(cost: StepCost) -> bool:
    return cost.time is not None and cost.time.verdict in ("slower", "same")


def _is_tight(found: PrecisionAudit) -> bool:
    return any(
        1 <= (each.headroom or 0) < _TIGHT
        for each in found.layers
        if each.name not in found.keep_in_fp32
    )


def errors(seen: Closeness) -> str:
    parts = {
        "loss": seen.loss_error,
        "outputs": seen.output_error,
        "gradients": seen.gradient_error,
    }
    said = [f"{name} {percent(error)}" for name, error in parts.items() if error is not None]
    return seen.raised or ", ".join(said)


def units(found: PrecisionAudit, plan: Fp32Plan) -> list[str]:
    over = {each.name: each.peak for each in found.layers if (each.headroom or _TIGHT) < _TIGHT}
    modules = [
        (name or "the whole model") + (f", which reaches {over[name]:,.0f}" if name in over else "")
        for name in plan.keep_in_fp32
    ]
    return [*modules, *dict.fromkeys(map(source, plan.lines))]


def evidence(found: PrecisionAudit) -> Iterator[tuple[str, str]]:
    yield from (("Overflows at", overflow(each)) for each in found.overflows[:1])
    yield "Error", errors(found.before)
    if found.after:
        yield "With the plan", errors(found.after)


def margins(found: PrecisionAudit) -> Iterator[tuple[str, str]]:
    running = [
        each
        for each in found.layers
        if (each.headroom or 0) >= 1 and each.name not in found.keep_in_fp32
    ]
    if found.name == "fp16" and running:
        least = min(running, key=lambda each: each.headroom or 0)
        warning = " Another batch may overflow there." * _is_tight(found)
        room = f"{least.headroom:,.1f}x at {layer(least.name)}"
        yield "Headroom", f"{room}, which reaches {number(least.peak)}.{warning}"
    if found.error_grows_at is not None:
        yield "Error grows", f"first at {layer(found.error_grows_at)}."
    if (ranges := found.gradients) and (found.name == "fp16" or ranges.underflow_unscaled):
        text = f"{percent(ranges.underflow_unscaled)} underflow with no loss scale"
        if ranges.lowest_scale and ranges.highest_scale:
            low, high = power(ranges.lowest_scale), power(ranges.highest_scale)
            text += f", {percent(ranges.underflow_scaled)} at {high}. Scales {low} to {high} work"
        yield "Gradients", f"{text}."
    if found.updates:
        lost = f"{percent(found.updates.share)} would round away"
        yield "Updates", f"{lost} if the weights themselves were {found.name}."


def costs(report: AuditReport, found: PrecisionAudit) -> Iterator[tuple[str, str]]:
    if (cost := found.cost) is None:
        return
    if cost.native is False:
        yield "Hardware", f"{report.device} has no {found.name} arithmetic."
    elif cost.tensor_cores is False:
        yield "Hardware", f"{report.device} has no tensor cores for {found.name}."
    if cost.time and cost.peak_bytes is not None and cost.fp32_peak_bytes is not None:
        took = cost.time
        ratio = f"{took.ratio:.2f}x fp32's time ({took.low:.2f} to {took.high:.2f})"
        memory = f"{megabytes(cost.peak_bytes)} against {megabytes(cost.fp32_peak_bytes)}"
        yield "Step", f"{ratio}; peak memory {memory}."
    elif cost.not_measured:
        yield "Step", _NOT_MEASURED[cost.not_measured]
    if found.before.raised and not found.plan_works:
        return
    casts = f"{cost.casts:,} casts write {percent(cost.cast_share)} of the bytes"
    copies = f"weight copies take {megabytes(cost.weight_copy_bytes)}"
    yield "Arithmetic", f"{percent(cost.share_in_16_bits)} in 16 bits; {casts}; {copies}."
    if (share := sum(each.share for each in cost.odd_shapes)) >= 0.01:
        worst = cost.odd_shapes[0]
        example = f"{layer(worst.module)} ({' by '.join(map(str, worst.sizes))})"
        yield "Tensor cores", f"{percent(share)} of it has sizes not divisible by 8, as {example}."


def cautions(report: AuditReport, found: PrecisionAudit) -> Iterator[str]:
    if _only_just_holds(found):
        yield "The loss is only just within 1%, so another batch may not be. Audit a few."
    if found.held_by_luck:
        yield "Your batch is within 1% by luck: the error above is with slightly shaken weights."
    if not found.minimal:
        yield "The search ran out of trials, so a smaller plan may exist."
    if found.scale_below_one:
        scale = power(found.scale_below_one)
        yield f"It also works with no plan at a loss scale of {scale}, if the scaler goes below 1."
    if found.other_dtype_ran:
        yield "The code itself puts some work in the other 16-bit dtype. That ran as written."
    if found.name == "fp16" and "fp16" in report.weight_dtypes and report.has_backward:
        yield "GradScaler refuses fp16 weights: keep those that train in fp32."


def plain_torch(report: AuditReport, plan: Fp32Plan) -> str:
    """What `plan.apply(model)` does, without ampsuite."""
    parts = []
    if plan.keep_in_fp32:
        rows = "".join(f"    {name!r},\n" for name in plan.keep_in_fp32)
        parts.append(
            _KEEPING.format(
                device="cpu" if report.evidence == "cpu" else "cuda",
                names=f"[\n{rows}]" if len(rows) > 70 else repr(plan.keep_in_fp32),
                widen_weights=".float()" * bool({"fp16", "bf16"} & set(report.weight_dtypes)),
            )
        )
    if plan.lines:
        parts.append("# Put these under torch.autocast(..., enabled=False), on .float() inputs:")
        parts += dict.fromkeys(f"#   {source(line)}" for line in plan.lines)
    return "\n".join(parts)
