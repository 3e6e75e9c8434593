"""`ampsuite.audit`."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import nn

from ampsuite.compat.dispatch import uncompiled
from ampsuite.compat.tensors import SIXTEEN_BIT, dtype_name
from ampsuite.diagnose.audit import cost, intake, margins
from ampsuite.diagnose.audit.hardware import machinery_of
from ampsuite.diagnose.audit.passes import DTYPES, Loss, Rig
from ampsuite.diagnose.audit.progress import ProgressBar
from ampsuite.diagnose.audit.results import (
    LOSS_TOLERANCE,
    PRECISIONS,
    AuditReport,
    Closeness,
    Fp32Plan,
    LostUpdates,
    PrecisionAudit,
    StepCost,
    checked_precisions,
)
from ampsuite.diagnose.audit.search import PlanSearch
from ampsuite.diagnose.audit.trials import PlanRun, PrecisionBench
from ampsuite.diagnose.audit.untouched import Keepsake
from ampsuite.diagnose.audit.updates import lost_updates
from ampsuite.errors import UserError

_MOST_PASSES_WITH_NO_PLAN = 10
_PASSES_FOR_SCALES_AFTER_A_SEARCH = 7
_LOSS_ERROR_IN_DOUBT = LOSS_TOLERANCE / 10


def audit(
    model: nn.Module,
    loss: Loss | Sequence[Loss],
    *,
    optimizer: torch.optim.Optimizer | None = None,
    precisions: str | Sequence[str] = PRECISIONS,
    emulate_cuda: bool = False,
    timing_seconds: float = 30.0,
) -> AuditReport:
    """Runs the model in 16 bits beside its fp32 twin, and leaves it as it was.

    `loss()` runs the model on one batch, and returns the loss or, for inference, the outputs. A
    list of such functions stands for several batches. `timing_seconds` is roughly the most that
    time and memory may take to measure in each precision; 0 leaves them out.
    """
    names, device = checked_precisions(precisions), intake.device_of(model)
    losses = intake.checked_losses(loss)
    if optimizer is not None:
        intake.check_optimizer(optimizer, model)
    machinery = machinery_of(device)
    if emulate_cuda and machinery.is_gpu:
        raise UserError("the model is on a card, so CUDA's policy needs no emulation")
    bar = ProgressBar(stages=1 + 3 * len(names))
    rig = Rig(model, machinery, Keepsake(model), bar.count_pass)
    updates: dict[str, LostUpdates] = {}

    def try_a_step() -> None:
        if optimizer is not None and not updates:
            updates.update(lost_updates(model, optimizer, names))

    with contextlib.ExitStack() as stack:
        stack.callback(bar.close)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(uncompiled())
        if machinery.is_gpu:
            stack.enter_context(torch.cuda.device(device))
        if emulate_cuda:
            from ampsuite.compat.emulation.policy import cuda_policy

            stack.enter_context(cuda_policy())
        bar.stage("fp32 twin")
        batches = [intake.twinned(rig, each, try_a_step) for each in losses]
        audit_one = functools.partial(_audit_one, bar, emulate_cuda, timing_seconds)
        found = {name: audit_one(PrecisionBench(rig, batches, name)) for name in names}
    dtypes = {dtype_name(each.dtype) for each in model.parameters() if each.is_floating_point()}
    return AuditReport(
        model=type(model).__name__,
        torch=str(torch.__version__),
        device=machinery.name,
        evidence="gpu" if machinery.is_gpu else "emulated" if emulate_cuda else "cpu",
        batches=len(batches),
        has_loss=batches[0].reference.loss is not None,
        has_backward=bool(batches[0].reference.gradients),
        weight_dtypes=sorted(dtypes),
        twin_passes=intake.TWIN_PASSES,
        precisions={
            name: dataclasses.replace(each, updates=updates.get(name))
            for name, each in found.items()
        },
    )


def _audit_one(
    bar: ProgressBar, emulated: bool, seconds: float, bench: PrecisionBench
) -> PrecisionAudit:
    name, dtype = bench.precision, DTYPES[bench.precision]
    if not bench.rig.machinery.autocasts_to(dtype):
        return PrecisionAudit(name, Closeness("unavailable"))
    bar.stage(f"{name}: layers to keep")
    before = bench.attempt(Fp32Plan(), thorough=True)
    is_in_doubt = before.holds and (before.agreement.loss_error or 0) > _LOSS_ERROR_IN_DOUBT
    if held_by_luck := is_in_doubt and bench.add_a_rounding_that_misses(_spare_passes(bench)):
        before = bench.attempt(Fp32Plan(), thorough=True)
    found, final, spare = PrecisionAudit(name, before.agreement), before, _spare_passes(bench)
    if not before.holds:
        found, final = _searched(bench, before)
        spare = _PASSES_FOR_SCALES_AFTER_A_SEARCH
    bar.stage(f"{name}: loss scales")
    layers = margins.layer_ranges(bench, before, final, found.plan)
    gradients = margins.gradient_range(bench, final, found.plan, spare)
    bar.stage(f"{name}: time and memory")
    return dataclasses.replace(
        found,
        layers=layers,
        error_grows_at=margins.where_error_grows(before, dtype),
        gradients=gradients,
        cost=_cost(bench, final, found.plan, emulated, seconds),
        other_dtype_ran=any(seen.dtypes & SIXTEEN_BIT.keys() - {dtype} for seen in final.passes),
        widened_kernels=any(seen.widened for seen in final.passes),
        passes=bench.passes,
        held_by_luck=held_by_luck,
    )


def _spare_passes(bench: PrecisionBench) -> int:
    return _MOST_PASSES_WITH_NO_PLAN - intake.TWIN_PASSES - bench.passes


def _searched(bench: PrecisionBench, before: PlanRun) -> tuple[PrecisionAudit, PlanRun]:
    """Also gives the run that proves the plan or, where there is none, the one that failed."""
    if before.agreement.fault == "loss":
        bench.add_other_roundings()
    search = PlanSearch(bench, before)
    plan = search.smallest()
    found = PrecisionAudit(
        bench.precision,
        before.agreement,
        overflows=search.overflows(),
        scale_below_one=margins.scale_below_one(bench, before),
    )
    if plan is None or not (proof := bench.attempt(plan, thorough=True)).holds:
        return found, before
    wider, proof = search.with_room(plan, proof)
    planned = dataclasses.replace(
        found,
        plan=wider,
        after=proof.agreement,
        at_the_brink=[name for name in wider.keep_in_fp32 if name not in plan.keep_in_fp32],
        minimal=search.minimal,
        narrower=search.narrowed(wider),
    )
    return planned, proof


def _cost(
    bench: PrecisionBench, final: PlanRun, plan: Fp32Plan, emulated: bool, seconds: float
) -> StepCost:
    if emulated:
        return dataclasses.replace(cost.counted(bench, final), native=None, not_measured="emulated")
    if not final.holds:
        return dataclasses.replace(cost.counted(bench, final), not_measured="no-plan")
    if seconds <= 0:
        return dataclasses.replace(cost.counted(bench, final), not_measured="not-asked")
    return cost.measured(bench, final, plan, seconds)
