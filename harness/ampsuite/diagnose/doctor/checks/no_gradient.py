"""An optimizer that steps with no new gradient, and which of five reasons it is."""

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ampsuite.compat.tensors import leaves_behind, tensors_in
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.observe.events import Backward, Optimizer, StepAttempt, WatchedScaler
from ampsuite.diagnose.doctor.observe.op_log import Lineage, Op
from ampsuite.diagnose.doctor.observe.run import Check, Fault, WatchedRun
from ampsuite.diagnose.sites import Site

_MOST_DIAGNOSES = 8

_OUT_OF_TORCH = {"numpy", "array", "tolist"}
_INTO_TORCH = {"tensor", "as_tensor", "from_numpy", "new_tensor", "zeros", "new_zeros", "full"}


@dataclass
class StepCounts:
    """An empty step now and then is a no-op; it is a fault once it is the rule."""

    steps: int = 0
    empty: int = 0
    streak: int = 0
    traced: int = 0
    wasteful: int = 0  # traced steps before which micro-batches were thrown away
    fed_from: Site | None = None  # the backward pass that last reached it
    fault: Fault | None = None

    def is_harmful(self) -> bool:
        stuck = self.streak >= 3 or (self.streak == self.steps and self.streak > 0)
        return stuck or (self.empty >= 5 and 2 * self.empty > self.steps)


class NoGradient(Check):
    """Counts each optimizer's empty steps, and finds out why they are empty."""

    OPS = frozenset({"grad"})

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._counts: weakref.WeakKeyDictionary[Optimizer, StepCounts] = weakref.WeakKeyDictionary()
        self._examined: set[tuple[int, int]] = set()

    def on_op(self, op: Op) -> None:
        if self.run.backwards:
            self.run.backwards[-1].read_by_script = True

    def on_step_begins(self, step: StepAttempt) -> None:
        counts = self._counts.setdefault(step.optimizer, StepCounts())
        counts.steps += 1
        fed = next((each for each in step.histories if each.fresh), None)
        if fed is not None:
            counts.streak, counts.fault = 0, None
            counts.fed_from = fed.last.site if fed.last else None
            counts.traced += self.run.tracing
            if fed.wasted_at and self.run.tracing and not step.closure:
                self._report_waste(fed.wasted_at, step, counts)
            if len(step.histories) > 1:
                self._check_partly_replaced(step)
        elif not (step.scaler and (step.closure or step.optimizer in step.scaler.stepped)):
            self._empty_step(step, counts)

    def _empty_step(self, step: StepAttempt, counts: StepCounts) -> None:
        run, optimizer = self.run, step.optimizer
        stale = any(each.used_by for each in step.histories)
        if stale and optimizer.last_step and not run.models(since=optimizer.last_step.serial):
            return  # `CallOrder` calls this a double step
        if any(each.used_by not in (None, optimizer) for each in step.histories):
            if step.scaler is not None:
                self._report_shared(step)
            return
        counts.empty += 1
        counts.streak += 1
        if counts.fault is None or counts.empty <= _MOST_DIAGNOSES:
            counts.fault = self._diagnose(step, counts)
            run.suspect("empty step", times=2)
        cause = counts.fault.cause
        # Zeroed or stale gradients still move the weights, by momentum or a second time.
        moves = cause == "step-without-backward" and any(slot.mark for slot in optimizer.slots)
        if moves and (stale or step.scaler):
            run.report(*counts.fault)
        elif cause == "params-frozen":
            run.report(*counts.fault, holds=lambda: counts.is_harmful() and self._none_trains())
        elif cause == "step-without-backward" and not moves:
            run.report(*counts.fault, holds=lambda: counts.empty == counts.steps > 1)
        else:
            run.report(*counts.fault, holds=counts.is_harmful)

    def _report_waste(self, site: Site, step: StepAttempt, counts: StepCounts) -> None:
        counts.wasteful += 1
        self.run.report(
            "grads-cleared-before-step",
            site,
            f"The backward pass at {counts.fed_from} runs more than once for each step, and this "
            f"clears its gradients in between: {step.optimizer.name} sees the last batch only.",
            holds=lambda: counts.wasteful >= max(2, 0.8 * counts.traced),
        )

    def _report_shared(self, step: StepAttempt) -> None:
        for history in step.histories:
            if history.unscaled_again_at and history.used_by:
                self.run.report(
                    "double-unscale",
                    history.unscaled_again_at,
                    f"{step.optimizer.name} shares parameters with {history.used_by.name}, for "
                    f"which their gradients had already been unscaled at {history.unscaled_at}.",
                    remedy="Give each parameter to one optimizer only.",
                )

    def _none_trains(self) -> bool:
        lately = self.run.steps_done - 8
        counts = self._counts.items()
        return all(
            t.streak for each, t in counts if each.last_step and each.last_step.step > lately
        )

    def on_scaler_refused(self, method: str, step: StepAttempt, error: Exception) -> None:
        assert step.scaler is not None
        if step.closure or step.optimizer in step.scaler.stepped:
            return
        early = step.scaler.unscaled.get(step.optimizer)
        if not any(each.fresh for each in step.histories):
            if method == "step" or not early:
                counts = self._counts.setdefault(step.optimizer, StepCounts())
                self.run.report(*self._diagnose(step, counts), explains=error)
        elif method == "step" and early and not early.had_gradients:
            self.run.report(
                "step-without-backward",
                early.site,
                "`unscale_()` ran before the backward pass, when there was no gradient to check.",
                remedy="Move this line after the backward pass.",
                explains=error,
            )

    def on_update_refused(self, scaler: WatchedScaler, site: Site, error: Exception) -> None:
        """A fused optimizer steps on nothing without complaint; `update()` then complains."""
        for optimizer, call in {**scaler.unscaled, **scaler.stepped}.items():
            counts = self._counts.setdefault(optimizer, StepCounts())
            step = StepAttempt(optimizer, scaler, scaler.scale, call.site, call.step, closure=False)
            step.histories = [slot.history for slot in optimizer.slots]
            self.run.report(*(counts.fault or self._diagnose(step, counts)), explains=error)

    def on_backward_ends(self, backward: Backward, error: BaseException | None) -> None:
        if error is None or all(root.requires_grad for root in backward.roots):
            return
        run = self.run
        ran = {id(param): param for model in run.models() for param in model.parameters()}
        held = [slot.param for slot in run.ledger.slots.values()]
        params = [param for param in held if id(param) in ran] or list(ran.values()) or held
        if params and not any(param.requires_grad for param in params):
            run.report(
                *self._frozen(params, "The loss has no graph", backward.site), explains=error
            )
        else:
            run.report(*self._detached(backward, params, "any parameter"), explains=error)

    def _diagnose(self, step: StepAttempt, counts: StepCounts) -> Fault:
        """Frozen, cleared, replaced or detached, in that order; failing those, no backward ran."""
        run, optimizer = self.run, step.optimizer
        params = optimizer.params
        if not any(param.requires_grad for param in params):
            return self._frozen(params, f"{optimizer.name} has nothing to train", step.site)
        since = optimizer.last_step.serial if optimizer.last_step else optimizer.serial
        passes = [each for each in run.backwards if each.serial > since]
        for history in step.histories:
            if history.discarded_at and history.last and self._was_its_own(history.last, counts):
                return Fault(
                    "grads-cleared-before-step",
                    history.discarded_at,
                    f"The gradients from the backward pass at {history.last.site} were cleared "
                    f"here, before the step at {step.site} could use them.",
                )
        spare = [each for each in passes if not (each.consumed or each.returns_gradients)]
        if replaced := find_replacement(run, optimizer, spare or passes):
            return Fault("optimizer-params-replaced", replaced.site or step.site, replaced.evidence)
        if culprit := self._pass_that_missed(optimizer, counts, passes, spare, since):
            return self._detached(culprit, params, f"{optimizer.name}'s {len(params)} parameters")
        others = "only for other parameters" if passes else "at all"
        return Fault(
            "step-without-backward",
            step.site,
            f"{optimizer.name} was stepped, but no backward pass had filled its gradients: since "
            f"{'its last step' if optimizer.last_step else 'it was made'}, "
            f"{'backward ran' if passes else 'none ran'} {others}.",
        )

    def _was_its_own(self, backward: Backward, counts: StepCounts) -> bool:
        """A GAN's generator loss leaves gradients on the critic, which are rightly cleared."""
        if backward.site == counts.fed_from:
            return True
        return not backward.consumed or (counts.fed_from is None and backward.step == self.run.step)

    def _pass_that_missed(
        self,
        optimizer: Optimizer,
        counts: StepCounts,
        passes: list[Backward],
        spare: list[Backward],
        since: int,
    ) -> Backward | None:
        """The backward pass that was meant for this optimizer, if there was one."""
        another_is_done = any(each.consumed for each in passes)
        passes = [each for each in passes if each.roots and not each.returns_gradients]
        if counts.fed_from is not None:
            passes = [each for each in passes if each.site == counts.fed_from]
        if not passes:
            return None
        last = passes[-1]
        others = set(self.run.ledger.slots) - {id(param) for param in optimizer.params}
        if not any(id(leaf) in others for leaf in leaves_behind(last.roots)):
            return last
        # It fed another optimizer. It was meant to serve both if this one's output went into its
        # loss; but not if it is the pass for a GAN's critic, which runs twice and is cut off.
        lineage = self.run.op_log.lineage()
        if not find_cut(lineage, last.roots, optimizer.params):
            return last if lineage.lost_unread and counts.fed_from else None
        if counts.fed_from or (last in spare and (another_is_done or len(passes) > 1)):
            return last
        calls = [each.module() for each in self.run.forwards if each.serial > since]
        trained = [id(each) for each in calls if each is not None and [*each.parameters()]]
        cleared_after = optimizer.last_cleared and optimizer.last_cleared.serial > last.serial
        return None if len(set(trained)) < len(trained) or cleared_after else last

    def _frozen(self, params: list[torch.Tensor], lead: str, fallback: Site) -> Fault:
        known = (self.run.origins.get(id(param)) for param in params)
        places = Counter(each.frozen_at for each in known if each and each.frozen_at)
        site = places.most_common(1)[0][0] if places else fallback
        return Fault("params-frozen", site, f"{lead}: 0 of {len(params)} parameters require grad.")

    def _detached(self, backward: Backward, params: list[torch.Tensor], whom: str) -> Fault:
        cut = find_cut(self.run.op_log.lineage(), backward.roots, params)
        site, how = cut or (backward.site, "")
        evidence = f"The loss given to backward at {backward.site} is not connected to {whom}."
        return Fault("graph-detached", site, f"{evidence} {how}".strip())

    def _check_partly_replaced(self, step: StepAttempt) -> None:
        run, optimizer = self.run, step.optimizer
        idle = [slot for slot in optimizer.slots if not slot.history.fresh]
        key = (optimizer.serial, len(idle))
        if not idle or key in self._examined:
            return
        self._examined.add(key)
        passes = [each.last for each in step.histories if each.last]
        if replaced := find_replacement(run, optimizer, passes):
            run.report("optimizer-params-replaced", replaced.site or step.site, replaced.evidence)


def find_cut(
    lineage: Lineage, roots: Sequence[torch.Tensor], params: Iterable[torch.Tensor]
) -> tuple[Site, str] | None:
    """The line that cut the loss off from these parameters, and a sentence on what it did."""
    wanted = {id(param) for param in params}
    known: dict[int, bool] = {}

    def is_connected(tensor: torch.Tensor) -> bool:
        if id(tensor) not in known:
            known[id(tensor)] = any(id(leaf) in wanted for leaf in leaves_behind([tensor]))
        return known[id(tensor)]

    def cuts(op: Op) -> bool:
        return any(map(is_connected, op.inputs)) and not any(
            map(is_connected, tensors_in(op.output))
        )

    ancestors = [op for root in roots for op in lineage.ancestors([root])]
    if cut := next(filter(cuts, ancestors), None):
        return _describe_cut(cut)
    # The value may have left torch and come back as a new tensor.
    rebuilt = next((op for op in ancestors if op.name in _INTO_TORCH), None)
    earlier = lineage.up_to(rebuilt) if rebuilt else lineage.ops
    for exit_op in (op for op in reversed(earlier) if op.name in _OUT_OF_TORCH):
        behind = [exit_op, *lineage.ancestors(exit_op.operands, exit_op)]
        if cut := next(filter(cuts, behind), None):
            return cut.site, "Here the value leaves autograd for NumPy or a list."
    if rebuilt is None or not (rebuilt.output.requires_grad or len(ancestors) <= 4):
        return None
    return rebuilt.site, "Here it is made anew, as a tensor with no history."


def _describe_cut(op: Op) -> tuple[Site, str]:
    if op.no_grad_at is None or op.name in ("detach", "data"):
        return op.site, f"Here `{op.name}` cuts the graph."
    if op.in_place:
        return op.site, "This in-place update runs under `no_grad`, so autograd never records it."
    return op.no_grad_at, f"From here grad mode is off, and so it was for `{op.name}` at {op.site}."


class Replacement(NamedTuple):
    site: Site | None
    evidence: str


def find_replacement(
    run: WatchedRun, optimizer: Optimizer, passes: list[Backward]
) -> Replacement | None:
    """Finds parameters that took the place of the optimizer's.

    That needs both: held parameters that no model uses, and trained ones that no optimizer holds.
    """
    models = [{id(param) for param in model.parameters()} for model in run.models()]
    in_use = set().union(*models)
    held = [slot for slot in optimizer.slots if slot.param.requires_grad]
    unused = [s.param for s in held if not s.history.fresh and id(s.param) not in in_use]
    if not unused:
        return None
    reached = leaves_behind(root for each in passes for root in each.roots)
    unheld = [
        leaf
        for leaf in {id(leaf): leaf for leaf in reached}.values()
        if isinstance(leaf, torch.nn.Parameter) and id(leaf) not in run.ledger.slots
    ]
    if len(unused) < len(held):
        mine = {id(slot.param) for slot in held}
        siblings = set().union(*(model for model in models if model & mine))
        unheld = [new for new in unheld if _made_when(run, new) >= _made_when(run, unused[0])]
        beside = [new for new in unheld if id(new) in siblings]
        later = [new for new in unheld if _made_when(run, new) > optimizer.serial]
        unheld = beside or (later if not _shapes(unused) - _shapes(later) else [])
    if not unheld:
        return None
    new = min(
        unheld, key=lambda each: (_made_when(run, each) < optimizer.serial, _made_when(run, each))
    )
    old = min(unused, key=lambda each: _made_when(run, each))
    built = f", built at {optimizer.made_at}," if optimizer.made_at else ""
    return Replacement(
        _line_that_replaced(run, optimizer, old, new),
        f"{len(unused)} of the {len(held)} tensors that {optimizer.name}{built} holds are in no "
        f"model that runs. The gradients go to {len(unheld)} others that no optimizer holds, such "
        f"as {run.name_of(new)}.",
    )


def _shapes(tensors: Sequence[torch.Tensor]) -> Counter[tuple[int, ...]]:
    return Counter(tuple(tensor.shape) for tensor in tensors)


def _made_when(run: WatchedRun, param: torch.Tensor) -> int:
    known = run.origins.get(id(param))
    return known.serial if known else 0


def _line_that_replaced(
    run: WatchedRun, optimizer: Optimizer, old: torch.Tensor, new: torch.Tensor
) -> Site | None:
    """Compares the call stacks under which the old and the new parameter were made."""
    # The optimizer was given the wrong model, or one that was yet to be sharded.
    if _made_when(run, new) < optimizer.serial or run.seen.policy:
        return optimizer.made_at
    before = run.origins[id(old)].made_at if id(old) in run.origins else ()
    after = run.origins[id(new)].made_at
    if before == after:  # a loop: the line that is still running, not the helper that it calls
        running = {(site.file, site.function) for site in sites.stack()}
        return next((site for site in after if (site.file, site.function) in running), after[0])
    # Both models come out of the same constructors and helpers, so the fault lies outside those:
    # where the two call stacks part, or further in for as long as the code is new.
    shared = 0
    while shared < min(len(before), len(after) - 1) and before[~shared] == after[~shared]:
        shared += 1
    builders = {(site.file, site.function) for site in before[: max(len(before) - shared - 1, 0)]}
    inward = list(reversed(after))
    site = inward[shared]
    for inner in inward[shared + 1 :]:
        if (inner.file, inner.function) in builders or inner.function == "__init__":
            break
        site = inner
    return site
