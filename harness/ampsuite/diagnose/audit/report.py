"""The report of an audit, and its sentences for the terminal, the page and the JSON alike."""

import dataclasses
import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ampsuite.common.text import counted, listed
from ampsuite.diagnose.audit.results import (
    Comparison,
    Fp32Plan,
    LostUpdates,
    Overflow,
    PrecisionAudit,
    StepCost,
)
from ampsuite.diagnose.formatting import as_terminal_text

_MOST_ROWS = 12
_NOTICEABLE = 0.01  # an error in the loss that a user would see in a log
_SCALER_STARTS_AT = 65536
_TIGHT = 2  # a headroom that another batch may use up
_LITTLE_LEFT = 0.1  # of the arithmetic in 16 bits
_STOPPED = {"timed-out": "ran out of time", "interrupted": "was interrupted"}
_NOT_MEASURED = {
    "not-asked": "Time and memory were not measured.",
    "emulated": "Emulated, so there is no figure for time or memory.",
    "no-plan": "Time and memory were not measured, since the step fails.",
    "no-fp32": "Time and memory were not measured: the batch or the code does not run in fp32.",
    "too-slow": "Time and memory were not measured: raise --timing-seconds to wait for that.",
}


@dataclass(frozen=True, repr=False)
class AuditReport:
    """What `ampsuite.audit` returns. `report["fp16"]` is the audit of that precision."""

    model: str
    torch: str
    device: str
    evidence: Literal["gpu", "cpu", "emulated"]
    batches: int
    has_loss: bool
    has_backward: bool
    weight_dtypes: list[str]
    interrupted: bool  # the verdicts are complete, and the plans and figures may not be
    precisions: dict[str, PrecisionAudit]

    @property
    def safe(self) -> bool:
        return all(each.safe for each in self.precisions.values())

    def __getitem__(self, precision: str) -> PrecisionAudit:
        return self.precisions[precision]

    def __repr__(self) -> str:
        return f"{verdicts_text(self)}\n{details_text(self)}"

    def to_json(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        for name, found in self.precisions.items():
            details = data["precisions"][name]
            data["precisions"][name] = {
                "safe": found.safe,
                "verdict": f"{verdict(found)} {remedy(found)}".strip(),
                **details.pop("plan"),
                "plan_works": found.plan_works,
                **details,
            }
        return {"safe": self.safe, "recommendation": recommendation(self), **_strict(data)}


def _strict(value: Any) -> Any:
    """JSON has no inf and no NaN, so they become strings that `float` reads."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


# For the terminal


def verdicts_text(report: AuditReport) -> str:
    """The first part of the answer, which is printed before the search for a plan."""
    verdicts = [f"{found.name}: {verdict(found)}" for found in report.precisions.values()]
    return as_terminal_text([setting(report), "", *verdicts])


def details_text(report: AuditReport) -> str:
    """The rest: each precision's plan and figures, the advice, and the code for the plans."""
    lines = []
    for found in report.precisions.values():
        if found.before.fault == "unavailable":
            continue
        lines += ["", f"{found.name:<17}{remedy(found)}".strip()]
        last = ""
        for label, text in _rows(report, found):
            lines.append(f"  {'' if label == last else label:<15}{text}")
            last = label
    lines += ["", recommendation(report)]
    codes: dict[str, list[str]] = {}
    for found in report.precisions.values():
        if found.plan and "" not in found.keep_in_fp32:
            codes.setdefault(found.code, []).append(found.name)
    for code, names in codes.items():
        call = f'ampsuite.audit(model, loss)["{names[0]}"].apply(model)'
        lines += ["", f"For {listed(names)}, `{call}`, or in plain torch:", ""]
        lines += textwrap.indent(code, "    ").split("\n")
    return as_terminal_text(lines)


def _rows(report: AuditReport, found: PrecisionAudit) -> Iterator[tuple[str, str]]:
    for label, plan in (("Keep in fp32", found.plan), ("Or only", found.narrower)):
        texts = units(found, plan) if plan else []
        yield from ((label, text) for text in texts[:_MOST_ROWS])
        if len(texts) > _MOST_ROWS:
            yield label, f"and {len(texts) - _MOST_ROWS} more"
    yield from evidence(found)
    yield from margins(found)
    yield from costs(report, found)
    yield from (("Note", text) for text in notes(report, found))


# Sentences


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


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}."


def verdict(found: PrecisionAudit) -> str:
    if found.safe:
        return "safe as it stands."
    return f"not {'audited' if found.before.fault == 'unavailable' else 'safe'}: {reason(found)}."


def reason(found: PrecisionAudit) -> str:
    """Why it is not safe, as a clause."""
    seen = found.before
    if found.updates and seen.fault == "lost-updates":
        return _lost_updates(found.updates)
    if excess := seen.excess:
        gradient = f"the gradient of {excess.name}" if excess.name else "the gradient"
        covered = f"the noise of training covers {percent(excess.allowed)}"
        return f"{gradient} is off by {percent(excess.error)}, where {covered}"
    targets = f"rounding is {percent(seen.target_rounding)} of the targets' spread"
    return {
        "unavailable": "this torch has no such autocast on this device",
        "fp16-weights": "the weights are fp16, and a GradScaler refuses those",
        "raises": f"it raises at {seen.raised_at}",
        "overflow": "the forward pass gives inf or NaN",
        "coarse-targets": targets if seen.target_rounding < math.inf else "the targets overflow",
        "loss": f"the loss is {number(seen.loss)}, against {number(seen.fp32_loss)} in fp32",
        "outputs": f"the outputs are off by {percent(seen.output_error)} of their spread",
        "backward-overflow": "backward overflows, even with no loss scale",
        "lost-gradients": f"the gradient is lost for {counted(len(seen.lost_gradients), 'weight')}",
    }[str(seen.fault)]


def _lost_updates(updates: LostUpdates) -> str:
    step = f"step of AdamW at {updates.assumed_lr:g}" if updates.assumed_lr else "step"
    if updates.progress_lost == math.inf:
        return f"the weights are in 16 bits, and one {step} makes them inf or NaN"
    return f"the weights are in 16 bits, and {percent(updates.share)} do not move in a {step}"


def remedy(found: PrecisionAudit) -> str:
    """What the search came to; empty if there was nothing to search for."""
    if found.safe or found.before.fault == "unavailable":
        return ""
    if found.plan_works:
        return f"Safe with {_changes(_practical(found))}."
    if found.search == "finished":
        return "No plan fixes that."
    return f"The search {_STOPPED[found.search]} before it found a plan."


def _changes(plan: Fp32Plan) -> str:
    parts = ["the weights"] if plan.fp32_weights else []
    if plan.keep_in_fp32:
        is_whole = "" in plan.keep_in_fp32
        parts.append("the whole model" if is_whole else counted(len(plan.keep_in_fp32), "layer"))
    if plan.lines:
        parts.append(counted(len(set(map(str, plan.lines))), "line"))
    return f"{listed(parts)} in fp32"


def _practical(found: PrecisionAudit) -> Fp32Plan:
    """Keeping the whole model in fp32 is no use, so the lines are advised where they will do."""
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
        return lacking, not found.safe, needs_care, not is_fp16

    best = min(usable, key=drawbacks)
    advice = f"Use {best.name}" + ("" if best.safe else f" with {_changes(_practical(best))}")
    if best.name == "fp16" and report.has_backward:
        lowest = (best.gradients and best.gradients.lowest_scale) or 1
        start = f"(init_scale={power(lowest)})" if lowest > _SCALER_STARTS_AT else ""
        advice += f", {'with' if best.safe else 'and'} a GradScaler{start}"
    if best.cost and (best.cost.native is False or _is_slower(best.cost)):
        advice += ", but expect no speed from it on this hardware"
    return f"{advice}."


def _is_slower(cost: StepCost) -> bool:
    return cost.time is not None and cost.time.verdict in ("slower", "same")


def _is_tight(found: PrecisionAudit) -> bool:
    return any(
        1 <= (each.headroom or 0) < _TIGHT
        for each in found.layers
        if each.name not in found.keep_in_fp32
    )


def errors(seen: Comparison) -> str:
    parts = {
        "loss": seen.loss_error,
        "outputs": seen.output_error,
        "gradients": seen.gradient_error,
    }
    said = [f"{name} {percent(error)}" for name, error in parts.items() if error is not None]
    if seen.gradient_noise is not None:
        said[-1] += f" (batches differ by {percent(seen.gradient_noise)})"
    return seen.raised or ", ".join(said)


def units(found: PrecisionAudit, plan: Fp32Plan) -> list[str]:
    over = {each.name: each.peak for each in found.layers if (each.headroom or _TIGHT) < _TIGHT}
    modules = [
        (name or "the whole model") + (f", which reaches {over[name]:,.0f}" if name in over else "")
        for name in plan.keep_in_fp32
    ]
    weights = ["the weights that train"] if plan.fp32_weights else []
    return [*weights, *modules, *dict.fromkeys(each.quoted() for each in plan.lines)]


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
    if (updates := found.updates) and not updates.actual:
        lost = f"{percent(updates.share)} would round away"
        yield "Updates", f"{lost} if the weights themselves were {found.name}."
    elif updates and updates.progress_lost < math.inf:
        lost = f"{percent(updates.share)} round away in the 16-bit weights"
        yield "Updates", f"{lost}, which costs {percent(updates.progress_lost)} of a step's gain."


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


def notes(report: AuditReport, found: PrecisionAudit) -> Iterator[str]:
    final = found.after or found.before
    if report.has_backward and found.plan_works and (final.loss_error or 0) > _NOTICEABLE:
        off = f"The loss of one batch differs from fp32's by {percent(final.loss_error)}."
        yield f"{off} The gradients stay within the noise that training has anyway."
    if found.updates and found.updates.assumed_lr:
        rate = f"AdamW at {found.updates.assumed_lr:g}"
        yield f"No optimizer was given, so {rate} was assumed. Give yours to have it judged."
    if found.search != "finished" and found.plan_works:
        yield f"The search {_STOPPED[found.search]}, so a smaller plan may exist."
    if report.interrupted and found.cost is None:
        yield "The audit was interrupted before it measured the cost of a step."
    if found.scale_below_one:
        scale = power(found.scale_below_one)
        yield f"It also works with no plan at a loss scale of {scale}, if the scaler goes below 1."
    if found.other_dtype_ran:
        yield "The code itself puts some work in the other 16-bit dtype. That ran as written."
